"""From a schedule to a kernel, with no GPU."""

import hashlib
from collections.abc import Callable
from dataclasses import asdict

from gemmsmith.intrins.arch import Arch
from gemmsmith.tuner.codegen.compiler import FLAGS, Binary, compile_source, compiler_version
from gemmsmith.tuner.codegen.fingerprint import codegen_fingerprint
from gemmsmith.tuner.codegen.launches import launches_of
from gemmsmith.tuner.codegen.plan import Plan
from gemmsmith.tuner.codegen.source import generate
from gemmsmith.tuner.manifest.format import Manifest, Provenance, Resources
from gemmsmith.tuner.manifest.kernel import Kernel
from gemmsmith.tuner.manifest.schedule import Schedule
from gemmsmith.tuner.manifest.versions import FORMAT
from gemmsmith.tuner.workload.fields import Workload, digest


def build(
    workload: Workload,
    arch: Arch,
    schedule: Schedule,
    compiler: Callable[[str, Arch], Binary] = compile_source,
    source: str | None = None,
) -> Kernel:
    """Compiles a legal schedule. The result is a draft until a GPU has verified it.

    `source` saves generating it again, if the caller has done that for the same workload and schedule.
    """
    plan = Plan(workload, arch, schedule)
    source, launches = source or generate(plan), launches_of(plan)
    binary = compiler(source, arch)
    provenance = Provenance(
        generator=codegen_fingerprint(),
        compiler=compiler_version(),
        flags=FLAGS,
        source_sha256=hashlib.sha256(source.encode()).hexdigest(),
    )
    sha256 = hashlib.sha256(binary.cubin).hexdigest()  # in the id too, since NVRTC does not tell its patch release
    formats = [gemm.x.packing.format if gemm.x.packing else None for gemm in plan.gemms]
    written = {name: value for name, value in asdict(schedule).items() if name not in schedule.unwritten}
    manifest = Manifest(
        format=FORMAT,
        id=digest([workload.id, written, arch.name, provenance.model_dump(), sha256])[:32],
        workload=workload,
        schedule=schedule,
        intrinsics=tuple(sorted(plan.intrinsics)),
        arch=arch.name,
        sha256=sha256,
        max_m=workload.max_m,
        alignment=launches.alignment,
        workspace_bytes=launches.workspace_bytes,
        paths=launches.paths,
        pack_format=formats[0],
        pack=launches.packs[0],
        down_pack_format=formats[-1] if workload.top_k else None,
        down_pack=launches.packs[1],
        resources=Resources(
            registers=plan.main.granted_registers or binary.registers,
            spilled_bytes=binary.spilled_bytes,
            shared_bytes=plan.main.shared_bytes,
            threads=plan.main.threads,
        ),
        provenance=provenance,
    )
    return Kernel(manifest, binary.cubin, source)
