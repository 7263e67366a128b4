"""The files of a bundle. The same kernels under the same names always give the same bytes."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

from gemmsmith.tuner.bundle.index import CHECKSUMS, INDEX, Index, Line, kernel_paths, write_checksums
from gemmsmith.tuner.bundle.names import DEFAULT_PREFIX
from gemmsmith.tuner.bundle.sources import sources
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.manifest.kernel import Entry, choose
from gemmsmith.tuner.manifest.span import Span
from gemmsmith.tuner.manifest.versions import FORMAT
from gemmsmith.tuner.workload.spec import Spec

# A later release would make these untrue. The figures stay, as the record of a race: `swap` goes by them.
_PASSING = {"stale", "notes"}


def bundle_files(
    functions: Mapping[str, Sequence[Entry]],
    prefix: str = DEFAULT_PREFIX,
    spans: Mapping[str, Sequence[Span]] | None = None,
) -> dict[str, bytes]:
    """Each file's bytes, by its path in the bundle."""
    ordered = {name: _dispatch(name, functions[name]) for name in sorted(functions)}
    by_id = {kernel.manifest.id: kernel for entries in ordered.values() for kernel, _ in entries}
    kernels = [by_id[kernel_id] for kernel_id in sorted(by_id)]
    lines = {
        name: [Line(arch=kernel.manifest.arch, max_m=max_m, kernel_id=kernel.manifest.id) for kernel, max_m in entries]
        for name, entries in ordered.items()
    }
    files = {path: text.encode() for path, text in sources(ordered, kernels, prefix).items()}
    raced = {
        name: _spans(name, function_spans, ordered[name])
        for name, function_spans in sorted((spans or {}).items())
        if function_spans
    }
    index = Index(format=FORMAT, prefix=prefix, functions=lines, spans=raced)
    files[INDEX] = index.model_dump_json(indent=2, exclude=None if raced else {"spans"}).encode() + b"\n"
    for kernel in kernels:
        manifest = kernel.manifest.model_dump_json(exclude=_PASSING).encode() + b"\n"
        files.update(
            zip(kernel_paths(kernel.manifest.id), (manifest, kernel.cubin, kernel.source.encode()), strict=True)
        )
    return files | {CHECKSUMS: write_checksums(files)}


def _spans(name: str, spans: Sequence[Span], entries: Sequence[Entry]) -> list[Span]:
    """Sorts the spans, and refuses any that speaks of a kernel other than the one that would run."""
    ordered = sorted(set(spans), key=lambda span: (span.arch, span.min_m))
    for span in ordered:
        line = choose([entry for entry in entries if entry.kernel.manifest.arch == span.arch], span.min_m, span.arch, 0)
        if not (line and line.kernel.manifest.id == span.kernel_id and span.min_m <= span.max_m <= line.max_m):
            raise InvalidInput("spans", f"{name!r} does not give M = {span.label} to {span.kernel_id}")
    for low, high in pairwise(ordered):
        if low.arch == high.arch and low.max_m >= high.min_m:
            raise InvalidInput("spans", f"{name!r} has two for M = {high.min_m}; keep one of them")
    return ordered


def _dispatch(name: str, entries: Sequence[Entry]) -> list[Entry]:
    """Sorts the entries, and refuses any that would not make one function."""
    Spec.of(name, [kernel.manifest.workload for kernel, _ in entries])
    if len({(kernel.manifest.pack_format, kernel.manifest.down_pack_format) for kernel, _ in entries}) > 1:
        raise InvalidInput("kernels", f"those named {name!r} differ in pack_format; retune the stale ones")
    for kernel, max_m in entries:
        if max_m > kernel.manifest.max_m:
            raise InvalidInput("max_m", f"{max_m} is above the {kernel.manifest.max_m} rows that {name!r} can serve")
    distinct = {(kernel.manifest.arch, max_m, kernel.manifest.id): kernel for kernel, max_m in entries}
    for low, high in pairwise(sorted(distinct)):
        if low[:2] == high[:2]:
            raise InvalidInput("kernels", f"{name!r} has two for {low[0]} up to M = {low[1]}; keep one of them")
    return [Entry(distinct[key], key[1]) for key in sorted(distinct)]
