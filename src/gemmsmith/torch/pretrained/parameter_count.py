"""transformers' `num_parameters`, for a model whose quantised weights are packed buffers and not parameters."""

import copy
from functools import partial

from gemmsmith.models.layers import Module
from gemmsmith.torch.pretrained.layers import QuantisedExperts, QuantisedLinear


def count_quantised_parameters(model: Module) -> None:
    """Each method is given a shallow copy, as a cycle would keep the weights on the GPU after `del model`."""
    for module in model.modules():
        if hasattr(type(module), "num_parameters"):
            module.num_parameters = partial(num_parameters, copy.copy(module))


def num_parameters(model: Module, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
    layers = (module for module in model.modules() if isinstance(module, QuantisedLinear | QuantisedExperts))
    quantised = 0 if only_trainable else sum(layer.parameter_count for layer in layers)
    return quantised + int(type(model).num_parameters(model, only_trainable, exclude_embeddings))
