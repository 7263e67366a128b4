"""A named GEMM that users call: it checks the arrays, and picks the kernel by device and M."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

from gemmsmith.intrins.dtype import DTYPES
from gemmsmith.tuner import driver
from gemmsmith.tuner.arrays import Library, View, library_of, packed_strides, stream_handle, view_of
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.kernel import Entry, Kernel
from gemmsmith.tuner.launcher import Launcher
from gemmsmith.tuner.signature import Expected, call_signature, pack_signature


@dataclass(frozen=True)
class Packed:
    """An operand from `pack`. It serves every kernel of the same `pack_format`, and may be saved and rebuilt."""

    data: Any  # a flat array of bytes
    pack_format: str
    shape: tuple[int, int]


class _Choice(NamedTuple):
    launcher: Launcher
    signature: dict[str, Expected]
    workspace_bytes: int


# Graphs may hold a kernel for as long as the process lives, so none is unloaded, and each is loaded once.
_launchers: dict[tuple[str, int], Launcher] = {}


def _launcher(kernel: Kernel, device: int) -> Launcher:
    key = kernel.manifest.id, device
    if key not in _launchers:
        with driver.current(device):
            _launchers[key] = Launcher(kernel.manifest, kernel.cubin, device)
    return _launchers[key]


class Function:
    """Comes from `gemmsmith.load`. Calls are safe across threads, streams, devices and graph capture."""

    def __init__(self, name: str, entries: Sequence[Entry]) -> None:
        self.name = name
        self._entries = sorted(entries, key=lambda entry: entry.max_m)
        self._workload = self._entries[0].kernel.manifest.workload
        self._packed = self._workload.packed_operand
        self._integer = DTYPES[self._workload.out_dtype].integer
        self._m_is_halved = self._workload.operand("a").runs_along_m and self._workload.operand("a").bits == 4
        self._fused = self._workload.bias or self._workload.scale != "none"
        self._choose = lru_cache(maxsize=1024)(self._choice)

    def __repr__(self) -> str:
        return f"<gemmsmith function {self.name}: {len(self._entries)} kernels>"

    @property
    def dispatch(self) -> list[dict[str, Any]]:
        """Each kernel's `manifest`, as JSON values, with the `max_m` up to which it is chosen on its architecture."""
        return [
            {"max_m": each.max_m, "manifest": each.kernel.manifest.model_dump(mode="json")} for each in self._entries
        ]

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
        c: Any = None,
        bias: Any = None,
        alpha: float = 1,
        beta: float | None = None,
        a_scale: Any = None,
        b_scale: Any = None,
        workspace: Any = None,
        stream: Any = None,
        pdl: bool = True,
    ) -> Any:
        """Returns D, or `out`. `beta` is 1 if `c` is given. `pdl=False` turns programmatic dependent launch off."""
        first, lead = ("b", b) if self._packed == "a" else ("a", a)
        library = library_of(lead)
        handle = library.current_stream(lead) if stream is None else stream_handle(stream)
        view = library.view(first, lead, handle)
        device = view.device
        m = self._rows(a, view, out, handle)
        launcher, signature, workspace_bytes = self._choose(device, m)

        beta = (c is not None) if beta is None else beta
        if self._integer and (alpha != 1 or beta not in (0, 1)):
            raise InvalidInput("alpha" if alpha != 1 else "beta", "for an integer D, alpha is 1 and beta is 0 or 1")
        if beta and c is None:
            raise InvalidInput("c", "is needed when beta is not 0")
        arguments: dict[str, Any] = {"alpha": float(alpha), "beta": float(beta), "c": 0}
        arguments[first] = signature[first].check(first, view, device)
        if self._packed:
            arguments[self._packed] = self._packed_address(launcher, a if first == "b" else b, m, handle)
        else:
            arguments["b"] = signature["b"].check("b", view_of("b", b, handle), device)
        if self._fused or not (c is bias is a_scale is b_scale is None):
            for name, array in (("c", c), ("bias", bias), ("a_scale", a_scale), ("b_scale", b_scale)):
                if array is not None or (name in signature and name != "c"):
                    arguments[name] = _address(name, array, signature, device, handle)
        if out is None:
            out = self._new_output(library, signature["d"], m, device, handle)
        arguments["d"] = signature["d"].check("out", view_of("out", out, handle), device)
        if m and arguments["d"] in (arguments["a"], arguments["b"]):
            raise InvalidInput("out", "is also an input, which other tiles still read; only `c` may be `out`")

        if workspace_bytes and workspace is not None:
            arguments["workspace"] = _workspace_address(workspace, workspace_bytes, device, handle)
        if (not workspace_bytes or workspace is not None) and driver.is_current(device):
            launcher.run(m, arguments, handle, pdl)
        elif m:
            with (
                driver.current(device),
                driver.scratch(device, max(1, workspace_bytes * (workspace is None)), handle) as own,
            ):
                launcher.run(m, {"workspace": own} | arguments, handle, pdl)
        return out

    def pack(self, values: Any, *, scales: Any = None, zeros: Any = None, stream: Any = None) -> Packed:
        """Packs the sparse or quantised operand, given with any strides and one value to an element. Waits for it."""
        if not self._packed:
            raise InvalidInput("pack", f"{self.name} has no sparse or quantised operand; pass its arrays as they are")
        library = library_of(values)
        handle = library.current_stream(values) if stream is None else stream_handle(stream)
        view, along_k = library.view("values", values, handle), self._packed == "a"
        m = view.shape[0] if along_k and view.shape else 1
        launcher, signature = self._choose(view.device, m).launcher, pack_signature(self._workload, m)
        manifest = launcher.manifest
        assert manifest.pack and manifest.pack_format

        arguments = {"source": signature["source"].check("values", view, view.device)}
        for name, array in (("scales", scales), ("zeros", zeros)):
            if array is not None or name in signature:
                arguments[name] = _address(name, array, signature, view.device, handle)
        arguments["row_stride"], arguments["k_stride"] = view.strides if along_k else view.strides[::-1]
        data = library.empty((manifest.pack.bytes(m),), "uint8", view.device, handle)
        arguments["packed"] = view_of("packed", data, handle).address
        with driver.current(view.device):
            if fault := launcher.pack(m, arguments, handle):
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

    def _rows(self, a: Any, view: View, out: Any, stream: int) -> int:
        if self._packed == "a":
            return a.shape[0] if isinstance(a, Packed) else 0
        if len(view.shape) < 2:
            raise InvalidInput("a", f"has shape {tuple(view.shape)}, but should be a matrix [m, k]")
        if self._m_is_halved:  # only `out` can tell an odd M
            shape = () if out is None else view_of("out", out, stream).shape
            return shape[-2] if len(shape) > 1 else 2 * view.shape[-2]
        return view.shape[-2]

    def _choice(self, device: int, m: int) -> _Choice:
        gpu = driver.gpu(device)
        entries = [entry for entry in self._entries if entry.kernel.manifest.arch == gpu.arch]
        if not entries:
            held = ", ".join(sorted({entry.kernel.manifest.arch for entry in self._entries}))
            raise InvalidInput("arch", f"{self.name} has kernels for {held}, but {gpu.name} is {gpu.arch}")
        kernel = next((kernel for kernel, max_m in entries if m <= max_m), None)
        if kernel is None:
            raise InvalidInput("m", f"{m} is above the {entries[-1].max_m} rows that {self.name} serves")
        return _Choice(_launcher(kernel, device), call_signature(self._workload, m), kernel.manifest.workspace_bytes(m))

    def _packed_address(self, launcher: Launcher, operand: Any, m: int, stream: int) -> int:
        name, manifest = str(self._packed), launcher.manifest
        assert manifest.pack
        if not isinstance(operand, Packed):
            raise InvalidInput(name, f"should be the result of {self.name}.pack, not {type(operand).__name__}")
        if operand.pack_format != manifest.pack_format:
            raise InvalidInput(
                name, f"has pack_format {operand.pack_format}, but the kernel takes {manifest.pack_format}"
            )
        view = view_of(name, operand.data, stream)
        return _bytes(manifest.pack.bytes(m)).check(name, view, launcher.device)

    def _new_output(self, library: Library, expected: Expected, m: int, device: int, stream: int) -> Any:
        w = self._workload
        if w.ldd is None and w.stride_d is None:
            return library.empty(expected.shape, expected.dtypes[0], device, stream)
        d = w.operand("d").at(m)
        flat = library.empty((d.total_bytes * 8 // d.bits,), expected.dtypes[0], device, stream)
        return library.strided(flat, expected.shape, expected.strides or ())


@lru_cache
def _bytes(size: int) -> Expected:
    return Expected(("uint8",), (size,), (1,), 16)


def _address(name: str, array: Any, signature: Mapping[str, Expected], device: int, stream: int) -> int:
    if array is None:
        raise InvalidInput(name, "is needed by this workload")
    if name not in signature:
        raise InvalidInput(name, "is not part of this workload; tune one that has it")
    return signature[name].check(name, view_of(name, array, stream), device)


def _workspace_address(workspace: Any, needed: int, device: int, stream: int) -> int:
    view = view_of("workspace", workspace, stream)
    expected, size = _workspace(view.dtype, tuple(view.shape))
    if size < needed:
        raise InvalidInput("workspace", f"has {size} bytes, but this call needs {needed}; see workspace_bytes(m)")
    return expected.check("workspace", view, device)


@lru_cache
def _workspace(dtype: str, shape: tuple[int, ...]) -> tuple[Expected, int]:
    """What a dense array of any type must look like, and its size in bytes."""
    bits = int(re.sub(r"\D*(\d*).*", r"\1", dtype, count=1) or 8)
    return Expected((dtype,), shape, packed_strides(shape), 16, flat=True), prod(shape) * bits // 8
