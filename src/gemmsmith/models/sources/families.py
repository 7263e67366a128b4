"""The families that need no PyTorch. Their layers are those of transformers, under the paths of their checkpoints."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from gemmsmith.models.layers import Layer
from gemmsmith.models.sources.config import MAX_BLOCKS, Config
from gemmsmith.tuner.errors import InvalidInput

Layers = Iterator[Layer]
Mlp = Callable[[Config, int, int], Layers]  # takes the block's number and its width


def _blocks(config: Config, key: str, default: int) -> range:
    """Blocks differ at most in their types, so there is no need to follow a config that claims a billion."""
    return range(min(config.size(key, default), MAX_BLOCKS))


def _within(parent: str, *layers: Layer) -> Layers:
    return (replace(layer, path=f"{parent}.{layer.path}") for layer in layers)


def _gpt2(config: Config) -> Layers:
    width, conv = config.size("n_embd"), partial(Layer, bias=True, b_layout="row")
    heads, inner = config.size("n_head"), config.size("n_inner", 4 * width)
    q = width // heads * heads
    block = [conv("attn.c_attn", 3 * q, width), conv("attn.c_proj", width, q)]
    if config.flag("add_cross_attention"):
        crossed = conv("q_attn", q, width), conv("c_attn", 2 * q, width), conv("c_proj", width, q)
        block += _within("crossattention", *crossed)
    block += conv("mlp.c_fc", inner, width), conv("mlp.c_proj", width, inner)
    for index in _blocks(config, "n_layer", 12):
        yield from _within(f"transformer.h.{index}", *block)
    if config.has_head:
        yield Layer("lm_head", config.size("vocab_size"), width)


def _bert(config: Config, base: str, transform: str, head: str) -> Layers:
    width, heads, linear = config.size("hidden_size"), config.size("num_attention_heads"), partial(Layer, bias=True)
    q, inner = width // heads * heads, config.size("intermediate_size")
    attention = [linear(f"self.{name}", q, width) for name in ("query", "key", "value")]
    attention.append(linear("output.dense", width, q))
    block = list(_within("attention", *attention))
    if config.flag("add_cross_attention"):
        block += _within("crossattention", *attention)
    block += linear("intermediate.dense", inner, width), linear("output.dense", width, inner)
    for index in _blocks(config, "num_hidden_layers", 12):
        yield from _within(f"{base}.encoder.layer.{index}", *block)
    if config.has_head:
        yield from (linear(transform, width, width), linear(head, config.size("vocab_size"), width))


def _t5(config: Config, feed_forward: str = "relu") -> Layers:
    width, q, inner = config.size("d_model"), config.size("num_heads") * config.size("d_kv"), config.size("d_ff")
    gated = config.flag("is_gated_act", str(config.values.get("feed_forward_proj", feed_forward)).startswith("gated"))
    attention = [*(Layer(name, q, width) for name in "qkv"), Layer("o", width, q)]
    mlp = [*(Layer(name, inner, width) for name in (("wi_0", "wi_1") if gated else ("wi",))), Layer("wo", width, inner)]
    encoder = _blocks(config, "num_layers", 6)
    for index in encoder:
        yield from _within(f"encoder.block.{index}.layer.0.SelfAttention", *attention)
        yield from _within(f"encoder.block.{index}.layer.1.DenseReluDense", *mlp)
    if not config.architecture.endswith(("EncoderModel", "ForTokenClassification")):
        for index in _blocks(config, "num_decoder_layers", len(encoder)):
            yield from _within(f"decoder.block.{index}.layer.0.SelfAttention", *attention)
            yield from _within(f"decoder.block.{index}.layer.1.EncDecAttention", *attention)
            yield from _within(f"decoder.block.{index}.layer.2.DenseReluDense", *mlp)
    if config.has_head:
        yield Layer("lm_head", config.size("vocab_size"), width)


def _gated_mlp(config: Config, index: int, width: int, key: str = "intermediate_size", path: str = "mlp") -> Layers:
    inner, bias = config.size(key), config.flag("mlp_bias")
    ups = [Layer(name, inner, width, bias) for name in ("gate_proj", "up_proj")]
    return _within(path, *ups, Layer("down_proj", width, inner, bias))


def _joined_mlp(config: Config, index: int, width: int) -> Layers:
    inner = config.size("intermediate_size")
    return _within("mlp", Layer("gate_up_proj", 2 * inner, width), Layer("down_proj", width, inner))


def _experts(config: Config, index: int, width: int, key: str = "intermediate_size", path: str = "mlp") -> Layers:
    count = config.size("num_local_experts" if "num_local_experts" in config.values else "num_experts")  # by release
    yield Layer(f"{path}.gate", count, width)
    routing = count, config.top_k, "halves", config.activation
    yield Layer(f"{path}.experts", config.size(key), width, False, "col", *routing)


def _qwen_experts(config: Config, index: int, width: int, shared: bool = False) -> Layers:
    if not isinstance(dense := config.values.get("mlp_only_layers") or [], list):
        raise InvalidInput("file", f"the config's mlp_only_layers should be a list, not {dense!r}")
    if index in dense or (index + 1) % config.size("decoder_sparse_step", 1):
        yield from _gated_mlp(config, index, width)
        return
    yield from _experts(config, index, width, "moe_intermediate_size")
    if shared:
        yield from _gated_mlp(config, index, width, "shared_expert_intermediate_size", "mlp.shared_expert")
        yield Layer("mlp.shared_expert_gate", 1, width)


def _like_llama(
    *biases: str, mlp: Mlp = _gated_mlp, joined: bool = False, **defaults: int
) -> Callable[[Config], Layers]:
    """A family obeys only the flags among `biases`. `defaults` are its config class's, for keys that are absent."""

    def layers(config: Config) -> Layers:
        obeyed = {key: value for key, value in config.values.items() if key in biases or not key.endswith("_bias")}
        config = Config(defaults | obeyed)
        width, heads = config.size("hidden_size"), config.size("num_attention_heads")
        head_dim, out_bias = config.size("head_dim", width // heads), config.flag("attention_bias")
        q, kv = heads * head_dim, config.size("num_key_value_heads", heads) * head_dim
        widths = {"qkv": q + 2 * kv} if joined else {"q": q, "k": kv, "v": kv}
        inputs = [Layer(f"{name}_proj", n, width, out_bias or config.flag("qkv_bias")) for name, n in widths.items()]
        attention = list(_within("self_attn", *inputs, Layer("o_proj", width, q, out_bias)))
        for index in _blocks(config, "num_hidden_layers", 32):
            yield from _within(f"model.layers.{index}", *attention, *mlp(config, index, width))
        if config.has_head:
            yield Layer("lm_head", config.size("vocab_size"), width)

    return layers


_roberta = partial(_bert, base="roberta", transform="lm_head.dense", head="lm_head.decoder")

FAMILIES: dict[str, Callable[[Config], Layers]] = {
    **dict.fromkeys(("gemma2", "gemma3_text"), _like_llama("attention_bias", head_dim=256, num_key_value_heads=4)),
    **dict.fromkeys(("granite", "llama"), _like_llama("attention_bias", "mlp_bias")),
    **dict.fromkeys(("olmo", "olmo2"), _like_llama("attention_bias")),
    **dict.fromkeys(("roberta", "xlm-roberta"), _roberta),
    "bert": partial(_bert, base="bert", transform="cls.predictions.transform.dense", head="cls.predictions.decoder"),
    "gemma": _like_llama("attention_bias", head_dim=256, num_key_value_heads=16),
    "gpt2": _gpt2,
    "mistral": _like_llama(num_key_value_heads=8),
    "mixtral": _like_llama(
        mlp=partial(_experts, path="block_sparse_moe"), num_key_value_heads=8, num_experts_per_tok=2
    ),
    "mt5": partial(_t5, feed_forward="gated-gelu"),
    "olmoe": _like_llama("attention_bias", mlp=_experts, num_experts_per_tok=8),
    "phi3": _like_llama(mlp=_joined_mlp, joined=True),
    "qwen2": _like_llama(qkv_bias=True, num_key_value_heads=32),
    "qwen2_moe": _like_llama(
        "qkv_bias",
        mlp=partial(_qwen_experts, shared=True),
        qkv_bias=True,
        num_key_value_heads=16,
        num_experts_per_tok=4,
    ),
    "qwen3": _like_llama("attention_bias", head_dim=128, num_key_value_heads=32),
    "qwen3_moe": _like_llama("attention_bias", mlp=_qwen_experts, num_key_value_heads=4, num_experts_per_tok=8),
    "smollm3": _like_llama("attention_bias", "mlp_bias", num_key_value_heads=4),
    "t5": _t5,
}
