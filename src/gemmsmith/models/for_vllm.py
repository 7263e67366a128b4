"""`--for vllm`: the functions that the plug-in asks for on each rank. It needs no vLLM."""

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
from gemmsmith.tuner.workload.operand import ceil_div
from gemmsmith.tuner.workload.rules import GROUP_SIZES

_SIXTEEN_BITS = ("f16", "bf16")
_VOCABULARY_STEP = 64  # vLLM pads the vocabulary to a multiple, and then divides it
_GPT_OSS_STEP = 64  # and likewise each rank's share of gpt-oss's MXFP4 experts, for its default kernel on Hopper


def fields_of(layer: Layer, dtype: str, stored: Format) -> Fields:
    """The workload of one rank's share of a layer. With a gate, `n` is the width of its result."""
    if layer.top_k and stored.group_size == ALL_OF_K:  # which experts' kernels lack, so the scale is repeated
        stored = replace(stored, group_size=max(GROUP_SIZES))
    return layer.fields() | {"b_layout": "col"} | stored.fields(dtype, layer.k)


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
    for layer in layers:
        if options.tp > 1 and layer.role in REPLICATED:
            continue
        if not (stored := _format(layer, dtype, is_dynamic_fp8)):
            yield LeftOut(1, f"{layer.name} is {layer.format and layer.format.title}, which the plug-in leaves to vLLM")
            continue
        layer = _as_called(layer, config.activation, options.tp)
        yield Need(layer, fields_of(layer, dtype, stored))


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
