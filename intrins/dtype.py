"""Element types."""

from dataclasses import dataclass
from typing import Literal, get_args

Type = Literal["f64", "f32", "tf32", "f16", "bf16", "e4m3", "e5m2", "s32", "u32", "s8", "u8", "s4", "u4", "e2m1"]
TYPES: tuple[Type, ...] = get_args(Type)
FP8_TYPES: tuple[Type, ...] = ("e4m3", "e5m2")


@dataclass(frozen=True)
class DType:
    bits: int
    mantissa: int  # stored fraction bits that count; 0 for an integer
    array: str  # the type of an array of these, as NumPy, CuPy and PyTorch name it
    spellings: tuple[str, ...]
    signed: bool = True

    @property
    def integer(self) -> bool:
        return self.mantissa == 0

    @property
    def lowest(self) -> int:
        """The least value of an integer type."""
        return -(1 << self.bits - 1) if self.signed else 0

    @property
    def highest(self) -> int:
        return self.lowest + (1 << self.bits) - 1

    def bytes(self, count: int) -> int:
        """The size of `count` elements, in whole bytes."""
        return (count * self.bits + 7) // 8


DTYPES: dict[Type, DType] = {
    "f64": DType(64, 52, "float64", ("float64", "fp64", "double")),
    "f32": DType(32, 23, "float32", ("float32", "fp32", "float", "single")),
    "tf32": DType(32, 10, "float32", ("tfloat32", "tensorfloat32")),
    "f16": DType(16, 10, "float16", ("float16", "fp16", "half")),
    "bf16": DType(16, 7, "bfloat16", ("bfloat16",)),
    "e4m3": DType(8, 3, "float8_e4m3fn", ("float8_e4m3fn", "float8_e4m3", "fp8_e4m3", "e4m3fn")),
    "e5m2": DType(8, 2, "float8_e5m2", ("float8_e5m2", "fp8_e5m2")),
    "s32": DType(32, 0, "int32", ("int32", "i32")),
    "u32": DType(32, 0, "uint32", ("uint32",), signed=False),
    "s8": DType(8, 0, "int8", ("int8", "i8")),
    "u8": DType(8, 0, "uint8", ("uint8",), signed=False),
    "s4": DType(4, 0, "uint8", ("int4", "i4")),
    "u4": DType(4, 0, "uint8", ("uint4",), signed=False),
    "e2m1": DType(4, 1, "uint8", ("float4_e2m1fn", "float4_e2m1fn_x2", "fp4", "fp4_e2m1")),
}
_SPELLINGS = {spelling: name for name, dtype in DTYPES.items() for spelling in (name, *dtype.spellings)}


def parse_type(text: str) -> Type:
    """The type that `text` names, in any usual spelling."""
    try:
        return _SPELLINGS[text.strip().lower().removeprefix("torch.")]
    except KeyError:
        raise ValueError(f"{text!r} is not a type; use one of {', '.join(TYPES)}") from None
