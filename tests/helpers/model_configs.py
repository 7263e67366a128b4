"""Small models, and what the importer makes of them."""

import json

from gemmsmith.models import reader
from gemmsmith.models.description import Checkpoint
from gemmsmith.models.rows import Options, Row
from gemmsmith.service.imports.files import read_file

LLAMA = {"model_type": "llama", "hidden_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}
LLAMA |= {"intermediate_size": 768, "vocab_size": 1001, "num_hidden_layers": 3, "dtype": "bfloat16"}
MOE = LLAMA | {"model_type": "qwen3_moe", "num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
BLOCK_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}

_DEFAULTS = {"bias": False, "b_layout": "col", "groups": 1, "top_k": None, "gate": "none", "activation": "none"}


def options(tp=1, fuse=False, experts=False, ep=None, engine=None, **fields):
    return Options({"m": "1"} | fields, tp, fuse, experts, ep, engine)


def imported(config, **given):
    return read_file(json.dumps(config).encode(), options(**given))


def derived(config, quantiser=None, tensors=None, **given):
    """Each layer's fields, whether or not there is a kernel for them."""
    items = reader.read(Checkpoint(config, quantiser, tensors), options(**given))
    rows = [row.fields.items() - _DEFAULTS.items() for row in items if isinstance(row, Row)]
    return {fields.pop("name"): fields for fields in map(dict, rows)}


def types(layer):
    return {name: value for name, value in layer.items() if name not in ("n", "k", *_DEFAULTS)}


def shapes(layers):
    return ", ".join(f"{name} {layer['n']} {layer['k']}" for name, layer in layers.items())
