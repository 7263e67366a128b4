"""Refuses a checkpoint with a tensor that nothing uses, unless it could not have changed the model's result."""

import re
from collections.abc import Iterable

import torch
import transformers

from gemmsmith.models.layers import Module
from gemmsmith.models.sources.config import Config
from gemmsmith.torch.pretrained.stored import UNUSED, refuse

_OF_QUANTISATION = re.compile(r"qweight|qzeros|g_idx|weight_packed|scales|\w+_scale(_inv|_2)?|\w+_proj_(blocks|scales)")
# Masks and tables that models once saved, and now compute.
_COMPUTED = re.compile(r"(^|\.)((attn|attention)\.(masked_)?bias|causal_mask|inv_freq|(cos|sin)_cached|position_ids)$")
_VERSION = re.compile(r"(encoder|decoder)\.version$")  # fairseq's, in BART and its kin
_MULTI_TOKEN = re.compile("mtp|nextn")
_OTHER_HEADS = re.compile(r"mtp\w*|pooler|seq_relationship|v_head")


def check_unused(model: Module, keys: Iterable[str], config: Config, *, quantised: bool, shortened: bool) -> None:
    """`keys` lack those that the model's class says to ignore. A `shortened` model was asked to have fewer blocks."""
    modules = dict(model.named_modules(remove_duplicate=False))
    other_class = type(model).__name__ != config.architecture
    spare_blocks = shortened or _predicts_several_tokens(model)
    for key in sorted(keys):
        name = key.rpartition(".")[2]
        holder, lacking = _holder(modules, key, f"{model.base_model_prefix}.")
        left_out = (
            _OTHER_HEADS.fullmatch(lacking)
            or (other_class and isinstance(holder, transformers.PreTrainedModel))
            or (spare_blocks and isinstance(holder, torch.nn.ModuleList))
        )
        if left_out or _COMPUTED.search(key) or _VERSION.search(key) or (quantised and name in UNUSED):
            continue
        if not quantised and _OF_QUANTISATION.fullmatch(name):
            refuse(key, "is quantised, but no quantization_config says how")
        remedy = "remove it from the checkpoint" if quantised else "load the model with transformers, and call tune"
        refuse(key, f"has no place in the model, a {type(model).__name__}; if results do not depend on it, {remedy}")


def _holder(modules: dict[str, Module], key: str, prefix: str) -> tuple[Module, str]:
    """The last module on the way to a tensor, and the name that it lacks. The model may add or drop the prefix."""
    ways = (key.split("."), (prefix + key).split("."), key.removeprefix(prefix).split("."))
    found = [(parts[end:], ".".join(parts[:end])) for parts in ways for end in range(len(parts))]
    rest, path = min(((rest, path) for rest, path in found if path in modules), key=lambda pair: len(pair[0]))
    return modules[path], rest[0]


def _predicts_several_tokens(model: Module) -> bool:
    """The blocks for that follow the last, and transformers runs none of them."""
    return any(_MULTI_TOKEN.search(key) and value for key, value in vars(model.config.get_text_config()).items())
