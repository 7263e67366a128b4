"""Every intrinsic. Shapes and architectures follow the PTX ISA manual's chapters on each instruction."""

from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from itertools import product
from typing import Literal

from gemmsmith.intrins.dtype import Type
from gemmsmith.intrins.intrinsic import AccumulatorMove, FragmentLoad, Intrinsic, Layout, MatrixMove, Multiply, Shape

Types = list[tuple[Type, Type, Type]]  # of A, B and the accumulator


def _pairs(first: Type, second: Type, accumulator: Type) -> Types:
    return [(a, b, accumulator) for a in (first, second) for b in (first, second)]


F16: Types = [("f16", "f16", "f32")]
F16_SUMS: Types = [("f16", "f16", "f16")]
BF16: Types = [("bf16", "bf16", "f32")]
TF32: Types = [("tf32", "tf32", "f32")]
F64: Types = [("f64", "f64", "f64")]
FP8 = _pairs("e4m3", "e5m2", "f32")
INT8 = _pairs("s8", "u8", "s32")
INT4 = _pairs("s4", "u4", "s32")

WMMA_SHAPES = [(16, 16, 16), (32, 8, 16), (8, 32, 16)]
FLOAT_WIDTHS = range(8, 257, 8)
INTEGER_WIDTHS = (8, 16, 24, *range(32, 257, 16))

# family, oldest architecture, shapes, types
_ROWS: list[tuple[str, int, list[tuple[int, int, int]], Types]] = [
    ("fma", 75, [(1, 1, 1)], [("f32", "f32", "f32"), *F64]),
    ("dp4a", 75, [(1, 1, 4)], [*INT8[:3], ("u8", "u8", "u32")]),
    ("wmma", 75, WMMA_SHAPES, [*F16, *F16_SUMS, ("s8", "s8", "s32"), ("u8", "u8", "s32")]),
    ("wmma", 75, [(8, 8, 32)], [("s4", "s4", "s32"), ("u4", "u4", "s32")]),
    ("wmma", 80, WMMA_SHAPES, BF16),
    ("wmma", 80, [(16, 16, 8)], TF32),
    ("mma", 75, [(16, 8, 8)], F16 + F16_SUMS),
    ("mma", 75, [(8, 8, 16)], INT8),
    ("mma", 75, [(8, 8, 32)], INT4),
    ("mma", 80, [(16, 8, 16)], F16 + F16_SUMS),
    ("mma", 80, [(16, 8, 8), (16, 8, 16)], BF16),
    ("mma", 80, [(16, 8, 4), (16, 8, 8)], TF32),
    ("mma", 80, [(16, 8, 16), (16, 8, 32)], INT8),
    ("mma", 80, [(16, 8, 32), (16, 8, 64)], INT4),
    ("mma", 80, [(8, 8, 4)], F64),
    ("mma", 89, [(16, 8, 32)], FP8),
    ("mma", 90, [(16, 8, 4), (16, 8, 8), (16, 8, 16)], F64),
    ("mma_sp", 80, [(16, 8, 16), (16, 8, 32)], F16 + BF16),
    ("mma_sp", 80, [(16, 8, 32), (16, 8, 64)], INT8),
    ("mma_sp", 80, [(16, 8, 64), (16, 8, 128)], INT4),
    ("mma_sp", 89, [(16, 8, 64)], FP8),
    ("wgmma", 90, [(64, n, 16) for n in FLOAT_WIDTHS], F16 + BF16),
    ("wgmma", 90, [(64, n, 8) for n in FLOAT_WIDTHS], TF32),
    ("wgmma", 90, [(64, n, 32) for n in FLOAT_WIDTHS], FP8),
    ("wgmma", 90, [(64, n, 32) for n in INTEGER_WIDTHS], INT8),
    ("wgmma_sp", 90, [(64, n, 32) for n in FLOAT_WIDTHS], F16 + BF16),
    ("wgmma_sp", 90, [(64, n, 64) for n in FLOAT_WIDTHS], FP8),
    ("wgmma_sp", 90, [(64, n, 64) for n in INTEGER_WIDTHS], INT8),
]

MULTIPLIES = tuple(
    Multiply(family, min_arch, Shape(*shape), *types)
    for family, min_arch, shapes, all_types in _ROWS
    for types, shape in product(all_types, shapes)
)


def matrix_move(family: Literal["ldmatrix", "stmatrix"], count: int, *, transposed: bool) -> MatrixMove:
    return MatrixMove(family, 75 if family == "ldmatrix" else 90, count, transposed)


def fragment_load(wmma: Multiply, operand: Literal["a", "b"], *, k_major: bool) -> FragmentLoad:
    layout: Layout = "row" if k_major == (operand == "a") else "col"
    return FragmentLoad("wmma_load", wmma.min_arch, wmma.shape, operand, wmma.a, layout, wmma.registers(operand))


def accumulator_move(multiply: Multiply, verb: Literal["fill", "store"]) -> AccumulatorMove:
    family, shape = ("wmma", multiply.shape) if multiply.family == "wmma" else ("mma", multiply.shape._replace(k=0))
    return AccumulatorMove(f"{family}_{verb}", multiply.min_arch, shape, multiply.d, multiply.registers("d"))


def _moves() -> Iterator[Intrinsic]:
    """Loads, fills and stores follow from the multiplies that need them, oldest architecture first."""
    for count, transposed in product((1, 2, 4), (False, True)):
        yield matrix_move("ldmatrix", count, transposed=transposed)
        yield matrix_move("stmatrix", count, transposed=transposed)
    for multiply in sorted(MULTIPLIES, key=lambda intrinsic: intrinsic.min_arch):
        if multiply.threads == 32:
            yield accumulator_move(multiply, "fill")
            yield accumulator_move(multiply, "store")
        if multiply.family == "wmma":
            for k_major in (True, False) if multiply.transposes else (True,):
                yield fragment_load(multiply, "a", k_major=k_major)
                yield fragment_load(multiply, "b", k_major=k_major)


MULTIPLY = {multiply.name: multiply for multiply in MULTIPLIES}
CATALOGUE: dict[str, Intrinsic] = dict(MULTIPLY)
for _move in _moves():
    CATALOGUE.setdefault(_move.name, _move)


def matching(globs: Iterable[str]) -> list[Intrinsic]:
    """The intrinsics whose name or family matches any glob, in any case."""
    patterns = [glob.lower().replace(".", "_") for glob in globs]
    return [
        intrinsic
        for intrinsic in CATALOGUE.values()
        if any(pattern == intrinsic.family or fnmatchcase(intrinsic.name, pattern) for pattern in patterns)
    ]
