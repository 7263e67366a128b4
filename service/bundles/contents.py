"""Which kernels a request puts in its bundle, and up to which M each serves."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from sqlalchemy.orm import Session

from gemmsmith.intrins.arch import Arch, compatible_archs
from gemmsmith.service.bundles.figures import frozen
from gemmsmith.service.bundles.schemas import MAX_KERNELS, BundleRequest, NamedKernel
from gemmsmith.service.catalogue import checked_device
from gemmsmith.service.errors import ServiceError
from gemmsmith.service.jobs import store as jobs
from gemmsmith.service.kernels import best, store
from gemmsmith.service.store import registry
from gemmsmith.tuner.bundle.index import Index
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.manifest.faults import FAULT, is_suspect
from gemmsmith.tuner.manifest.kernel import Entry, Kernel
from gemmsmith.tuner.manifest.span import Span
from gemmsmith.tuner.workload.fields import Workload
from gemmsmith.tuner.workload.spec import Spec, merge


def functions_of(session: Session, request: BundleRequest, *, allow_revoked: bool = False) -> dict[str, list[Entry]]:
    if bool(request.kernels) == bool(request.workloads):
        raise InvalidInput("kernels", "give either kernels or workloads")
    if request.kernels and request.arch:
        raise InvalidInput("arch", "goes with workloads; a kernel's id already settles its architecture")

    wanted = request.kernels or list(_best(session, request))
    load = _load_as_bundled if allow_revoked else _load
    kernels = {kernel_id: load(session, kernel_id) for kernel_id in sorted({line.id for line in wanted})}
    dispatches: dict[tuple[str, str], list[tuple[Kernel, int | None]]] = defaultdict(list)
    for line in wanted:
        dispatches[line.name, kernels[line.id].manifest.arch].append((kernels[line.id], line.max_m))
    functions: dict[str, list[Entry]] = defaultdict(list)
    for (name, _), lines in dispatches.items():
        functions[name] += _entries(session, lines)
    return functions


def functions_in(session: Session, index: Index) -> dict[str, list[Entry]]:
    """Those of a bundle that was made before, whose kernels may have been revoked since."""
    ids = sorted({line.kernel_id for lines in index.functions.values() for line in lines})
    kernels = {kernel_id: _load_as_bundled(session, kernel_id) for kernel_id in ids}
    return {
        name: [Entry(kernels[line.kernel_id], line.max_m) for line in lines] for name, lines in index.functions.items()
    }


def spans_of(request: BundleRequest) -> dict[str, list[Span]]:
    """They come with the request, so that no later race changes the bundle that it makes."""
    spans: dict[str, list[Span]] = defaultdict(list)
    for kernel in request.kernels:
        spans[kernel.name] += kernel.spans
    return spans


def _load(session: Session, kernel_id: str) -> Kernel:
    manifest = store.manifest_of(session, store.row_of(session, kernel_id))
    if manifest.status == "revoked":
        raise ServiceError(409, f"{kernel_id} cannot be bundled. {manifest.notes[0]}")
    if is_suspect(manifest):
        raise ServiceError(409, f"{kernel_id} cannot be bundled: it {FAULT}. Tune again, or run `lock --update`")
    return store.load(session, frozen(session, manifest))


def _load_as_bundled(session: Session, kernel_id: str) -> Kernel:
    """With the status that it had before any revocation."""
    manifest = store.manifest_of(session, store.row_of(session, kernel_id))
    unrevoked = manifest.model_copy(update={"status": "verified" if manifest.measurement else "draft"})
    return store.load(session, frozen(session, unrevoked))


def _entries(session: Session, lines: Sequence[tuple[Kernel, int | None]]) -> Iterator[Entry]:
    manifests = {kernel.manifest.id: kernel.manifest for kernel, _ in lines}.values()
    dispatch = jobs.dispatch(session, sorted(manifests, key=lambda manifest: (manifest.workload.m, manifest.id)))
    usual = {line["kernel_id"]: line["max_m"] for line in dispatch}
    return (Entry(kernel, max_m or usual[kernel.manifest.id]) for kernel, max_m in lines)


def _best(session: Session, request: BundleRequest) -> Iterator[NamedKernel]:
    archs = list(map(checked_device, request.arch)) or [registry.resolve_arch(session, None, None, default=True)]
    specs, count = [], 0
    for fields in request.workloads:
        specs.append(Spec.parse(fields))
        count += len(specs[-1].workloads) * len(archs)
        if count > MAX_KERNELS:
            raise InvalidInput("workloads", f"need more than the limit of {MAX_KERNELS} kernels in one bundle")
    for spec in merge(specs):
        # GPUs that share an architecture's kernels must all run them, so the least shared memory decides.
        by_arch = dict(_serving(session, spec, arch, request) for arch in sorted(archs, key=lambda a: -a.shared_bytes))
        yield from (NamedKernel(name=spec.name, id=kernel_id) for ids in by_arch.values() for kernel_id in ids)


def _serving(session: Session, spec: Spec, device: Arch, request: BundleRequest) -> tuple[str, list[str]]:
    """The nearest architecture that has a kernel for each M, and their ids. A launcher keeps to one."""
    stored = best.candidates(session.connection(), [workload.id for workload in spec.workloads])

    def chosen(workload: Workload, arch: str) -> best.Candidate | None:
        return best.choose(best.able(stored[workload.id], arch, device), workload, arch, None, (), request.allow_draft)

    for arch in compatible_archs(device.name):
        if len(ids := [kernel.id for w in spec.workloads if (kernel := chosen(w, arch))]) == len(spec.workloads):
            return arch, ids
    missing = next(workload for workload in spec.workloads if not chosen(workload, device.name))
    miss = best.miss(session, missing, device.name, ())
    raise ServiceError(miss.status, f"{spec.name} at m = {missing.m}: {miss}")
