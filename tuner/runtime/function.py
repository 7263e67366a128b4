"""A named GEMM that users call: it checks the arrays, and picks the kernel by device and M."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

from gemmsmith.intrins.dtype import DTYPES
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.manifest.kernel import Entry
from gemmsmith.tuner.manifest.span import Span
from gemmsmith.tuner.runtime.binding import Bindings, Label
from gemmsmith.tuner.runtime.calls import Calls, PackedForm
from gemmsmith.tuner.runtime.packing import Packed, pack
from gemmsmith.tuner.runtime.signature import with_extras


class Function:
    """Comes from `gemmsmith.load`. Calls are safe across threads, streams, devices and graph capture."""

    def __init__(self, name: str, entries: Sequence[Entry], spans: Sequence[Span] = ()) -> None:
        self.name = name
        self._spans = tuple(spans)
        self._calls = Calls(name, entries)
        self._entries, self._workload = self._calls.entries, self._calls.workload
        self._packed = self._calls.packed_operands
        self._bindings = Bindings(self._calls)

    def __repr__(self) -> str:
        return f"<gemmsmith function {self.name}: {len(self._entries)} kernels>"

    @property
    def dispatch(self) -> list[dict[str, Any]]:
        """Each kernel's `manifest`, as JSON values, with the `max_m` up to which it is chosen on its architecture."""
        return [
            {"max_m": entry.max_m, "manifest": entry.kernel.manifest.model_dump(mode="json")} for entry in self._entries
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
        """Returns D, or `out`; or a tuple, if the workload has several outputs.

        `beta` is 1 if `c` is given. `pdl=False` turns programmatic dependent launch off. An epilogue's arrays and
        numbers go by their names.
        """
        # Every line here counts towards a call's host time.
        arrays: Sequence[Any]
        label: Label
        numbers = self._calls.keywords.take_numbers(extras) if self._calls.keywords.numbers else ()
        if extras or workspace is not None or self._packed:
            label, arrays = self._gathered(a, b, out, workspace, extras, pdl)
        elif out is None:
            label, arrays = (("a", "b"), None, pdl), (a, b)
        else:
            label, arrays = (("a", "b", "out"), None, pdl), (a, b, out)
        if alpha != 1 or beta is not None:
            self._check_scalars(alpha, beta, extras.get("c"))
        if beta is None:
            beta = 0.0 if not extras or extras.get("c") is None else 1.0

        latest = self._bindings.latest
        known = latest.label == label and latest.matches(*arrays)
        d = latest.call(arrays, alpha, beta, numbers, stream) if known else None
        return self._bindings.call(label, arrays, alpha, beta, numbers, stream) if d is None else d

    with_extras(__call__)

    def pack(
        self,
        values: Any,
        *,
        scales: Any = None,
        zeros: Any = None,
        order: Any = None,
        operand: str | None = None,
        stream: Any = None,
    ) -> Packed:
        """Packs the sparse or quantised operand, or a layer's second with `operand="down"`. Waits for it."""
        optional = {"scales": scales, "zeros": zeros, "order": order}
        arrays = {"values": values} | {name: array for name, array in optional.items() if array is not None}
        return pack(self._calls, operand, arrays, stream)

    def _gathered(
        self, a: Any, b: Any, out: Any, workspace: Any, extras: dict[str, Any], pdl: bool
    ) -> tuple[Label, Sequence[Any]]:
        """The dense operand comes first, since its library decides the stream and makes D."""
        arrays = {"b": b, "a": a} if "a" in self._packed else {"a": a, "b": b}
        if self._workload.epilogue and out is None:
            out = extras.pop("d", None)  # as the epilogue calls it
        self._calls.keywords.check(extras)
        for name, array in (("out", out), *extras.items(), ("workspace", workspace)):
            if array is not None:
                arrays[name] = array
        form: PackedForm = None
        for name in self._packed:
            operand = arrays.get(name)
            if not isinstance(operand, Packed):
                raise InvalidInput(name, f"should be the result of {self.name}.pack, not {type(operand).__name__}")
            arrays[name] = operand.data
            form = (*form, operand.pack_format) if form else (operand.shape[0], operand.pack_format)
        return (tuple(arrays), form, pdl), tuple(arrays.values())

    def _check_scalars(self, alpha: float, beta: float | None, c: Any) -> None:
        for name, value in (("alpha", alpha), ("beta", beta or 0)):
            if not isinstance(value, Real):
                raise InvalidInput(name, f"should be a number, not {type(value).__name__}")
        if DTYPES[self._workload.out_dtype].integer and (alpha != 1 or beta not in (None, 0, 1)):
            raise InvalidInput("alpha" if alpha != 1 else "beta", "for an integer D, alpha is 1 and beta is 0 or 1")
        if beta and self._workload.epilogue:
            raise InvalidInput("beta", "is not part of this workload; an epilogue names its own numbers")
        if beta and c is None:
            raise InvalidInput("c", "is needed when beta is not 0")


def calls_of(function: Function) -> Calls:
    """For `gemmsmith.torch`, which has a shorter way to them."""
    return function._calls


def spans_of(function: Function) -> Sequence[Span]:
    return function._spans
