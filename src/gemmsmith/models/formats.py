"""How a layer's weights are stored, in the fields of a workload."""

from dataclasses import dataclass, replace
from math import gcd

from gemmsmith.models.rows import Fields
from gemmsmith.tuner.workload.fields import SCALE_BLOCK
from gemmsmith.tuner.workload.rules import GROUP_SIZES

PLAIN_TYPES = ("f16", "bf16", "f32", "tf32", "f64")
ALL_OF_K = -1  # as a group's size


@dataclass(frozen=True)
class Format:
    """Its values need not be ones that a workload takes: `Workload.parse` alone says what has a kernel."""

    title: str
    b_dtype: str | None = None  # None if only the title is known
    a_dtype: str | None = None  # None for the model's own type
    scale: str | None = None
    group_size: int | None = None
    scale_dtype: str | None = None
    zero_point: bool = False
    symmetric: bool = True  # so that a zero point, if there is one, is a constant
    act_order: bool = False

    @property
    def quantised(self) -> bool:
        return self.b_dtype not in PLAIN_TYPES

    def fields(self, dtype: str, k: int) -> Fields:
        """For a model whose activations are `dtype`."""
        fields: Fields = {"a_dtype": self.a_dtype or dtype, "b_dtype": self.b_dtype, "scale": self.scale}
        fields |= {"scale_dtype": self.scale_dtype, "zero_point": self.zero_point, "act_order": self.act_order}
        if size := self.group_size:
            # As in `unpack_gptq`, a larger group is several with the same scale.
            smaller = gcd(size, max(GROUP_SIZES))
            fields["group_size"] = k if size == ALL_OF_K else smaller if smaller in GROUP_SIZES else size
        if self.a_dtype and self.quantised:
            fields |= {"a_from": dtype, "out_dtype": dtype}
        return {name: value for name, value in fields.items() if value}


MXFP4 = Format("MXFP4", "e2m1", group_size=32, scale_dtype="e8m0")
NVFP4 = Format("NVFP4", "e2m1", group_size=16, scale_dtype="e4m3")
MXFP8 = Format("MXFP8", "e4m3", group_size=32, scale_dtype="e8m0")


def plain(dtype: str) -> Format:
    return Format(dtype, dtype, dtype)


def scaled(dtype: str, scale: str, *, weights_only: bool = False) -> Format:
    """8-bit weights with a scale for the `tensor`, each `row` or each `block`."""
    kind = "INT8" if dtype == "s8" else "FP8"
    title = f"{kind} with a scale for each {scale}" + (" and 16-bit activations" if weights_only else "")
    return Format(title, dtype, None if weights_only else dtype, scale)


def blocks(shape: list[int]) -> str:
    """The `scale` of blocks of this shape."""
    return "block" if shape == [SCALE_BLOCK, SCALE_BLOCK] else f"block of {' × '.join(map(str, shape))}"


def w4a8(weights: Format) -> Format:
    """4-bit integers, times activations that are quantised to FP8 for each token."""
    return replace(weights, title=f"{weights.title} with FP8 activations", a_dtype="e4m3", scale="row")


def integers(method: str, bits: int, group_size: int, *, symmetric: bool, act_order: bool = False) -> Format:
    """GPTQ's and AWQ's, which `unpack_gptq` and `unpack_awq` give as unsigned, with a zero point."""
    act_order = act_order and group_size != ALL_OF_K
    title = f"{bits}-bit {method}" + (" with act-order" if act_order else "")
    return Format(title, f"u{bits}", group_size=group_size, zero_point=True, symmetric=symmetric, act_order=act_order)
