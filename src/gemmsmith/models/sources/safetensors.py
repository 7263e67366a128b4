"""A model's layers from the headers of safetensors files: each tensor's name, type and shape."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from math import prod
from typing import Annotated, BinaryIO

from pydantic import BaseModel, Field, TypeAdapter, ValidationError
from pydantic_core import from_json

from gemmsmith.models import formats
from gemmsmith.models.formats import ALL_OF_K, MXFP4, MXFP8, NVFP4, Format
from gemmsmith.models.layers import Layer, Model, stacked_shape
from gemmsmith.models.names import role_of, some_of
from gemmsmith.models.sources.config import Config
from gemmsmith.models.sources.quantisation import Quantisation
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.workload.fields import SCALE_BLOCK
from gemmsmith.tuner.workload.operand import ceil_div

MAX_HEADER_BYTES = 100_000_000  # the format's own limit


class Tensor(BaseModel):
    dtype: Annotated[str, Field(pattern=r"^\w{1,20}$")]
    shape: Annotated[tuple[Annotated[int, Field(ge=0, lt=1 << 63)], ...], Field(max_length=16)]


Tensors = dict[str, Tensor]
Stored = tuple[int, int, Format]  # n, k and the format

_TENSORS = TypeAdapter(dict[Annotated[str, Field(max_length=300)], Tensor])
_PLAIN = {"F16": "f16", "BF16": "bf16", "F32": "f32", "F64": "f64"}
_EIGHT_BITS = {"F8_E4M3": "e4m3", "F8_E5M2": "e5m2", "I8": "s8"}
_TOKENS = re.compile(r"(^|\.)(embed_tokens|wte|word_embeddings|tok_embeddings|shared|embed_in|embeddings?)$")
# A header does not say what a matrix is for. These are looked up, not multiplied.
_TABLE = re.compile(
    r"(emb|embed|embedding|embedder|embeds_layer|token|quer(y|ie)_feat(ure)?|codebook|bias|table)s?(\.\d+)?$"
    r"|(^|\.)(wte|wpe|shared|embed_(tokens|positions|in)\w*|\w*norm\w*)(\.\d+)?$"
)
_BLOCK_DIAGONAL = re.compile(r"\.(wo_a|o_a_proj)$")


def recognises(start: bytes) -> bool:
    return start[4:9] == b"\0\0\0\0{"


def header(file: BinaryIO, start: bytes) -> Tensors:
    """`start` has been read from `file` already. It stops at the header's end, so the weights need not be there."""
    if (size := int.from_bytes(start[:8], "little")) > MAX_HEADER_BYTES:
        raise InvalidInput("file", f"has a safetensors header of more than the limit of {MAX_HEADER_BYTES:,} bytes")
    if len(data := start[8 : 8 + size] + file.read(max(0, 8 + size - len(start)))) < size:
        raise InvalidInput("file", "is a safetensors file that ends within its header; download it again")
    try:
        entries = from_json(data)
        return _TENSORS.validate_python({name: entry for name, entry in entries.items() if name != "__metadata__"})
    except (ValueError, AttributeError) as error:
        where = f" at {error.errors()[0]['loc'][0]!r:.100}" if isinstance(error, ValidationError) else ""
        raise InvalidInput("file", f"has a damaged safetensors header{where}; download it again") from None


def read(tensors: Tensors, config: Config, quantisation: Quantisation | None) -> Model:
    modules = _by_module(tensors)
    # GPT-2's Conv1D stores [inputs, outputs], which shows in a layer that widens.
    widening = (own["weight"].shape for path, own in modules.items() if path.endswith(".c_fc") and "weight" in own)
    conv1d = any(len(shape) == 2 and shape[0] < shape[1] for shape in widening)

    found, unread = [], set()
    for path, own in modules.items():
        declared = quantisation.format_of([path], spared=False, tower=False) if quantisation else None
        gemms = config.count("o_groups") if _BLOCK_DIAGONAL.search(path) else 1
        if experts := _stacked(path, own, config, declared):
            found.append(experts)
        elif _TABLE.search(path) and "bias" not in own and "patch_embed" not in path:
            continue
        elif gemms and (stored := matrix_of(own, declared)) and stored[0] % gemms == 0:
            layer = Layer(path, stored[0] // gemms, stored[1], "bias" in own, side_by_side=gemms)
            if conv1d and "weight" in own and re.search(r"\.(c_attn|q_attn|c_proj|c_fc)$", path):
                layer = replace(layer, n=layer.k, k=layer.n, b_layout="row")
            found.append((layer, stored[2]))
        elif _is_gemm(path, own):
            unread.add(re.sub(r"\.\d+(?=\.|$)", ".*", path))

    notes = [f"these are stored in a way that is not read, and are missing: {some_of(unread)}"] if unread else []
    if not any(role_of(layer.path) == "head" for layer, _ in found):
        found += _tied_head(modules, config)
        if not config.values and any(_TOKENS.search(path) for path in modules):
            notes.append("a head that shares the embedding's weights is listed only with the model's config.json")
    if not quantisation and any("g_idx" in own for own in modules.values()):
        notes.append("only a config tells of act-order, so it is assumed that this GPTQ checkpoint has none")
    types = Counter(
        _PLAIN[header.dtype] for name, header in tensors.items() if header.dtype in _PLAIN and "scale" not in name
    )
    dtype = next((name for name, _ in types.most_common() if name in ("f16", "bf16")), None)
    stored_as = {layer.path: stored for layer, stored in found}
    return Model([layer for layer, _ in found], config.heads, stored=stored_as, dtype=dtype, notes=notes)


def _by_module(tensors: Tensors) -> dict[str, Tensors]:
    """By path, with blocks in the order of their numbers."""
    modules: dict[str, Tensors] = {}
    for name in sorted(tensors, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(9), name)):
        path, _, own = re.sub(r"in_proj_(weight|bias)$", r"in_proj.\1", name).rpartition(".")  # MultiheadAttention's
        modules.setdefault(path, {})[own] = tensors[name]
    return modules


def _is_gemm(path: str, own: Tensors) -> bool:
    """For a module that could not be read: whether that is a loss. Convolutions and norms are none."""
    weights = [header for name, header in own.items() if len(header.shape) > 1 and "bias" not in name]
    return bool(weights) and bool(role_of(path) or re.search("experts|moe", path) or _BLOCK_DIAGONAL.search(path))


def _tied_head(modules: dict[str, Tensors], config: Config) -> Iterator[tuple[Layer, Format]]:
    """A checkpoint stores the embedding once, though the head multiplies by it too."""
    if not (config.values and config.has_head) or config.values.get("tie_word_embeddings") is False:
        return
    vocabulary = config.count("vocab_size")
    for path, own in modules.items():
        if _TOKENS.search(path) and (stored := matrix_of(own, None)) and vocabulary in (None, stored[0]):
            bias = any(
                "bias" in modules.get(head_path, ()) for head_path in ("lm_head", "cls.predictions", "vocab_projector")
            )
            yield Layer("lm_head", *stored[:2], bias), stored[2]
            return


def matrix_of(own: Tensors, declared: Format | None) -> Stored | None:
    """The tensors say whether a layer is quantised and mostly how. `declared`, from the config, adds the rest."""
    if "qweight" in own:
        return _gptq_or_awq(own, declared)
    weight = own.get("weight_packed") or own.get("weight")
    if not weight or len(weight.shape) != 2 or not all(weight.shape):
        return None
    n, width = weight.shape
    if weight.dtype in _PLAIN:
        return n, width, formats.plain(_PLAIN[weight.dtype])
    scale = own.get("weight_scale_inv") or own.get("weight_scale") or own.get("scale")
    scales = prod(scale.shape) if scale else 0
    if weight.dtype in ("U8", "I8") and scale and scale.dtype in ("U8", "F8_E8M0", "F8_E4M3"):
        four_bits = NVFP4 if scale.dtype == "F8_E4M3" else MXFP4
        if scales * (four_bits.group_size or 0) == n * 2 * width:
            return n, 2 * width, four_bits
    if weight.dtype == "I32" and declared and declared.b_dtype in ("s4", "s8"):
        return n, width * (8 if declared.b_dtype == "s4" else 4), declared
    if not (dtype := _EIGHT_BITS.get(weight.dtype)):
        return None
    if scale and scale.dtype in ("U8", "F8_E8M0") and scales * 32 == n * width:
        return n, width, MXFP8
    if declared and declared.b_dtype == dtype:
        return n, width, declared
    blocks = ceil_div(n, SCALE_BLOCK), ceil_div(width, SCALE_BLOCK)
    kinds = {n: "row"} | ({scales: "block"} if scale and scale.shape == blocks else {}) | {1: "tensor"}
    return n, width, formats.scaled(dtype, kinds[scales]) if scales in kinds else Format(f"{dtype} with unknown scales")


def _gptq_or_awq(own: Tensors, declared: Format | None) -> Stored | None:
    shapes = [own[name].shape if name in own else () for name in ("qweight", "scales", "qzeros")]
    if any(len(shape) != 2 or not all(shape) for shape in shapes):
        return None
    (rows, columns), (groups, n), (_, zeros) = shapes
    if (bits := 32 * zeros // n) not in (2, 3, 4, 8) or columns not in (n, zeros):
        return None
    method, k = ("GPTQ", rows * 32 // bits) if columns == n else ("AWQ", rows)
    if declared and declared.b_dtype == f"u{bits}":
        return n, k, declared
    sizes = (size for size in (128, 64, 32) if ceil_div(k, size) == groups)  # the last group may be short
    return n, k, formats.integers(method, bits, ALL_OF_K if groups == 1 else next(sizes, k // groups), symmetric=False)


def _stacked(path: str, own: Tensors, config: Config, declared: Format | None) -> tuple[Layer, Format] | None:
    """Experts in two tensors. gpt-oss's are [experts, outputs, inputs / 32, 16], two values to a byte."""
    blocks = [own[name].shape for name in ("gate_up_proj_blocks", "down_proj_blocks") if name in own]
    up, down = own.get("gate_up_proj"), own.get("down_proj")
    if [len(shape) for shape in blocks] == [4, 4]:
        shapes, stored = [(*shape[:2], 32 * shape[2]) for shape in blocks], MXFP4
    elif up and down and up.dtype in _PLAIN:
        shapes, stored = [up.shape, down.shape], formats.plain(_PLAIN[up.dtype])
    elif up and down and up.dtype in _EIGHT_BITS:
        shapes, stored = [up.shape, down.shape], declared or Format(f"{_EIGHT_BITS[up.dtype]} with unknown scales")
    else:
        return None
    if not (shape := stacked_shape(shapes[0], shapes[1], gated=True)):
        return None
    bias = "down_proj_bias" in own
    gate = "interleaved" if config.model_type == "gpt_oss" or (bias and not config.values) else "halves"
    return Layer(path, *shape[:2], bias, shape[2], shapes[1][0], config.top_k, gate, config.activation), stored
