"""The words and limits of the field `epilogue`, which the parser reads and the printer writes."""

import ast
from typing import Literal

from gemmsmith.intrins.dtype import Type
from gemmsmith.tuner.epilogue import arithmetic, functions
from gemmsmith.tuner.epilogue.graph import UNFOLDED, Function, Tensor, add, multiply

MAX_LENGTH = 2000
MAX_DEPTH = 32
MAX_OPERATIONS = 128
MAX_ACROSS_COLUMNS = 8
MAX_NAME_LENGTH = 32
MAX_TABLE = 2**30  # elements of an array with the index m % R
MAX_BLOCK = 256  # columns of B, which is the widest tile

OPERATORS: dict[type[ast.operator], Function] = {
    ast.Add: add,
    ast.Sub: arithmetic.subtract,
    ast.Mult: multiply,
    ast.Div: arithmetic.divide,
}
COMPARISONS: dict[type[ast.cmpop], Function] = {
    ast.Lt: arithmetic.less,
    ast.LtE: arithmetic.less_or_equal,
    ast.Gt: arithmetic.greater,
    ast.GtE: arithmetic.greater_or_equal,
    ast.Eq: arithmetic.equal,
    ast.NotEq: arithmetic.unequal,
}
FUNCTIONS: dict[str, Function] = {
    "where": arithmetic.where,
    "min": arithmetic.minimum,
    "max": arithmetic.maximum,
    "clamp": arithmetic.clamp,
    "abs": arithmetic.absolute,
    "exp": arithmetic.exp,
    "log": arithmetic.log,
    "sqrt": arithmetic.sqrt,
    "rsqrt": arithmetic.rsqrt,
    "tanh": arithmetic.tanh,
    "erf": arithmetic.erf,
    "sigmoid": arithmetic.sigmoid,
    "relu": functions.relu,
    "silu": functions.silu,
    "gelu": functions.gelu,
    "gelu_tanh": functions.gelu_tanh,
}
# Each with its operation, and whether it takes the width of a block.
ACROSS_COLUMNS: dict[str, tuple[Literal["sum", "max", "rotate_half"], bool]] = {
    "row_sum": ("sum", False),
    "row_max": ("max", False),
    "block_sum": ("sum", True),
    "block_max": ("max", True),
    "rotate_half": ("rotate_half", True),
}


def default_type(tensor: Tensor) -> Type | Literal["out"]:
    """What has one value for each row, or for each block of a row, is a statistic or a scale."""
    per_block = "n" not in tensor.axes or tensor.columns.divisor > UNFOLDED.divisor
    return "f32" if "m" in tensor.axes and per_block else "out"
