"""From a model's layers to the GEMMs that one GPU runs: divided among GPUs, joined, and with experts whole or apart."""

from collections.abc import Iterator
from dataclasses import replace

from gemmsmith.models.names import Named
from gemmsmith.models.rows import Options
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.workload.operand import ceil_div

Part = dict[str, Named]  # by role: the layers of one attention or MLP, and their neighbours in the block

_ATTENTION = {"qkv", "q", "q_b", "k", "v", "kv", "kv_b"}
_MLP = {"gate_up", "gate", "up"}
REPLICATED = {"q_a", "kv_a", "router", "shared_router", "head_transform"}  # in every engine


def parts_of(layers: list[Named]) -> list[Part]:
    parts: dict[tuple[str, str], list[Part]] = {}
    for layer in layers:
        found = parts.setdefault(layer.part, [{}])
        if layer.role in found[-1]:  # a block with two MLPs, say
            found.append({})
        found[-1][layer.role] = layer
    return [part for found in parts.values() for part in found]


def share(part: Part, heads: int | None, options: Options) -> Iterator[tuple[Named, bool]]:
    """One GPU's share of each layer, and whether it is known how engines divide it.

    As in Megatron, the first layers of an attention or MLP divide N, and its last divides K.
    """
    tp = options.tp
    attention = "out" in part and not _ATTENTION.isdisjoint(part)
    mlp = "down" in part and not _MLP.isdisjoint(part)
    for role, layer in part.items():
        if role == "experts" and options.ep:
            yield replace(layer, groups=_divide(layer.groups, options.ep, "experts", "ep")), True
        elif tp == 1 or role in REPLICATED:
            yield layer, True
        elif layer.tower:
            yield layer, False
        elif role == "head":
            yield replace(layer, n=ceil_div(layer.n, tp)), True
        elif attention and (role in _ATTENTION or role == "out"):
            yield _share_of_heads(layer, part, heads, tp), True
        elif role == "experts" or (mlp and role in _MLP):
            joined = 2 if role == "gate_up" else 1
            yield replace(layer, n=joined * _divide(layer.n // joined, tp, "inner features")), True
        elif mlp and role == "down":
            yield replace(layer, k=_divide(layer.k, tp, "inner features")), True
        else:
            yield layer, False


def _share_of_heads(layer: Named, part: Part, heads: int | None, tp: int) -> Named:
    q = part["out"].k
    if not heads or not q or q % heads:
        problem = "needs the number of attention heads, from a config.json" if not heads else None
        raise InvalidInput("tp", problem or f"cannot tell where the heads of {layer.path!r} begin")
    _divide(heads, tp, "attention heads")
    if layer.role == "out":
        return replace(layer, k=q // tp)
    if layer.role in ("q", "q_b", "kv_b"):
        return replace(layer, n=_divide(layer.n, tp, f"outputs of {layer.name}"))
    own_q = q if layer.role == "qkv" else 0
    values = part.get("v", layer).n if layer.role in ("k", "v") else (layer.n - own_q) // 2
    if not (kv_heads := values // (q // heads)):
        raise InvalidInput("tp", f"cannot tell where the heads of {layer.path!r} begin")
    # With more GPUs than key-value heads, several hold a copy of each.
    held = 1 if tp % kv_heads == 0 else _divide(kv_heads, tp, "key-value heads")
    return replace(layer, n=own_q // tp + (layer.n - own_q) // kv_heads * held)


def _divide(size: int, gpus: int, what: str, option: str = "tp") -> int:
    if size % gpus:
        raise InvalidInput(option, f"{gpus} does not divide the model's {size} {what}")
    return size // gpus


def join(part: Part) -> Part:
    """Joins the layers that read one input, where they are stored alike. Cross-attention's queries read another."""
    part, crossed = dict(part), any(layer.kind == "cross_" for layer in part.values())
    for roles in (("k", "v") if crossed else ("q", "k", "v"), ("gate", "up")):
        layers = [part[role] for role in roles if role in part]
        if len(layers) == len(roles) and len({(layer.k, layer.b_layout, layer.format) for layer in layers}) == 1:
            role, n = "gate_up" if "up" in roles else "".join(roles), sum(part.pop(role).n for role in roles)
            # Whisper's k alone has no bias, and engines give it one of zeros.
            part[role] = replace(layers[0], role=role, n=n, bias=any(layer.bias for layer in layers))
    return part


def one_expert(experts: Named, *, fuse: bool) -> Iterator[Named]:
    """Its GEMMs. Gate and up are apart only where each is a packed matrix of its own."""
    one = replace(experts, kind="expert_", groups=1, top_k=None, gate="none", activation="none", epilogue=None)
    if experts.gate == "none":
        yield replace(one, role="up")
    elif fuse or experts.gate == "interleaved" or experts.b_layout == "row":
        yield replace(one, role="gate_up", n=2 * one.n)
    else:
        yield from (replace(one, role="gate"), replace(one, role="up"))
    yield replace(one, role="down", n=one.k, k=one.n)
