"""Quantised weights in one plain form, whatever a checkpoint or a kernel makes of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from gemmsmith.torch.operators.registry import Tensor
from gemmsmith.tuner.runtime.packed_integers import nibbles
from gemmsmith.tuner.workload.fields import SCALE_BLOCK
from gemmsmith.tuner.workload.rules import BYTE_SCALES, FP4_GROUP_SIZES

_FP8 = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
_LEAST_NOT_FINITE = {"e4m3": 0x7F, "e5m2": 0x7C}  # without the sign
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@dataclass(frozen=True)
class QuantisedMatrix:
    """W = (values - zeros) * scales * factors. Every array has a row for each output, so they cut and join alike."""

    b_dtype: str
    group_size: int | None
    # values   [n, k], one integer or FP8 to a byte, or [n, k / 2] for e2m1
    # scales   [n, ceil(k / group_size)] in A's type, or bytes for floats; zeros likewise
    # factors  f32 [n, 1], or [n, ceil(k / 128)] for blocks
    # bias     [n, 1]
    arrays: dict[str, Tensor]
    order: Tensor | None = None  # of act-order: the columns, sorted by group

    def changed(self, change: Callable[[Tensor], Tensor]) -> "QuantisedMatrix":
        arrays = {name: change(array) for name, array in self.arrays.items()}
        return QuantisedMatrix(self.b_dtype, self.group_size, arrays, self.order)

    def linear(self, x: Tensor) -> Tensor:
        """What a kernel computes, in PyTorch, except that x is not quantised."""
        bias = self.arrays["bias"][:, 0].to(x.dtype) if "bias" in self.arrays else None
        return torch.nn.functional.linear(x, self.dequantised().to(x.dtype), bias)

    def dequantised(self) -> Tensor:
        """[n, k] in f32."""
        weights, arrays = self._values(), self.arrays
        columns = torch.arange(weights.shape[1], device=weights.device)
        if self.group_size:
            group = (columns if self.order is None else self.order.argsort()) // self.group_size
            if "zeros" in arrays:
                weights = weights - arrays["zeros"][:, group]
            weights = weights * self._scales()[:, group]
        if "factors" in arrays:
            factors = arrays["factors"]
            weights = weights * (factors if factors.shape[1] == 1 else factors[:, columns // SCALE_BLOCK])
        return weights

    def is_finite(self) -> bool:
        """Without dequantising it."""
        tables = [self._scales() if name == "scales" else self.arrays[name] for name in self.arrays.keys() - {"values"}]
        finite = [table.isfinite().all() for table in tables]
        if self.b_dtype in _FP8:
            finite.append((self.arrays["values"] & 0x7F).max() < _LEAST_NOT_FINITE[self.b_dtype])
        return bool(torch.stack(finite).all())

    def _values(self) -> Tensor:
        values = self.arrays["values"]
        if self.b_dtype == "e2m1":
            table = torch.tensor([*_E2M1, *[-value for value in _E2M1]], dtype=torch.float32, device=values.device)
            return table[nibbles(torch, values).int()]
        return (values.view(_FP8[self.b_dtype]) if self.b_dtype in _FP8 else values).float()

    def _scales(self) -> Tensor:
        scales = self.arrays["scales"]
        if self.b_dtype not in BYTE_SCALES:
            return scales.float()
        return from_e8m0(scales) if self.group_size == FP4_GROUP_SIZES["e8m0"] else scales.view(_FP8["e4m3"]).float()


def joined(matrices: Sequence[QuantisedMatrix], join: Callable[[list[Tensor]], Tensor] = torch.cat) -> QuantisedMatrix:
    """The rows of each after those of the last or, with `torch.stack`, a stack of experts."""
    first = matrices[0]
    arrays = {name: join([matrix.arrays[name] for matrix in matrices]) for name in first.arrays}
    return QuantisedMatrix(first.b_dtype, first.group_size, arrays, first.order)


def from_e8m0(data: Tensor) -> Tensor:
    return torch.exp2(data.float() - 127)
