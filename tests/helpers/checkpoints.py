"""Small layers as checkpoints store them, each with what another implementation makes of it. All on the CPU."""

from dataclasses import dataclass, field, replace
from functools import partial

import torch
from transformers import GptOssConfig, Qwen3MoeConfig
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

import gemmsmith

M, N, K = 37, 200, 272  # none a multiple of a block
EXPERTS, TOP_K = 4, 2
FP8 = torch.float8_e4m3fn
MXFP8 = "a_dtype=bf16 b_dtype=e4m3 group_size=32 scale_dtype=e8m0"
W4A8 = "a_dtype=e4m3 a_from=bf16 scale=row"


@dataclass
class Layer:
    case: str
    wanted: torch.Tensor
    arguments: dict  # of a call
    packed: dict = field(default_factory=dict)  # for each operand, the arguments of `pack`
    error: float = 5e-3  # up to three roundings to bf16


def tokens(k):
    """Of a different size in each row and run of K, so that no scale can stand in for another."""
    sizes = 2 ** torch.empty(M, -(-k // 128)).uniform_(-2, 1)
    return (torch.randn(M, k) * sizes.repeat_interleave(128, 1)[:, :k]).bfloat16()


def routing():
    weights, ids = torch.rand(M, EXPERTS).topk(TOP_K)
    return {"ids": ids, "weights": weights}


def random_bytes(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


def decoded(weight, scales):
    return Fp8Dequantize(None).convert({"weight$": weight, "weight_scale_inv": scales.float()})["weight"].double()


def block_fp8(*shape):
    """`weight`, `weight_scale_inv` and their meaning. transformers decodes only whole blocks, so we cut after."""
    *experts, n, k = shape
    blocks = -(-n // 128), -(-k // 128)
    weight = (torch.randn(*experts, blocks[0] * 128, blocks[1] * 128) * 64).clamp(-448, 448).to(FP8)
    scales = 2 ** torch.empty(*experts, *blocks).uniform_(-12, -9)
    return weight[..., :n, :k].contiguous(), scales, decoded(weight, scales)[..., :n, :k]


def quantised(x, dtype, run=None, scale=None):
    """Values of `dtype`, a scale for each run of K unless one is given, and their product."""
    run, largest = run or x.shape[1], 448 if dtype == FP8 else 127
    if scale is None:
        scale = torch.stack([part.abs().amax(1) for part in x.float().split(run, 1)], 1) / largest
    steps = scale.repeat_interleave(run, 1)[:, : x.shape[1]]
    values = (x.float() / steps).clamp(-largest, largest)
    values = (values if dtype == FP8 else values.round()).to(dtype)
    return values, scale, values.double() * steps.double()


def through(experts, x, routed, **parameters):
    experts.double().load_state_dict(parameters)
    return experts(x.double(), routed["ids"], routed["weights"].double()).detach()


def gpt_oss():
    hidden, width = 160, 96
    x, routed, parameters, packed = tokens(hidden), routing(), {}, {}
    for operand, name, n, k in (("b", "gate_up_proj", 2 * width, hidden), ("down", "down_proj", hidden, width)):
        blocks, scales = random_bytes(EXPERTS, n, k // 32, 16), 121 + random_bytes(EXPERTS, n, k // 32) % 5
        parameters[name] = convert_moe_packed_tensors(blocks, scales)
        parameters[f"{name}_bias"] = torch.randn(EXPERTS, n).bfloat16()
        packed[operand] = {"values": blocks.flatten(2).mT, "scales": scales.mT}
    config = GptOssConfig(hidden_size=hidden, intermediate_size=width, num_local_experts=EXPERTS)
    return Layer(
        f"{M}x{width}x{hidden} a_dtype=bf16 b_dtype=e2m1 scale_dtype=e8m0 groups={EXPERTS} top_k={TOP_K} "
        "gate=interleaved activation=swiglu_oai bias=true",
        through(GptOssExperts(config), x, routed, **parameters),
        {"a": x, "bias": parameters["gate_up_proj_bias"], "down_bias": parameters["down_proj_bias"]} | routed,
        packed,
    )


def qwen3_fp8():
    hidden, width = 384, 256
    x, routed = tokens(hidden), routing()
    up, up_scale, gate_up_proj = block_fp8(EXPERTS, 2 * width, hidden)
    down, down_scale, down_proj = block_fp8(EXPERTS, hidden, width)
    experts = Qwen3MoeExperts(Qwen3MoeConfig(hidden_size=hidden, moe_intermediate_size=width, num_experts=EXPERTS))
    return Layer(
        f"{M}x{width}x{hidden} dtype=e4m3 scale=block a_from=bf16 groups={EXPERTS} top_k={TOP_K} "
        "gate=halves activation=silu",
        through(experts, quantised(x, FP8, 128)[2], routed, gate_up_proj=gate_up_proj, down_proj=down_proj),
        {"a": x, "b": up.mT, "b_scale": up_scale.mT, "down": down.mT, "down_scale": down_scale.mT} | routed,
        error=4e-2,  # transformers does not round to FP8 between the two GEMMs
    )


def fp8_linear(activations):
    x, (weight, scales, meaning) = tokens(K), block_fp8(N, K)
    a, a_scale, rounded = quantised(x, FP8, 128)
    fields, given, multiplied = {
        "fp8": ("dtype=e4m3", {"a": a, "a_scale": a_scale}, rounded),
        "from_bf16": ("dtype=e4m3 a_from=bf16", {"a": x}, rounded),
        "bf16": ("a_dtype=bf16 b_dtype=e4m3", {"a": x}, x.double()),
    }[activations]
    case = f"{M}x{N}x{K} scale=block {fields}"
    return Layer(case, multiplied @ meaning.T, given | {"b": weight.T, "b_scale": scales.T})


def quantising(dtype, scale):
    x, kind, static = tokens(K), FP8 if dtype == "e4m3" else torch.int8, scale == "tensor"
    a_scale, b_scale = (torch.tensor([[0.05]]), torch.tensor([[0.03]])) if static else (None, None)
    weight, b_scale, meaning = quantised(torch.randn(N, K), kind, scale=b_scale)
    given = {"a": x, "b": weight.T, "b_scale": b_scale.flatten()} | ({"a_scale": a_scale[0]} if static else {})
    wanted = quantised(x, kind, scale=a_scale)[2] @ meaning.T
    return Layer(f"{M}x{N}x{K} dtype={dtype} scale={scale} a_from=bf16", wanted, given)


def nvfp4():
    x, weight, global_scale = tokens(K), random_bytes(N, K // 2), 3e-4
    scales = (2 ** torch.empty(N, K // 16).uniform_(3, 8.8)).to(FP8)
    return Layer(
        f"{M}x{N}x{K} a_dtype=bf16 b_dtype=e2m1 scale_dtype=e4m3",
        x.double() @ decoded(weight.view(torch.int8), scales).T * global_scale,
        {"a": x, "alpha": global_scale},
        {"b": {"values": weight.T, "scales": scales.T}},
    )


def mxfp8_matrix(*shape):
    """What `pack` takes, with every finite code, and its meaning by PyTorch's own types."""
    *rows, k = shape
    codes = random_bytes(*shape)
    values = torch.where(codes % 128 == 127, 0, codes).view(FP8)
    scales = (114 + random_bytes(*rows, -(-k // 32)) % 5).view(torch.float8_e8m0fnu)
    meaning = values.double() * scales.float().repeat_interleave(32, -1)[..., :k]
    return {"values": values.mT, "scales": scales.mT}, meaning


def mxfp8():
    x, (given, meaning) = tokens(K), mxfp8_matrix(N, K)
    return Layer(f"{M}x{N}x{K} {MXFP8}", x.double() @ meaning.T, {"a": x}, {"b": given})


def int4_matrix(*shape, size=128, signed=True, zero_point=False):
    *rows, k = shape
    groups, lowest = (*rows, -(-k // size)), -8 * signed
    q = torch.randint(lowest, lowest + 16, shape, dtype=torch.int8 if signed else torch.uint8)
    tables = {"scales": (2 ** torch.empty(groups).uniform_(-8, -5)).bfloat16()}
    tables |= {"zeros": torch.randint(lowest, lowest + 16, groups).bfloat16()} if zero_point else {}
    spread = {name: table.double().repeat_interleave(size, -1)[..., :k] for name, table in tables.items()}
    given = {"values": q.mT} | {name: table.mT.contiguous() for name, table in tables.items()}
    return given, (q.double() - spread.get("zeros", 0)) * spread["scales"]


def mxfp4_matrix(*shape):
    """Its scales lie up to 2^13 apart."""
    *rows, k = shape
    blocks, scales = random_bytes(*rows, k // 32, 16), 109 + random_bytes(*rows, k // 32) % 14
    meaning = convert_moe_packed_tensors(blocks.view(-1, *blocks.shape[-3:]), scales.view(-1, *scales.shape[-2:]))
    return {"values": blocks.flatten(-2).mT, "scales": scales.mT}, meaning.mT.reshape(shape).double()


def w4a8(types, matrix):
    x, (given, meaning), b_scale = tokens(288), matrix(N, 288), 0.5 + torch.rand(N)
    wanted = quantised(x, FP8)[2] @ meaning.T * b_scale
    return Layer(f"{M}x{N}x288 {W4A8} {types}", wanted, {"a": x, "b_scale": b_scale}, {"b": given})


def w4a8_experts(types, matrix):
    layer = packed_experts(f"{W4A8} {types}", matrix, lambda x: quantised(x, FP8)[2])
    for operand, given in layer.packed.items():
        layer.arguments[f"{operand}_scale"] = torch.ones(EXPERTS, given["values"].shape[-1])
    return replace(layer, error=4e-2)  # as for `qwen3_fp8`


def packed_experts(types, matrix, multiplied=lambda x: x):
    hidden, width = 288, 160
    x, routed = tokens(hidden), routing()
    (up, gate_up_proj), (down, down_proj) = matrix(EXPERTS, 2 * width, hidden), matrix(EXPERTS, hidden, width)
    experts = Qwen3MoeExperts(Qwen3MoeConfig(hidden_size=hidden, moe_intermediate_size=width, num_experts=EXPERTS))
    return Layer(
        f"{M}x{width}x{hidden} {types} groups={EXPERTS} top_k={TOP_K} gate=halves activation=silu",
        through(experts, multiplied(x), routed, gate_up_proj=gate_up_proj, down_proj=down_proj),
        {"a": x} | routed,
        {"b": up, "down": down},
    )


def gptq_tensors(group_size):
    """`qweight`, `qzeros`, `scales` and `g_idx` of 4-bit act-order weights, and the [k, n] matrix that they mean."""
    groups, shifts = -(-K // group_size), torch.arange(0, 32, 4)
    qweight, qzeros = (
        random_bytes(rows, 4 * words).view(torch.int32) for rows, words in ((K // 8, N), (groups, N // 8))
    )
    scales, g_idx = (2 ** torch.empty(groups, N).uniform_(-8, -5)).half(), (torch.randperm(K) // group_size).int()
    q = (qweight[:, None] >> shifts[:, None] & 15).reshape(K, N)
    zeros = (qzeros[..., None] >> shifts & 15).reshape(groups, N)
    return (qweight, qzeros, scales, g_idx), (q - zeros[g_idx]) * scales[g_idx].double()


def act_order_gptq():
    x, (tensors, meaning) = tokens(K).half(), gptq_tensors(64)
    w = gemmsmith.unpack_gptq(
        *(tensor.numpy() for tensor in tensors), bits=4, group_size=64, checkpoint_format="gptq_v2"
    )
    arrays = {"values": w.q, "scales": w.scales, "zeros": w.zeros, "order": w.order}
    fields = " ".join(f"{name}={value}" for name, value in w.workload.items() if name not in ("n", "k"))
    packed = {"b": {name: torch.from_numpy(array) for name, array in arrays.items()}}
    return Layer(f"{M}x{N}x{K} {fields}", x.double() @ meaning, {"a": x}, packed, error=1e-3)


MAKERS = {
    "gpt_oss": gpt_oss,
    "qwen3_fp8": qwen3_fp8,
    "block_fp8": partial(fp8_linear, "fp8"),
    "fp8_weights": partial(fp8_linear, "bf16"),
    "nvfp4": nvfp4,
    "mxfp8": mxfp8,
    "mxfp8_experts": partial(packed_experts, MXFP8, mxfp8_matrix),
    "w4a8": partial(w4a8, "b_dtype=s4 group_size=128", int4_matrix),
    "w4a8_zeros": partial(
        w4a8, "b_dtype=u4 group_size=32 zero_point=true", partial(int4_matrix, size=32, signed=False, zero_point=True)
    ),
    "w4a8_mxfp4": partial(w4a8, "b_dtype=e2m1 group_size=32", mxfp4_matrix),
    "w4a8_experts": partial(w4a8_experts, "b_dtype=s4 group_size=128", int4_matrix),
    "w4a8_mxfp4_experts": partial(w4a8_experts, "b_dtype=e2m1 group_size=32", mxfp4_matrix),
    "act_order_gptq": act_order_gptq,
    "e4m3_block": partial(fp8_linear, "from_bf16"),
    **{f"{kind}_{scale}": partial(quantising, kind, scale) for kind in ("e4m3", "s8") for scale in ("tensor", "row")},
}


def layer(name):
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return MAKERS[name]()
