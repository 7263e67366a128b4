"""From a schedule to a kernel, with no GPU."""

import hashlib
from collections.abc import Sequence
from dataclasses import asdict

from gemmsmith.intrins.arch import Arch
from gemmsmith.tuner.candidates import Target
from gemmsmith.tuner.compiler import FLAGS, compile_source, compiler_version
from gemmsmith.tuner.formats import format_of
from gemmsmith.tuner.generator import generator_version
from gemmsmith.tuner.kernel import Kernel
from gemmsmith.tuner.launches import Launches
from gemmsmith.tuner.manifest import Manifest, Provenance, Resources
from gemmsmith.tuner.plan import Plan
from gemmsmith.tuner.schedule import Schedule
from gemmsmith.tuner.source import generate
from gemmsmith.tuner.space import build_space, names_used
from gemmsmith.tuner.workload import Workload, digest


def build(workload: Workload, arch: Arch, schedule: Schedule) -> Kernel:
    """Compiles a legal schedule. The result is a draft until a GPU has verified it."""
    plan = Plan(workload, arch, schedule)
    source, launches = generate(plan), Launches(plan)
    binary = compile_source(source, arch)
    provenance = Provenance(
        generator=generator_version(),
        compiler=compiler_version(),
        flags=FLAGS,
        source_sha256=hashlib.sha256(source.encode()).hexdigest(),
    )
    sha256 = hashlib.sha256(binary.cubin).hexdigest()  # in the id too, since NVRTC does not tell its patch release
    manifest = Manifest(
        format=format_of(workload),
        id=digest([workload.id, asdict(schedule), arch.name, provenance.model_dump(), sha256])[:32],
        workload=workload,
        schedule=schedule,
        intrinsics=tuple(sorted(names_used(plan))),
        arch=arch.name,
        sha256=sha256,
        max_m=workload.max_m,
        alignment=launches.alignment,
        workspace_bytes=launches.workspace_bytes,
        paths=launches.paths,
        pack_format=plan.x.packing.format if plan.x.packing else None,
        pack=launches.pack,
        resources=Resources(
            registers=plan.rebalanced[1] or binary.registers,
            spilled_bytes=binary.spilled_bytes,
            shared_bytes=plan.shared_bytes,
            threads=plan.threads,
        ),
        provenance=provenance,
    )
    return Kernel(manifest, binary.cubin, source)


def draft(workload: Workload, arch: Arch, intrinsics: Sequence[str] = ()) -> Kernel:
    """The cost model's best guess, compiled. It has never run."""
    return build(workload, arch, next(iter(build_space(workload, Target.typical(arch), intrinsics))))
