"""Has the GEMM before quantise the input of a block FP8 GEMM, which would otherwise launch a kernel for that."""

from typing import NamedTuple

import torch

from gemmsmith.torch.backend.builder import Builder
from gemmsmith.torch.backend.gemms import Gemm
from gemmsmith.torch.backend.nodes import Node
from gemmsmith.tuner.workload.fields import SCALE_BLOCK

FP8 = torch.float8_e4m3fn
_LEAST_MAGNITUDE = 1e-20  # so that a block of zeros has a scale

aten = torch.ops.aten


class QuantisedInput(NamedTuple):
    values: Node  # [m, k]
    scales: Node  # [m, k / 128]


def takes_blocks(gemm: Gemm) -> bool:
    fields = gemm.fields
    in_blocks = fields.get("scale") == "block" and not fields["k"] % SCALE_BLOCK
    return in_blocks and "a_from" in fields and fields["a_dtype"] == "e4m3"


def quantised_input(a: Node, k: int, builder: Builder) -> QuantisedInput:
    """As ordinary nodes, which the fusion of the GEMM before takes in like any others."""
    blocks = builder.reshape(builder.cast(a, torch.float32), (-1, k // SCALE_BLOCK, SCALE_BLOCK))
    largest = builder.call(aten.amax.default, builder.call(aten.abs.default, blocks), [2], True)
    largest = builder.call(aten.clamp_min.default, largest, _LEAST_MAGNITUDE)
    scales = builder.call(aten.div.Tensor, largest, torch.finfo(FP8).max)
    values = builder.cast(builder.call(aten.div.Tensor, blocks, scales), FP8)
    return QuantisedInput(builder.reshape(values, (-1, k)), builder.reshape(scales, (-1, k // SCALE_BLOCK)))
