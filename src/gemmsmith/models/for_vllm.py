"""`--for vllm`: the functions that the plug-in asks for on each rank. It needs no vLLM."""

import re
from collections.abc import Sequence
from dataclasses import replace

from gemmsmith.models.description import Checkpoint, describe
from gemmsmith.models.for_any import on_one_gpu
from gemmsmith.models.formats import ALL_OF_K, MXFP4, Format, plain
from gemmsmith.models.layers import UNKNOWN_ACTIVATION, Layer
from gemmsmith.models.names import Named
from gemmsmith.models.needs import Need, Needs, check_fields
from gemmsmith.models.rows import Fields, LeftOut, Note, Options
from gemmsmith.models.sharding import REPLICATED
from gemmsmith.models.sources.config import Config
from gemmsmith.models.types import spelt
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.workload.fields import Workload
from gemmsmith.tuner.workload.operand import ceil_div
from gemmsmith.tuner.workload.rules import GROUP_SIZES

FUSED_NORM_MODELS = ("llama", "mistral", "qwen2", "qwen3")  # in vLLM, only a residual and RMSNorm join their layers

_AFTER_NORM = {"out": (0, "gate_up"), "down": (1, "qkv")}  # by the role before it: how many blocks on, and the role
_DEFAULT_EPS = 1e-6
_SIXTEEN_BITS = ("f16", "bf16")
_VOCABULARY_STEP = 64  # vLLM pads the vocabulary to a multiple, and then divides it
_GPT_OSS_STEP = 64  # and likewise each rank's share of gpt-oss's MXFP4 experts, for its default kernel on Hopper


def fields_of(layer: Layer, dtype: str, stored: Format) -> Fields:
    """The workload of one rank's share of a layer. With a gate, `n` is the width of its result."""
    if layer.top_k and stored.group_size == ALL_OF_K:  # which experts' kernels lack, so the scale is repeated
        stored = replace(stored, group_size=max(GROUP_SIZES))
    return layer.fields() | {"b_layout": "col"} | stored.fields(dtype, layer.k)


def fields_around_norm(before: Fields, after: Fields, eps: float) -> tuple[Fields, Fields] | None:
    """Those of two bf16 layers, with a residual and RMSNorm between them. What is not normalised could overflow f16."""
    if after.get("gate", "none") == "none":
        result = "acc * factor[m]" + " + shift[n]" * after.get("bias", False)  # the bias comes after the factor
    elif after["activation"] == "silu" and not after.get("bias"):
        result = "silu(gate * factor[m]) * (up * factor[m])"
    else:
        return None
    norm = f"scaled[m, n] = d * gamma[n]; factor[m] = rsqrt(row_sum(d * d) / {before['n']} + {float(eps)})"
    return (
        before | {"epilogue": f"d[m, n] = acc + residual[m, n]; {norm}"},
        after | {"bias": False, "activation": "none", "epilogue": f"d[m, n] = {result}"},
    )


def needs(checkpoint: Checkpoint, options: Options) -> Needs:
    check_fields(options, "vllm")
    if options.ep not in (None, options.tp):
        raise InvalidInput(
            "ep", "should equal --tp, as vLLM's --enable-expert-parallel divides experts among all ranks"
        )
    model, config = describe(checkpoint), Config(checkpoint.config)
    yield from map(Note, model.notes)
    if not (dtype := spelt(options.fields.get("dtype"))):  # as vLLM's --dtype auto
        dtype = model.stated_dtype if model.stated_dtype in _SIXTEEN_BITS else "bf16"
    if dtype not in _SIXTEEN_BITS:
        raise InvalidInput("dtype", f"should be f16 or bf16 with --for vllm, not {dtype}")

    padded = [_padded(layer, options) for layer in model.layers]
    layers, notes = on_one_gpu(replace(model, layers=padded), replace(options, fields={}, fuse=True, experts=True))
    yield from notes
    scheme = config.find("quantization_config")
    is_dynamic_fp8 = isinstance(scheme, dict) and scheme.get("activation_scheme") == "dynamic"
    in_bf16 = []
    for layer in layers:
        if options.tp > 1 and layer.role in REPLICATED:
            continue
        if not (stored := _format(layer, dtype, is_dynamic_fp8)):
            yield LeftOut(1, f"{layer.name} is {layer.format and layer.format.title}, which the plug-in leaves to vLLM")
            continue
        layer = _as_called(layer, config.activation, options.tp)
        yield (need := Need(layer, fields_of(layer, dtype, stored)))
        in_bf16 += [need] * (stored == plain("bf16"))
    if config.model_type in FUSED_NORM_MODELS and options.tp == 1 and not _is_batch_invariant(options):
        yield from _with_norms(in_bf16, config)


def _is_batch_invariant(options: Options) -> bool:
    fields = {"m": 1, "n": 8, "k": 8, "batch_invariant": options.fields.get("batch_invariant")}  # in any spelling
    return Workload.parse(fields).batch_invariant


def _with_norms(needs: Sequence[Need], config: Config) -> Needs:
    """The same layers again, each with its half of a norm."""
    eps = config.values.get("rms_norm_eps", _DEFAULT_EPS)
    if not isinstance(eps, int | float) or not 0 <= eps < 1:
        raise InvalidInput("file", f"the config's rms_norm_eps should be a number from 0 to 1, not {eps!r}")
    numbered = ((re.search(r"\.(\d+)\.", need.layer.path), need) for need in needs)
    places = {(int(block[1]), need.layer.role): need for block, need in numbered if block}
    for (block, role), before in places.items():
        step, next_role = _AFTER_NORM.get(role, (0, ""))
        after = places.get((block + step, next_role)) if next_role else None
        if after and (fields := fields_around_norm(before.fields, after.fields, eps)):
            yield from map(Need, (replace(need.layer, kind="fused_") for need in (before, after)), fields)


def _padded(layer: Named, options: Options) -> Named:
    if layer.role == "head":
        step = _VOCABULARY_STEP
    elif layer.activation == "swiglu_oai" and layer.format == MXFP4:
        step = _GPT_OSS_STEP * (1 if options.ep else options.tp)
    else:
        return layer
    return replace(layer, n=ceil_div(layer.n, step) * step)


def _as_called(layer: Named, activation: str, tp: int) -> Named:
    """A head's bias is its caller's. That of a layer which is divided along K is added by one rank alone."""
    if layer.epilogue:  # which the plug-in leaves to vLLM
        return replace(layer, activation=UNKNOWN_ACTIVATION, epilogue=None)
    if layer.role == "gate_up" and activation != UNKNOWN_ACTIVATION:
        return replace(layer, n=layer.n // 2, gate="halves", activation=activation)
    if layer.role == "head" or (tp > 1 and layer.role in ("out", "down")):
        return replace(layer, bias=False)
    return layer


def _format(layer: Named, dtype: str, is_dynamic_fp8: bool) -> Format | None:
    """As vLLM multiplies it, or None if the plug-in lacks that."""
    stored, experts = layer.format, layer.role == "experts"
    if not stored or not stored.quantised:
        return plain(dtype)
    if stored.a_dtype == stored.b_dtype == "e4m3" and stored.scale == "tensor":
        return replace(stored, scale="row") if is_dynamic_fp8 else None if experts else stored
    if stored.a_dtype == stored.b_dtype == "e4m3" and stored.scale:
        return stored
    if (
        (experts and stored.act_order)
        or stored.a_dtype
        or not (stored == MXFP4 or stored.b_dtype in ("s4", "u4", "s8", "u8"))
    ):
        return None
    if stored == MXFP4 or not stored.symmetric:
        return stored
    return replace(stored, b_dtype=str(stored.b_dtype).replace("u", "s"), zero_point=False)  # GPTQ's zeros are not read
