"""One quantised matrix of a checkpoint: its tensors are checked from their headers, and read only to be packed."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import NoReturn

import torch

from gemmsmith.models.formats import ALL_OF_K, NVFP4, Format
from gemmsmith.models.sources.safetensors import Tensors
from gemmsmith.torch.layers.linear import TYPES
from gemmsmith.torch.operators.registry import Tensor
from gemmsmith.torch.pretrained.matrix import QuantisedMatrix, from_e8m0
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.runtime.packed_integers import fields_of, values_and_zeros
from gemmsmith.tuner.runtime.weights import order_of
from gemmsmith.tuner.workload.fields import SCALE_BLOCK
from gemmsmith.tuner.workload.operand import ceil_div

# Activations get their scales at run time, FP4's are not quantised at all, and the key-value cache stays in 16 bits.
UNUSED = frozenset(
    {"input_scale", "input_zero_point", "input_global_scale", "input_scale_ub", "activation_scale", "weight_shape"}
    | {"output_scale", "output_zero_point", "q_scale", "k_scale", "v_scale", "kv_scale", "prob_scale"}
    | {"k_zero_point", "v_zero_point", "q_zero_point", "k_bias", "v_bias"}
)
_NAMES = {  # what checkpoints call each part
    "values": ("qweight", "weight_packed", "weight"),
    "scales": ("scales", "weight_scale_inv", "weight_scale", "scale"),
    "zeros": ("qzeros", "weight_zero_point"),
    "g_idx": ("g_idx", "weight_g_idx"),
    "multiplier": ("weight_scale_2",),  # NVFP4's global scale, as ModelOpt has it
    "divisor": ("weight_global_scale",),  # and as compressed-tensors has it
    "bias": ("bias",),
}


def refuse(path: str, problem: str) -> NoReturn:
    raise InvalidInput("checkpoint", f"{path} {problem}") from None


@dataclass(frozen=True)
class Stored:
    path: str  # in the checkpoint
    headers: Tensors  # by their last names
    read: Callable[[str], Tensor]  # one of those, on the CPU
    format: Format
    layout: str  # of a `qweight`
    divides: bool  # whether FP8 values are divided by their scales
    n: int  # these three are the model's
    k: int
    bias: bool

    @property
    def format_found(self) -> Format:
        """Only a `g_idx` shows whether the columns are really out of order."""
        return replace(self.format, act_order=self.order is not None)

    def check(self) -> None:
        """That it has the tensors of its format, and no other that might change what they mean."""
        if "qweight" in self.headers and not self.layout:
            refuse(self.path, "has a qweight, but the config names neither GPTQ nor AWQ")
        shapes = self._shapes()
        for part, shape in shapes.items():
            if part not in self._names:
                refuse(self.path, f"is {self.format.title}, but has no {' or '.join(_NAMES[part])}")
            found = self.headers[self._names[part]].shape
            if [size for size in found if size != 1] != [size for size in shape if size != 1]:
                needed = f"{self.format.title} for {self.k} inputs and {self.n} outputs has {shape}"
                refuse(f"{self.path}.{self._names[part]}", f"has shape {found}, but {needed}")
        if "zeros" in self._names.keys() - shapes.keys() and self._tensor("zeros").float().any():
            refuse(self.path, f"has zero points, but the config says that it is symmetric {self.format.title}")
        if "bias" in self._names and not self.bias and self._tensor("bias").any():  # AutoGPTQ gives every layer zeros
            refuse(self.path, "has a bias, but the model's layer has none")
        known = {self._names.get(part) for part in (*shapes, "zeros", "bias")}
        for name in self.headers.keys() - known - UNUSED:
            refuse(self.path, f"has a tensor {name!r}, which is no part of {self.format.title}")

    @cached_property
    def order(self) -> bytes | None:
        """Of act-order, as int32."""
        if "g_idx" not in self._names or (g_idx := self._tensor("g_idx").numpy().ravel()).max() < 0:  # -1 is unset
            return None
        try:
            order = order_of(g_idx, self.k, self._group_size)
        except InvalidInput:
            refuse(self.path, f"has a g_idx that does not divide its {self.k} inputs into groups of {self._group_size}")
        return None if order is None else order.tobytes()

    @cached_property
    def global_scale(self) -> float | None:
        """NVFP4's, as a multiplier."""
        if "divisor" in self._names:
            return float(1 / self._tensor("divisor").double())
        return float(self._tensor("multiplier")) if "multiplier" in self._names else None

    def matrix(self, dtype: torch.dtype, device: torch.device, group_size: int | None) -> QuantisedMatrix:
        """In the workload's groups, which may be several for each of the checkpoint's."""
        shapes = self._shapes()
        own = {part: self._tensor(part).to(device).reshape(shapes[part]) for part in ("values", "scales")}
        own |= {part: self._tensor(part).to(device).reshape(shapes[part]) for part in shapes.keys() & {"zeros", "bias"}}
        if self.format.scale_dtype:
            arrays = {part: own[part].view(torch.uint8) for part in ("values", "scales")}
            if self.global_scale is not None:
                arrays["factors"] = torch.full((self.n, 1), self.global_scale, dtype=torch.float32, device=device)
        elif group_size:
            arrays = self._integers(own)
            group = torch.arange(0, self.k, group_size, device=device) // self._group_size
            arrays |= {
                part: array.to(dtype).expand(self.n, -1)[:, group] for part, array in arrays.items() if part != "values"
            }
            if self.format.scale:  # W4A8's kernels take one for each output too
                arrays["factors"] = torch.ones((self.n, 1), dtype=torch.float32, device=device)
        else:
            arrays = self._scaled(own["values"], own["scales"])
        if self.bias:
            arrays["bias"] = own["bias"].to(dtype)[:, None]
        order = None if self.order is None else torch.frombuffer(bytearray(self.order), dtype=torch.int32).to(device)
        matrix = QuantisedMatrix(str(self.format.b_dtype), group_size, arrays, order)
        if not matrix.is_finite():  # a kernel would make an ordinary number of some
            refuse(self.path, f"has a weight, scale or bias that is NaN, or infinite in {TYPES[dtype]}")
        return matrix

    @cached_property
    def _names(self) -> dict[str, str]:
        return {part: name for part, names in _NAMES.items() for name in reversed(names) if name in self.headers}

    @property
    def _group_size(self) -> int:
        return self.k if self.format.group_size in (None, ALL_OF_K) else min(self.k, self.format.group_size or 0)

    @property
    def _bits(self) -> int:
        return int(str(self.format.b_dtype)[1:])

    def _tensor(self, part: str) -> Tensor:
        return self.read(self._names[part])

    def _in_words(self, part: str) -> bool:
        return part in self._names and self.headers[self._names[part]].dtype == "I32"

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        n, k, groups, shapes = self.n, self.k, ceil_div(self.k, self._group_size), dict[str, tuple[int, ...]]()
        if self.format.scale_dtype:
            shapes = {"values": (n, k // 2 if self.format.b_dtype == "e2m1" else k), "scales": (n, groups)}
            shapes |= {"divisor" if "divisor" in self._names else "multiplier": ()} if self.format == NVFP4 else {}
        elif self.format.scale == "block":
            shapes = {"values": (n, k), "scales": (ceil_div(n, SCALE_BLOCK), ceil_div(k, SCALE_BLOCK))}
        elif not self.format.group_size:
            shapes = {"values": (n, k), "scales": (n, 1)}
        else:
            n_words, k_words = (ceil_div(size * self._bits, 32) for size in (n, k))
            if "qweight" in self.headers:
                values = (k, n_words) if self.layout == "awq" else (k_words, n)
                shapes = {"values": values, "scales": (groups, n), "zeros": (groups, n_words)}
            else:
                shapes = {"values": (n, k_words if self._in_words("values") else k), "scales": (n, groups)}
                shapes |= (
                    {"zeros": (n_words if self._in_words("zeros") else n, groups)} if self.format.zero_point else {}
                )
            shapes |= {"g_idx": (k,)} if self.format.act_order or "g_idx" in self._names else {}
        if (
            shapes["scales"] == (n, 1)
            and "scales" in self._names
            and prod(self.headers[self._names["scales"]].shape) == 1
        ):
            shapes["scales"] = (1, 1)
        return shapes | ({"bias": (n,)} if self.bias else {})

    def _integers(self, own: dict[str, Tensor]) -> dict[str, Tensor]:
        values, scales, zeros, n, k = own["values"], own["scales"], own.get("zeros"), self.n, self.k
        if self.layout:
            values, zeros = values_and_zeros(torch, self.layout, self._bits, values, zeros)
            return {"values": values.T[:n, :k], "scales": scales.T, "zeros": zeros.T[:n]}
        arrays = {"values": self._signed(values)[:, :k], "scales": scales}
        return arrays if zeros is None else arrays | {"zeros": self._signed(zeros.T).T[:n]}

    def _signed(self, tensor: Tensor) -> Tensor:
        """compressed-tensors adds half the range to what it packs."""
        if tensor.dtype != torch.int32:
            return tensor
        return (fields_of(torch, tensor, self._bits) - 2 ** (self._bits - 1)).view(torch.int8)

    def _scaled(self, values: Tensor, scales: Tensor) -> dict[str, Tensor]:
        factors = from_e8m0(scales) if scales.dtype == torch.uint8 else scales.float()
        factors = 1 / factors if self.divides else factors
        if self.format.scale == "block":
            factors = factors.repeat_interleave(SCALE_BLOCK, 0)[: self.n]
        # As bytes, FP8 is spared by whatever casts a model's floating-point tensors.
        values = values.view(torch.uint8) if values.is_floating_point() else values
        return {"values": values, "factors": factors.expand(self.n, -1)}
