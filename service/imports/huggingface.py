"""A Hugging Face config.json. The layers are those of the `modeling_*.py` files of transformers."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from gemmsmith.intrins.intrinsic import Layout
from gemmsmith.service.imports.rows import Options, Row
from gemmsmith.service.imports.workload_json import JsonObject
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.workload.operand import ceil_div


class Linear(NamedTuple):
    name: str
    n: int
    k: int
    bias: bool = False
    b_layout: Layout = "col"


Layers = Iterator[Linear]


@dataclass(frozen=True)
class Model:
    """A config, and one GPU's share of its layers. As in Megatron, a block's first layers divide N and its last K."""

    config: Mapping[str, Any]
    tp: int
    fuse: bool

    def size(self, key: str, default: int | None = None) -> int:
        value = default if self.config.get(key) is None else self.config[key]
        if value is None:
            raise InvalidInput("file", f"the config has no {key}")
        if isinstance(value, bool) or not isinstance(value, int | float) or value < 1 or value % 1 != 0:
            raise InvalidInput("file", f"the config's {key} should be a whole number from 1, not {value!r}")
        return int(value)

    def flag(self, key: str) -> bool:
        if not isinstance(value := self.config.get(key), bool | None):
            raise InvalidInput("file", f"the config's {key} should be true or false, not {value!r}")
        return bool(value)

    def share(self, size: int, what: str) -> int:
        if size % self.tp:
            raise InvalidInput("tp", f"{self.tp} does not divide the model's {size} {what}")
        return size // self.tp

    def attention(self, width: int, heads: int, kv_heads: int, head_dim: int, bias: bool, out_bias: bool) -> Layers:
        q = self.share(heads, "attention heads") * head_dim
        # With more GPUs than key-value heads, several hold a copy of each.
        kv = head_dim * (1 if self.tp % kv_heads == 0 else self.share(kv_heads, "key-value heads"))
        widths = {"qkv": q + 2 * kv} if self.fuse else {"q": q, "k": kv, "v": kv}
        yield from (Linear(name, n, width, bias) for name, n in widths.items())
        yield Linear("out", width, q, out_bias)

    def cross_attention(self, width: int, heads: int, head_dim: int, bias: bool) -> Layers:
        """Its queries have another input than its keys and values. Unfused, it has only the shapes of `attention`."""
        if self.fuse:
            inner = self.share(heads, "attention heads") * head_dim
            yield from (Linear("cross_q", inner, width, bias), Linear("cross_kv", 2 * inner, width, bias))

    def mlp(self, width: int, inner: int, *, gated: bool, bias: bool = False, prefix: str = "") -> Layers:
        inner = self.share(inner, "inner features")
        widths = {"up": inner} if not gated else {"gate_up": 2 * inner} if self.fuse else {"gate": inner, "up": inner}
        yield from (Linear(prefix + name, n, width, bias) for name, n in widths.items())
        yield Linear(f"{prefix}down", width, inner, bias)

    def head(self, width: int, bias: bool = False) -> Linear:
        return Linear("head", ceil_div(self.size("vocab_size"), self.tp), width, bias)

    def fused(self) -> "Model":
        return Model(self.config, self.tp, fuse=True)


def _gpt2(model: Model) -> Layers:
    width, heads, crossed = model.size("n_embd"), model.size("n_head"), model.flag("add_cross_attention")
    block = (
        *model.fused().attention(width, heads, heads, width // heads, True, True),
        *(model.fused().cross_attention(width, heads, width // heads, True) if crossed else ()),
        *model.mlp(width, model.size("n_inner", 4 * width), gated=False, bias=True),
    )
    yield from (layer._replace(b_layout="row") for layer in block)  # Conv1D stores [inputs, outputs]
    yield model.head(width)


def _bert(model: Model) -> Layers:
    width, heads = model.size("hidden_size"), model.size("num_attention_heads")
    yield from model.attention(width, heads, heads, width // heads, True, True)
    if model.flag("add_cross_attention"):
        yield from model.cross_attention(width, heads, width // heads, True)
    yield from model.mlp(width, model.size("intermediate_size"), gated=False, bias=True)
    yield Linear("head_transform", width, width, bias=True)
    yield model.head(width, bias=True)


def _t5(model: Model, feed_forward: str = "relu") -> Layers:
    width, heads, head_dim = model.size("d_model"), model.size("num_heads"), model.size("d_kv")
    yield from model.attention(width, heads, heads, head_dim, False, False)
    yield from model.cross_attention(width, heads, head_dim, False)
    gated = str(model.config.get("feed_forward_proj", feed_forward)).startswith("gated")
    yield from model.mlp(width, model.size("d_ff"), gated=gated)
    yield model.head(width)


def _gated_mlp(model: Model, width: int) -> Layers:
    return model.mlp(width, model.size("intermediate_size"), gated=True, bias=model.flag("mlp_bias"))


def _experts(model: Model, width: int, inner: str = "intermediate_size") -> Layers:
    count = "num_local_experts" if "num_local_experts" in model.config else "num_experts"  # by family and release
    yield Linear("router", model.size(count), width)
    yield from model.mlp(width, model.size(inner), gated=True, prefix="expert_")


def _qwen_experts(model: Model, width: int, shared: bool = False) -> Layers:
    if model.config.get("mlp_only_layers") or model.size("decoder_sparse_step", 1) > 1:
        yield from _gated_mlp(model, width)
    yield from _experts(model, width, inner="moe_intermediate_size")
    if shared:
        yield from model.mlp(width, model.size("shared_expert_intermediate_size"), gated=True, prefix="shared_")
        yield Linear("shared_router", 1, width)


def _like_llama(
    *biases: str, mlp: Callable[[Model, int], Layers] = _gated_mlp, **defaults: int
) -> Callable[[Model], Layers]:
    """A family obeys only the flags among `biases`. `defaults` are its config class's, for keys that are absent."""

    def layers(model: Model) -> Layers:
        obeyed = {key: value for key, value in model.config.items() if key in biases or not key.endswith("_bias")}
        model = replace(model, config=defaults | obeyed)
        width, heads = model.size("hidden_size"), model.size("num_attention_heads")
        kv_heads, head_dim = model.size("num_key_value_heads", heads), model.size("head_dim", width // heads)
        bias = model.flag("attention_bias")
        yield from model.attention(width, heads, kv_heads, head_dim, bias or model.flag("qkv_bias"), bias)
        yield from mlp(model, width)
        yield model.head(width)

    return layers


FAMILIES: dict[str, Callable[[Model], Layers]] = {
    **dict.fromkeys(("bert", "roberta", "xlm-roberta"), _bert),
    **dict.fromkeys(("gemma2", "gemma3_text"), _like_llama("attention_bias", head_dim=256, num_key_value_heads=4)),
    **dict.fromkeys(("granite", "llama"), _like_llama("attention_bias", "mlp_bias")),
    **dict.fromkeys(("olmo", "olmo2"), _like_llama("attention_bias")),
    "gemma": _like_llama("attention_bias", head_dim=256, num_key_value_heads=16),
    "gpt2": _gpt2,
    "mistral": _like_llama(num_key_value_heads=8),
    "mixtral": _like_llama(mlp=_experts, num_key_value_heads=8),
    "mt5": partial(_t5, feed_forward="gated-gelu"),
    "olmoe": _like_llama("attention_bias", mlp=_experts),
    "phi3": lambda model: _like_llama()(model.fused()),
    "qwen2": _like_llama(qkv_bias=True, num_key_value_heads=32),
    "qwen2_moe": _like_llama(
        "qkv_bias", mlp=partial(_qwen_experts, shared=True), qkv_bias=True, num_key_value_heads=16
    ),
    "qwen3": _like_llama("attention_bias", head_dim=128, num_key_value_heads=32),
    "qwen3_moe": _like_llama("attention_bias", mlp=_qwen_experts, num_key_value_heads=4),
    "smollm3": _like_llama("attention_bias", "mlp_bias", num_key_value_heads=4),
    "t5": _t5,
}


def recognises(value: Any) -> bool:
    return isinstance(value, dict) and not value.keys().isdisjoint({"model_type", "architectures", "hidden_size"})


def read(config: JsonObject, options: Options) -> Iterator[Row]:
    if not (family := FAMILIES.get(str(config.get("model_type")))):
        known = f"gemmsmith knows {', '.join(sorted(FAMILIES))}, and other layers can be listed in a workload CSV"
        problem = f"model_type {config['model_type']!r} is unknown" if "model_type" in config else "has no model_type"
        raise InvalidInput("file", f"{problem}; {known}")
    if config.get("quantization_config") and options.fields.keys().isdisjoint({"dtype", "a_dtype", "b_dtype"}):
        remedy = "such as --b-dtype u4 --group-size 128 --zero-point, or --dtype e4m3 --scale row"
        raise InvalidInput("dtype", f"the model is quantised, so give the types that your engine multiplies, {remedy}")
    layers = list(family(Model(config, options.tp, options.fuse)))
    if "m" not in options.fields:
        raise InvalidInput("m", "a config has no number of tokens; give some, such as --m 1,16,512 or --m 1..4096")
    dtype = config.get("dtype") or config.get("torch_dtype")
    return (Row(config.line, layer._asdict() | {"dtype": dtype}) for layer in layers)
