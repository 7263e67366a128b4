"""Tiny checkpoints in every format, each beside the 16-bit one that it stands for.

A writer takes n and k, and returns a matrix's tensors and its weight in f32. It shares no code with the readers.
"""

import json
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from safetensors.torch import load_file, save_file
from tiny_models import CONFIGS, distance, logits, tiny

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
SIZES = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "vocab_size": 128}
# A token takes every expert, so that rounding cannot change its choice.
EXPERTS = {
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 128},
    "mixtral": {"num_local_experts": 3, "num_experts_per_tok": 3},
    "gpt_oss": {"num_local_experts": 3, "num_experts_per_tok": 3, "intermediate_size": 96},
}
SPREAD = 0.08  # of weights


def steps(*shape, size):
    return (0.5 + torch.rand(shape)) * size


def words(values, bits, order=None):
    """Packs each row, with its first value, or the first of `order`, in the lowest bits."""
    fields = values.long().unflatten(1, (-1, 32 // bits))[..., order or slice(None)]
    return (fields << torch.arange(0, 32, bits)).sum(-1).int()


def scattered(k, size):
    """A g_idx. Layers with the same input have the same, as they do in real checkpoints."""
    return (torch.randperm(k, generator=torch.Generator().manual_seed(k)) // size).int()


def integers(n, k, bits, size, *, symmetric=False, g_idx=None):
    size, top = k if size == -1 else size, 2**bits
    group, shape = torch.arange(k) // size if g_idx is None else g_idx, (n, -(-k // size))
    q, scales = torch.randint(top, (n, k)), steps(*shape, size=SPREAD * 3 / top).bfloat16()
    zeros = torch.full(shape, top // 2) if symmetric else torch.randint(top * 3 // 8, top * 5 // 8, shape)
    if not symmetric:
        zeros[0] = 0  # which GPTQ's first format cannot store without a borrow
    return q, scales, zeros, group.int(), (q - zeros[:, group]) * scales.float()[:, group]


def gptq(n, k, bits=4, size=128, v2=False, act_order=False):
    q, scales, zeros, g_idx, weight = integers(n, k, bits, size, g_idx=scattered(k, size) if act_order else None)
    qzeros = words(zeros.T, bits) - (0 if v2 else {4: 0x11111111, 8: 0x01010101}[bits])
    return {"qweight": words(q, bits).T, "qzeros": qzeros, "scales": scales.T.half(), "g_idx": g_idx}, weight


def awq(n, k):
    q, scales, zeros, _, weight = integers(n, k, 4, 64)
    pack = partial(words, bits=4, order=[0, 2, 4, 6, 1, 3, 5, 7])
    return {"qweight": pack(q.T), "qzeros": pack(zeros.T), "scales": scales.T.half()}, weight


def packed(n, k, bits=4, size=128, symmetric=True, act_order=False):
    """compressed-tensors' signed values and zeros are stored with half their range added."""
    g_idx = scattered(k, size) if act_order else None
    q, scales, zeros, _, weight = integers(n, k, bits, size, symmetric=symmetric, g_idx=g_idx)
    tensors = {"weight_packed": words(q, bits), "weight_scale": scales, "weight_shape": torch.tensor([n, k])}
    tensors |= {} if symmetric else {"weight_zero_point": words(zeros.T, bits).T}
    return tensors | ({"weight_g_idx": g_idx} if act_order else {}), weight


def eight_bits(n, k, dtype=torch.float8_e4m3fn, per="row", name="weight_scale", static=False):
    values = (torch.randn(n, k) * 30).clamp(-127, 127).to(dtype)
    scale = steps(*{"tensor": (), "row": (n, 1), "block": (-(-n // 128), -(-k // 128))}[per], size=SPREAD / 30)
    scale = scale.bfloat16().float()
    factors = scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[:n, :k] if per == "block" else scale
    return {"weight": values, name: scale} | (
        {"input_scale": torch.tensor(0.05)} if static else {}
    ), values.float() * factors


def inverse_fp8(n, k, per):
    """GPTQModel's, whose `weight_scale_inv` is what the weights were multiplied by."""
    tensors, weight = eight_bits(n, k, per=per)
    scale = tensors["weight_scale"]
    return {"weight": tensors["weight"], "weight_scale_inv": 1 / (scale[:, 0] if per == "row" else scale)}, weight


def e2m1(n, k):
    codes = torch.randint(16, (n, k))
    return (codes[:, 0::2] + 16 * codes[:, 1::2]).byte(), E2M1[codes]


def mxfp4(n, k):
    (data, values), exponents = e2m1(n, k), torch.randint(-7, -4, (n, k // 32))
    weight = values * (2.0**exponents).repeat_interleave(32, 1)
    return {"weight_packed": data, "weight_scale": (exponents + 127).byte()}, weight


def mxfp8(n, k, name="weight_scale"):
    values, exponents = (torch.randn(n, k) * 90).clamp(-448, 448), torch.randint(-12, -9, (n, k // 32))
    values = values.to(torch.float8_e4m3fn)
    weight = values.float() * (2.0**exponents).repeat_interleave(32, 1)
    return {"weight": values, name: (exponents + 127).byte()}, weight


def nvfp4(n, k, modelopt=False, shared=True):
    (data, values), scales = e2m1(n, k), steps(n, k // 16, size=200).to(torch.float8_e4m3fn)
    whole = torch.tensor(SPREAD / 600) * (1 if shared else 0.5 + torch.rand(()))
    if modelopt:
        tensors = {"weight": data, "weight_scale_2": whole, "input_scale": torch.tensor(0.1)}
    else:
        tensors = {"weight_packed": data, "weight_global_scale": 1 / whole[None], "input_global_scale": torch.ones(1)}
    return tensors | {"weight_scale": scales}, values * scales.float().repeat_interleave(16, 1) * whole


def compressed(activations=None, **weights):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, "ignore": ["lm_head"]}


@dataclass(frozen=True)
class Case:
    write: Callable
    config: dict
    family: str = "llama"
    dtype: torch.dtype = torch.bfloat16
    rounding: float = 0.03  # the most that logits may be off, by norm
    layers: str = r".*\.(\w+_proj|w[123])"
    sizes: dict = field(default_factory=dict)


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": False}
BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
INVERSE = {
    **{"bits": 8, "group_size": -1, "desc_act": False, "lm_head": False, "method": "fp8", "quant_method": "fp8"},
    **{"format": "float8_e4m3fn", "checkpoint_format": "float8_e4m3fn", "pack_dtype": "int32", "meta": {"uri": "x"}},
    **{"weight_scale_method": "row", "weight_scale_semantics": "inverse"},
}
W4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128}
NVFP4 = compressed(num_bits=4, type="float", strategy="tensor_group", group_size=16)
FP8, INT8 = ({"num_bits": 8, "type": kind, "strategy": "token", "dynamic": True} for kind in ("float", "int"))
F16, A8 = {"dtype": torch.float16, "rounding": 0.005}, {"rounding": 0.12}  # FP8 activations have 3 bits of fraction
block_fp8, int8 = partial(eight_bits, per="block", name="weight_scale_inv"), partial(eight_bits, dtype=torch.int8)
tensor_fp8 = partial(eight_bits, per="tensor", static=True)

CASES = {
    "gptq": Case(gptq, GPTQ, **F16),
    "gptq_v2_8_bits": Case(
        partial(gptq, bits=8, size=-1, v2=True), GPTQ | {"bits": 8, "group_size": -1, "checkpoint_format": "gptq_v2"}
    ),
    "gptq_act_order": Case(
        partial(gptq, size=32, act_order=True), GPTQ | {"group_size": 32, "desc_act": True}, "qwen2", **F16
    ),
    "awq": Case(awq, {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM"}, **F16),
    "w4a16": Case(packed, compressed(**W4)),
    "w4a16_zeros_act_order": Case(
        partial(packed, symmetric=False, act_order=True), compressed(**W4, symmetric=False, actorder="group")
    ),
    "w4a8": Case(packed, compressed(FP8, **W4), **A8),
    "w8a8_int8": Case(int8, compressed(INT8, num_bits=8, type="int", strategy="channel"), rounding=0.06),
    "fp8_tensor": Case(tensor_fp8, {"quant_method": "fp8", "activation_scheme": "static"}, **A8),
    "fp8_weights_only": Case(eight_bits, compressed(num_bits=8, type="float", strategy="channel")),
    "fp8_block": Case(block_fp8, BLOCKS, **A8),
    "fp8_inverse_row": Case(partial(inverse_fp8, per="row"), INVERSE),
    "mxfp4": Case(mxfp4, compressed(num_bits=4, type="float", strategy="group", group_size=32)),
    "mxfp8": Case(mxfp8, compressed(num_bits=8, type="float", strategy="group", group_size=32)),
    "nvfp4": Case(nvfp4, NVFP4),
    "experts_gptq": Case(gptq, GPTQ, "mixtral", **F16),
    "experts_w4a8_zeros": Case(
        partial(packed, symmetric=False), compressed(FP8, **W4, symmetric=False), "qwen3_moe", **A8
    ),
    "experts_fp8_block": Case(block_fp8, BLOCKS, "qwen3_moe", **A8),
    "experts_fp8_row": Case(
        eight_bits, compressed(FP8, num_bits=8, type="float", strategy="channel"), "qwen3_moe", **A8
    ),
    "experts_int8": Case(
        int8, compressed(INT8, num_bits=8, type="int", strategy="channel"), "qwen3_moe", layers=r".*experts.*"
    ),
    "experts_nvfp4_modelopt": Case(
        partial(nvfp4, modelopt=True, shared=False),
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
        "qwen3_moe",
        layers=r".*experts.*",
    ),
    "experts_mxfp8": Case(
        partial(mxfp8, name="weight_scale_inv"), {"quant_method": "mxfp8", "weight_block_size": [1, 32]}, "qwen3_moe"
    ),
    "experts_gpt_oss": Case(mxfp4, {"quant_method": "mxfp4"}, "gpt_oss", layers=r".*experts"),
}


def write(case, folder):
    """Into `folder`, and what it stands for into `folder`/dequantised, which it returns as a stock model in f32."""
    sizes = (
        SIZES
        | dict.fromkeys(CONFIGS[case.family].keys() & {"head_dim"}, 64)
        | EXPERTS.get(case.family, {})
        | case.sizes
    )
    (model := tiny(case.family, case.dtype, **sizes)).save_pretrained(dense := folder / "dequantised")
    plain, stored = load_file(dense / "model.safetensors"), {}
    for name, tensor in sorted(plain.items()):
        path, _, last = name.rpartition(".")
        if not re.fullmatch(case.layers, path) or last.endswith("bias"):
            stored[name] = tensor
        elif last == "weight":
            turned = case.family == "gpt2"
            tensors, weight = case.write(*(tensor.T if turned else tensor).shape)
            plain[name] = weight.T if turned else weight
            stored |= {f"{path}.{part}": array for part, array in tensors.items()}
        else:  # gpt-oss's experts
            tensors, weights = zip(*(case.write(*expert.T.shape) for expert in tensor), strict=True)
            plain[name] = torch.stack(weights).mT
            stored[f"{name}_blocks"] = torch.stack(
                [tensor["weight_packed"].unflatten(1, (-1, 16)) for tensor in tensors]
            )
            stored[f"{name}_scales"] = torch.stack([tensor["weight_scale"] for tensor in tensors])
    save(plain, dense / "model.safetensors")
    save(stored, folder / "model.safetensors")
    shutil.copy(dense / "config.json", folder)
    edit_config(folder, quantization_config=case.config)
    return type(model).from_pretrained(dense, dtype=torch.float32, use_kernels=False).requires_grad_(False)


def save(tensors, path):
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, {"format": "pt"})


def edit_tensors(folder, change):
    """`change` alters the checkpoint's dictionary in place."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save(tensors, folder / "model.safetensors")


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def check_logits(model, stock, case, shapes=((2, 5),)):
    """At each batch and length."""
    off = {shape: round(distance(logits(model, *shape).cpu(), logits(stock, *shape)), 5) for shape in shapes}
    print(f"distance of the logits from the dequantised model's: {off}, with {case.rounding} allowed")
    assert all(gap < case.rounding for gap in off.values()), f"the logits are off by {off}"


def check_weights(model, stock):
    """Each quantised layer's weights come back out of the form that its kernel takes."""
    for path, layer in model.named_modules():
        if type(layer).__name__ == "QuantisedLinear":
            other = stock.get_submodule(path)
            expected = other.weight if isinstance(other, torch.nn.Linear) else other.weight.T
            off = distance(layer.matrix().dequantised().cpu(), expected)
            assert off < 1e-6, f"{path} unpacks to weights that are {off:.3g} from the checkpoint's"
