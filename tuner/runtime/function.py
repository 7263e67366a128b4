"""A named GEMM that users call: it checks the arrays, and picks the kernel by device and M."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from numbers import Real
from operator import mod
from typing import Any, NamedTuple

from gemmsmith.intrins.dtype import DTYPES
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.manifest.kernel import Entry
from gemmsmith.tuner.manifest.span import Span
from gemmsmith.tuner.runtime import driver
from gemmsmith.tuner.runtime.arrays import Library, View, libraries_of, library_of, stream_handle, view_of
from gemmsmith.tuner.runtime.launcher import Launcher
from gemmsmith.tuner.runtime.signature import (
    Expected,
    call_signature,
    check_all,
    check_keywords,
    pack_signature,
    with_extras,
    workspace_signature,
)
from gemmsmith.tuner.workload.arguments import EXTRAS


@dataclass(frozen=True)
class Packed:
    """An operand from `pack`. It serves every kernel of the same `pack_format`, and may be saved and rebuilt."""

    data: Any  # a flat array of bytes
    pack_format: str
    shape: tuple[int, int]


class _Call(NamedTuple):
    """What follows from the forms of a call's arrays, once they have been checked."""

    launcher: Launcher
    library: Library
    m: int
    alignments: list[int]
    allocate: Callable[[], Any] | None  # D, if the call gives no `out`
    own_workspace_bytes: int
    types: int

    def run(self, arguments: dict[str, Any], out: Any, stream: int, stream_was_given: bool, pdl: bool) -> Any:
        launcher, library, m, _, allocate, own_workspace_bytes, arguments["types"] = self
        if allocate and stream_was_given:
            with library.on_stream(stream, launcher.device):
                out = allocate()
        elif allocate:
            out = allocate()
        arguments["d"] = library.address(out) if allocate else arguments["out"]
        if own_workspace_bytes:
            with driver.scratch(launcher.device, own_workspace_bytes, stream) as workspace:
                launcher.run(m, arguments | {"workspace": workspace}, stream, pdl)
        else:
            launcher.run(m, arguments, stream, pdl)
        return out


_REMEMBERED_FORMS = 4096
_ABSENT = {each.name: 0 for each in EXTRAS if not each.needed}
# Graphs may hold a kernel for as long as the process lives, so none is unloaded, and each is loaded once.
_launchers: dict[tuple[str, int], Launcher] = {}


class Function:
    """Comes from `gemmsmith.load`. Calls are safe across threads, streams, devices and graph capture."""

    def __init__(self, name: str, entries: Sequence[Entry], spans: Sequence[Span] = ()) -> None:
        self.name = name
        self._spans = tuple(spans)
        self._entries = sorted(entries, key=lambda entry: entry.max_m)
        self._workload = self._entries[0].kernel.manifest.workload
        self._packed = self._workload.packed_operand
        self._checked: dict[object, _Call] = {}

    def __repr__(self) -> str:
        return f"<gemmsmith function {self.name}: {len(self._entries)} kernels>"

    @property
    def dispatch(self) -> list[dict[str, Any]]:
        """Each kernel's `manifest`, as JSON values, with the `max_m` up to which it is chosen on its architecture."""
        return [
            {"max_m": each.max_m, "manifest": each.kernel.manifest.model_dump(mode="json")} for each in self._entries
        ]

    @property
    def spans(self) -> list[dict[str, Any]]:
        """The raced values of M: each `arch`, `min_m`, `max_m` and `kernel_id`, with the worst `speedup` there."""
        return [span.model_dump() for span in self._spans]

    def workspace_bytes(self, m: int) -> int:
        """Enough for any call of up to `m` rows, on any device."""
        sizes, reached = [0], dict[str, int]()
        for kernel, max_m in self._entries:
            if reached.get(kernel.manifest.arch, 0) < m:
                sizes.append(kernel.manifest.workspace_bytes(min(m, max_m)))
            reached[kernel.manifest.arch] = max_m
        return max(sizes)

    def __call__(
        self,
        a: Any,
        b: Any,
        *,
        out: Any = None,
        alpha: float = 1,
        beta: float | None = None,
        workspace: Any = None,
        stream: Any = None,
        pdl: bool = True,
        **extras: Any,
    ) -> Any:
        """Returns D, or `out`. `beta` is 1 if `c` is given. `pdl=False` turns programmatic dependent launch off."""
        # A call is checked once for each form that its arrays take. What is left to do each time is written out flat.
        arrays, packed = {"a": a, "b": b}, None
        if self._packed:
            arrays, packed = self._unwrapped(a, b)
        if out is not None:
            arrays["out"] = out
        check_keywords(extras)
        arrays |= {name: array for name, array in (*extras.items(), ("workspace", workspace)) if array is not None}
        c = extras.get("c")
        if alpha != 1 or beta is not None:
            self._check_scalars(alpha, beta, c)
        arguments: dict[str, Any] = {"alpha": alpha, "beta": c is not None if beta is None else beta}
        arguments |= _ABSENT

        library, reader = libraries_of(*map(type, arrays.values()))
        handle = library.current_stream(b if self._packed == "a" else a) if stream is None else stream_handle(stream)
        key = (library, reader, packed, *arrays, *reader.read(arrays, handle, arguments))
        call = self._checked.get(key)
        if call is None or any(map(mod, map(arguments.get, arrays), call.alignments)):
            call = self._check(key, library, arrays, packed, handle)
        if out is not None and call.m and arguments["out"] in (arguments["a"], arguments["b"]):
            raise InvalidInput("out", "is also an input, which other tiles still read; only `c` may be `out`")

        if driver.is_current(call.launcher.device):
            return call.run(arguments, out, handle, stream is not None, pdl)
        with driver.current(call.launcher.device):
            return call.run(arguments, out, handle, stream is not None, pdl)

    with_extras(__call__)

    def pack(self, values: Any, *, scales: Any = None, zeros: Any = None, stream: Any = None) -> Packed:
        """Packs the sparse or quantised operand, given with any strides and one value to an element. Waits for it."""
        if not self._packed:
            raise InvalidInput("pack", f"{self.name} has no sparse or quantised operand; pass its arrays as they are")
        library = library_of(values)
        handle = library.current_stream(values) if stream is None else stream_handle(stream)
        view, along_k = library.view("values", values, handle), self._packed == "a"
        m = view.shape[0] if along_k and view.shape else 1
        launcher, signature = self._launcher(view.device, m), pack_signature(self._workload, m)
        manifest = launcher.manifest
        assert manifest.pack and manifest.pack_format

        given = {name: array for name, array in (("scales", scales), ("zeros", zeros)) if array is not None}
        views = {"values": view} | {name: view_of(name, array, handle) for name, array in given.items()}
        check_all(signature, views, view.device)
        arguments = {name: each.address for name, each in views.items()} | {"source": view.address}
        arguments["row_stride"], arguments["k_stride"] = view.strides if along_k else view.strides[::-1]
        with driver.current(view.device):
            with library.on_stream(handle, view.device):
                data = library.allocator((manifest.pack.bytes(m),), "uint8", view.device)()
            if fault := launcher.pack(m, arguments | {"packed": library.address(data)}, handle):
                raise InvalidInput("values", self._why_unpackable(*fault))
        return Packed(data, manifest.pack_format, (view.shape[0], view.shape[1]))

    def _why_unpackable(self, row: int, k: int) -> str:
        w = self._workload
        dtype = w.a_dtype if self._packed == "a" else w.b_dtype
        place = f"[{row}, {k}]" if self._packed == "a" else f"[{k}, {row}]"
        out_of_range = f"the value at {place} is outside the range of {dtype}"
        if w.group_size:
            return out_of_range
        if DTYPES[dtype].bits == 4:
            return f"more than 2 of the 4 pairs along K from {place} are not zero, or {out_of_range}"
        return f"is not 2:4: more than 2 of the 4 values along K from {place} are not zero; prune it first"

    def _unwrapped(self, a: Any, b: Any) -> tuple[dict[str, Any], tuple[str, int]]:
        """The arrays with the dense one first, and the packed one's format and rows."""
        operand = a if self._packed == "a" else b
        if not isinstance(operand, Packed):
            raise InvalidInput(
                str(self._packed), f"should be the result of {self.name}.pack, not {type(operand).__name__}"
            )
        arrays = {"b": b, "a": operand.data} if self._packed == "a" else {"a": a, "b": operand.data}
        return arrays, (operand.pack_format, operand.shape[0])

    def _check_scalars(self, alpha: float, beta: float | None, c: Any) -> None:
        for name, value in (("alpha", alpha), ("beta", beta or 0)):
            if not isinstance(value, Real):
                raise InvalidInput(name, f"should be a number, not {type(value).__name__}")
        if DTYPES[self._workload.out_dtype].integer and (alpha != 1 or beta not in (None, 0, 1)):
            raise InvalidInput("alpha" if alpha != 1 else "beta", "for an integer D, alpha is 1 and beta is 0 or 1")
        if beta and c is None:
            raise InvalidInput("c", "is needed when beta is not 0")

    def _check(
        self, key: object, library: Library, arrays: dict[str, Any], packed: tuple[str, int] | None, stream: int
    ) -> _Call:
        views = {name: view_of(name, array, stream) for name, array in arrays.items()}
        device, m = views["a"].device, packed[1] if packed and self._packed == "a" else self._rows(views)
        launcher, signature = self._launcher(device, m), call_signature(self._workload, m, views)
        manifest, d, needed = launcher.manifest, signature.pop("d"), launcher.manifest.workspace_bytes(m) if m else 0
        if packed and manifest.pack:
            if packed[0] != manifest.pack_format:
                problem = f"has pack_format {packed[0]}, but the kernel takes {manifest.pack_format}"
                raise InvalidInput(manifest.pack.operand, problem)
            signature[manifest.pack.operand] = Expected(("uint8",), (manifest.pack.bytes(m),), (1,), 16)
        if "workspace" in views:
            signature["workspace"] = workspace_signature(views["workspace"], needed)
        check_all(signature | ({"out": d} if "out" in views else {}), views, device)

        alignments = [signature.get(name, d).alignment if prod(view.shape) else 1 for name, view in views.items()]
        allocate = None if "out" in views else self._allocator(library, d, m, device)
        if len(self._checked) >= _REMEMBERED_FORMS:
            self._checked.clear()
        self._checked[key] = call = _Call(
            launcher,
            library,
            m,
            alignments,
            allocate,
            0 if "workspace" in views else needed,
            sum(each.type_bit for each in signature.values()),
        )
        return call

    def _rows(self, views: dict[str, View]) -> int:
        shape, a = views["a"].shape, self._workload.operand("a")
        if len(shape) < 2:
            raise InvalidInput("a", f"has shape {shape}, but should be a matrix [m, k]")
        if a.runs_along_m and a.bits == 4:  # two rows to a byte, so only `out` can tell an odd M
            return views["out"].shape[-2] if "out" in views and len(views["out"].shape) > 1 else 2 * shape[-2]
        return shape[-2]

    def _launcher(self, device: int, m: int) -> Launcher:
        gpu = driver.gpu(device)
        entries = [entry for entry in self._entries if entry.kernel.manifest.arch == gpu.arch]
        if not entries:
            held = ", ".join(sorted({entry.kernel.manifest.arch for entry in self._entries}))
            raise InvalidInput("arch", f"{self.name} has kernels for {held}, but {gpu.name} is {gpu.arch}")
        kernel = next((kernel for kernel, max_m in entries if m <= max_m), None)
        if kernel is None:
            raise InvalidInput("m", f"{m} is above the {entries[-1].max_m} rows that {self.name} serves")
        key = kernel.manifest.id, device
        if key not in _launchers:
            with driver.current(device):
                _launchers[key] = Launcher(kernel.manifest, kernel.cubin, device)
        return _launchers[key]

    def _allocator(self, library: Library, d: Expected, m: int, device: int) -> Callable[[], Any]:
        w = self._workload
        if w.ldd is None and w.stride_d is None:
            return library.allocator(d.shape, d.dtypes[0], device)
        operand = w.operand("d").at(m)
        flat = library.allocator((operand.total_bytes * 8 // operand.bits,), d.dtypes[0], device)
        return lambda: library.strided(flat(), d.shape, d.strides or ())
