"""A short name for each layer, from its path. The name also says how the layer is divided and joined."""

import re
from dataclasses import dataclass

from gemmsmith.models.formats import Format
from gemmsmith.models.layers import Layer

_ATTENTION = r"(?!linear_att)\w*(attn|[aA]ttention)\d?(\.\d+)?"
_MLP = r"(mlp|mlps\.\d+|ffn\d?|ff|feed_forward\d?|DenseReluDense|\w*experts?|shared_mlp)"
_HEAD = r"(lm_head|predictions|lm_predictions\.lm_head)"

# What the end of a path may be, in the order in which functions are listed. The first match decides.
_ROLES = {
    "qkv": rf"qkv(_proj)?|query_key_value|Wqkv|wqkv|W_pack|{_ATTENTION}\.(c_attn|in_proj)",
    "q": r"w?q|q_(proj|lin|attn)|query(_proj)?|(linear|to)_q",
    "q_a": r"q_a_proj|wq_a",
    "q_b": r"q_b_proj|wq_b",
    "k": rf"k|k_(proj|lin)|key(_proj)?|(linear|to)_k|{_ATTENTION}\.wk",
    "v": r"w?v|v_(proj|lin)|value_proj|(linear|to)_v|(self|attention|attn)\.value",
    "kv": r"kv|key_value",
    "kv_a": r"kv_a_proj_with_mqa|wkv_a",
    "kv_b": r"kv_b_proj|wkv_b",
    "out": r"o|o_proj|out_lin|to_out(\.0)?|"
    rf"{_ATTENTION}\.(out_proj|c_proj|proj|dense|[wW]o|linear_out|out|output(\.dense)?)",
    "gate_up": r"gate_up_proj|mlp\.Wi",
    "gate": rf"{_MLP}\.(gate_proj|w1|wi_0)",
    "up": rf"up_proj|fc1|linear_fc1|c_fc|dense_h_to_4h|intermediate[._]dense|{_MLP}\.(w3|wi|wi_1|lin1|fc_in)",
    "down": rf"down_proj|fc2|linear_fc2|dense_4h_to_h|output[._]dense|{_MLP}\.(w2|[wW]o|lin2|fc_out|c_proj)",
    "router": r"(mlp|\w*moe|ffn|mixer|feed_forward)\.gate(\.wg)?|router(\.(proj|classifier|layer|gate))?",
    "shared_router": r"shared_expert_gate",
    "head_transform": rf"{_HEAD}\.(transform\.)?dense|vocab_transform",
    "head": rf"lm_head|{_HEAD}\.decoder|embed_out|vocab_projector|^(head|output|proj_out|decoder)",
}
_ENDINGS = {role: re.compile(rf"(^|\.)({pattern})$") for role, pattern in _ROLES.items()}
_TOWERS = {
    "vision_": re.compile(r"(vision|visual|image_(enc|tow)).*\."),
    "audio_": re.compile(r"(audio|speech_enc).*\."),
    "projector_": re.compile(r"(modal|mm)_projector|\bconnector\."),
}
_KINDS = {
    "cross_": re.compile(r"cross_?att|EncDecAtt|encoder_attn"),
    "expert_": re.compile(r"\bexperts\.(expert_)?\d"),
    "shared_": re.compile(r"shared_(experts?|mlp)\."),
}
_HELPER = re.compile(r"\.((?:compressor\.)?indexer|compressor)\.(.+)")  # of sparse attention, with a q and k of its own
_ORDER = ["", "cross_", "expert_", "shared_", "spare_", "fused_"]
_VAGUE = re.compile(r"\d*|(in|out)(_proj.*)?|proj(ection)?|dense|linear|layers?|fc|gate_proj|w[a-z]?(_\w+)?|\w")

EXPERT = re.compile(r"(.*\bexperts)\.(?:expert_)?\d+\.(\w+)")  # one layer of one expert


@dataclass(frozen=True)
class Named(Layer):
    tower: str = ""  # vision_, audio_ or projector_, outside the language model
    # cross_, expert_, shared_; spare_ for a function that only an adapter or a hook needs; fused_ for one with a norm
    kind: str = ""
    role: str = ""
    format: Format | None = None  # None for the model's own type

    @property
    def name(self) -> str:
        return self.tower + self.kind + self.role

    @property
    def part(self) -> tuple[str, str]:
        """Shared by the layers of one attention or one MLP: the numbered block, and the kind."""
        block = re.match(r".*\.\d+\.", self.path)
        return block[0] if block else "", self.tower + self.kind

    @property
    def is_head_or_router(self) -> bool:
        return self.role in ("head", "head_transform", "router", "shared_router")

    @property
    def is_usual(self) -> bool:
        """Whether it is of the language model's attention, MLPs or head."""
        return not self.tower and (self.role in _ROLES or self.role == "experts")

    @property
    def rank(self) -> tuple[str, int, int, int]:
        """Attention, the MLPs, what has no known role, and the head."""
        if self.role not in _ROLES and self.role != "experts":
            return self.tower, 2, 0, 0
        roles = list(_ROLES)
        place = roles.index("shared_router" if self.role == "experts" else self.role)
        stage = 0 if place < roles.index("gate_up") else 1 if place < roles.index("head_transform") else 3
        kind = {"shared_router": "shared_", "experts": "expert_"}.get(self.role, self.kind)
        return self.tower, stage, _ORDER.index(kind), place


def named(layer: Layer) -> Named:
    path = layer.path.removesuffix(".linear") if role_of(layer.path.removesuffix(".linear")) else layer.path
    tower = next((name for name, pattern in _TOWERS.items() if pattern.search(path)), "")
    kind = next((name for name, pattern in _KINDS.items() if pattern.search(path)), "")
    role = "experts" if layer.gate != "none" or layer.groups > 1 else role_of(path)
    if role == "qkv" and kind == "cross_" and path.endswith("c_attn"):
        role = "kv"
    if helper := _HELPER.search(path):
        role, kind = f"{helper[1]}.{helper[2]}".replace(".", "_"), ""
    elif not role:
        *parents, leaf = path.split(".")
        parent = next((part for part in reversed(parents) if not _VAGUE.fullmatch(part)), "")
        role, kind = (f"{parent}_{leaf}" if parent and _VAGUE.fullmatch(leaf) else leaf), ""
        role = re.sub(f"^(.*_)?{tower}", "", role) if tower else role
        role += "_layer" * (role in _ROLES or role == "experts")
    return Named(**vars(layer), tower=tower, kind=kind, role=role)


def role_of(path: str) -> str | None:
    return next((role for role, ending in _ENDINGS.items() if ending.search(path)), None)


def some_of(paths: set[str]) -> str:
    """For a message."""
    return ", ".join(f"{path!r:.200}" for path in sorted(paths)[:10]) + ", ..." * (len(paths) > 10)
