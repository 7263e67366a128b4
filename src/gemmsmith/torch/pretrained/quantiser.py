"""Our quantiser for transformers, under a name of its own. It swaps the quantised layers of a model on the meta device.

transformers then loads all that is not quantised. It never reads the rest, which is packed straight from the files.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from gemmsmith.models.layers import Layer, Module
from gemmsmith.models.sources.modules import layer_of
from gemmsmith.models.sources.quantisation import Quantisation
from gemmsmith.torch.layers.adapters import is_adapter
from gemmsmith.torch.layers.comparison import Comparisons
from gemmsmith.torch.pretrained import sources
from gemmsmith.torch.pretrained.checkpoint import STACKS, Checkpoint
from gemmsmith.torch.pretrained.comparison import check_experts, is_linear
from gemmsmith.torch.pretrained.keys import Keys
from gemmsmith.torch.pretrained.layers import ScaledActivation
from gemmsmith.torch.pretrained.sources import Expert, Target
from gemmsmith.torch.pretrained.stored import UNUSED, Stored, refuse
from gemmsmith.tuner.errors import GemmsmithError

METHOD = "gemmsmith"
_STACKING = (["MergeModulelist"], ["MergeModulelist", "Concatenate"])


@register_quantization_config(METHOD)
class Settings(QuantizationConfigMixin):  # type: ignore[misc]
    def __init__(self, quantisation: Quantisation | None = None, device: torch.device = None, **_: Any) -> None:
        self.quant_method, self.quantisation, self.device = METHOD, quantisation, device

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": METHOD}


@register_quantizer(METHOD)
class Quantiser(HfQuantizer):  # type: ignore[misc]
    is_trainable = is_compileable = True  # transformers' Trainer then takes the model if it has an adapter
    _children: Mapping[str, Module] = {}  # of the model, which would make a cycle, and so outlive `del model`

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype if dtype in (torch.float16, torch.bfloat16) else torch.bfloat16

    def is_serializable(self) -> bool:
        """transformers asks even where it saves an adapter alone."""
        modules = (module for child in self._children.values() if child is not None for module in child.modules())
        if any(map(is_adapter, modules)):
            return False
        raise GemmsmithError(
            "a quantised model from gemmsmith.torch.from_pretrained cannot be saved, as its weights are packed for its "
            "kernels; keep the checkpoint that it came from, and its kernels with out="
        )

    def postprocess_model(self, model: Module, **options: Any) -> Any:
        self._children = model._modules
        return super().postprocess_model(model, **options)

    def _process_model_before_weight_loading(self, model: Module, checkpoint_files: list[str], **_: Any) -> None:
        settings = self.quantization_config
        with torch.device("cpu"):  # in place of transformers' meta
            checkpoint = Checkpoint(checkpoint_files, settings.quantisation)
            self._swap = _Swap(model, checkpoint, Target(model.config.dtype, settings.device))
            self._swap.run()

    def _process_model_after_weight_loading(self, model: Module, **_: Any) -> None:
        for module, stored in self._swap.to_dequantise:
            module.weight = torch.nn.Parameter(sources.dequantised(stored, self._swap.target))
        del self._swap
        self.quantization_config.quantisation = None  # which cannot be copied


class _Swap:
    def __init__(self, model: Module, checkpoint: Checkpoint, target: Target) -> None:
        self._model, self._checkpoint, self.target = model, checkpoint, target
        self._keys = Keys(model)
        self._comparisons = Comparisons()
        self._taken: set[str] = set()  # the paths in the model whose tensors are ours to read
        self._served = 0  # how many weights kernels will multiply by
        self.to_dequantise: list[tuple[Module, Stored]] = []

    def run(self) -> None:
        stacks: dict[str, dict[tuple[str, int], list[str]]] = {}
        for path in self._checkpoint.quantised():
            key, pattern = self._keys.renamed(f"{path}.weight")
            owner, _, name = key.rpartition(".")
            if key not in self._keys:
                continue  # of a part that this class of model leaves out
            if pattern:
                stacks.setdefault(owner, {}).setdefault((name, self._place(path, pattern)), []).append(path)
            else:
                self._single(path, owner)
        for owner, parts in stacks.items():
            self._separate_experts(owner, parts)
        for path in self._checkpoint.stacks():
            if (key := self._keys.renamed(f"{path}.{STACKS[0]}")[0]) in self._keys:
                self._stacked_experts(path, key.rpartition(".")[0])
        for path, width in self._checkpoint.scaled_activations():
            self._scale_activation(path, width)
        self._check_most_stays_quantised()
        self._hide_from_transformers()

    def _place(self, path: str, pattern: str) -> int:
        """Among the matrices that are joined for each expert: the gate is first."""
        converter = next(converter for converter in self._keys.converters if pattern in converter.source_patterns)
        steps = [type(operation).__name__ for operation in converter.operations]
        if steps not in _STACKING or len(converter.target_patterns) > 1:
            refuse(path, f"is quantised, but transformers rearranges its weight ({', '.join(steps)})")
        return int(converter.source_patterns.index(pattern))

    def _single(self, path: str, owner: str) -> None:
        module = self._model.get_submodule(owner)
        layer = layer_of(self._model, owner, module)
        transposed = layer is not None and layer.b_layout == "row"  # GPT-2's Conv1D
        if module.weight.ndim != 2 or (transposed and "qweight" not in self._checkpoint.modules[path]):
            refuse(path, f"is a quantised {type(module).__name__}, which cannot be read in this format")
        if layer and is_linear(module, layer, self.target.dtype, self._comparisons):
            stored = self._checkpoint.stored(path, owner, layer.n, layer.k, layer.bias, type(module))
            self._put(owner, sources.linear(stored, self.target))
        else:
            if transposed:
                refuse(path, f"is a quantised {type(module).__name__}, which does more than multiply")
            n, k = module.weight.shape
            stored = self._checkpoint.stored(path, owner, n, k, False, type(module))
            loaded = module.state_dict().keys() - {"weight"}  # by transformers
            stored = replace(
                stored, headers={name: part for name, part in stored.headers.items() if name not in loaded}
            )
            sources.linear(stored, self.target)  # which checks it
            self.to_dequantise.append((module, stored))
            self._taken.add(owner)
        if self._model.all_tied_weights_keys.pop(f"{owner}.weight", None):  # a head with weights of its own after all
            self._model.config.tie_word_embeddings = False
        elif f"{owner}.weight" in self._model.all_tied_weights_keys.values():
            refuse(path, "is quantised, and another layer is tied to it")

    def _separate_experts(self, owner: str, parts: dict[tuple[str, int], list[str]]) -> None:
        layer = self._experts_at(owner)
        wanted = [*([(STACKS[0], 0), (STACKS[0], 1)] if layer.gate != "none" else [("up_proj", 0)]), (STACKS[1], 0)]
        if layer.bias or layer.gate == "interleaved" or layer.b_layout != "col":
            refuse(owner, "has experts that are stored one by one, but that the model lays out otherwise")
        if parts.keys() != set(wanted) or any(len(part) != layer.groups for part in parts.values()):
            count = f"{sum(map(len, parts.values()))} of its experts' {len(wanted) * layer.groups} matrices"
            refuse(owner, f"has only {count} quantised; a layer's experts must be alike")
        shapes = [*[(layer.n, layer.k)] * (len(wanted) - 1), (layer.k, layer.n)]
        columns = [
            [self._checkpoint.stored(path, owner, *shape, bias=False) for path in sorted(parts[part], key=_numbers)]
            for part, shape in zip(wanted, shapes, strict=True)
        ]
        self._put_experts(layer, list(zip(*columns, strict=True)))

    def _stacked_experts(self, path: str, owner: str) -> None:
        layer, own = self._experts_at(owner), self._checkpoint.modules[path]
        shapes = (layer.groups, 2 * layer.n, layer.k), (layer.groups, layer.k, layer.n)
        columns = [
            self._checkpoint.stacked(path, owner, *stack, layer.bias) for stack in zip(STACKS, shapes, strict=True)
        ]
        for name in own:
            if not name.startswith(STACKS):
                refuse(path, f"has a tensor {name!r}, which is no part of {columns[0][0].format.title}")
        self._put_experts(layer, list(zip(*columns, strict=True)))

    def _experts_at(self, owner: str) -> Layer:
        module = self._model.get_submodule(owner)
        if not hasattr(module, "is_transposed") or not (layer := layer_of(self._model, owner, module)):
            refuse(owner, f"is quantised, but {type(module).__name__} does not use transformers' ExpertsInterface")
        return layer

    def _scale_activation(self, path: str, width: int) -> None:
        """transformers then loads its scales. The model may have more or less of a prefix than the checkpoint."""
        modules, prefix = dict(self._model.named_modules(remove_duplicate=False)), f"{self._model.base_model_prefix}."
        if owner := next(
            (candidate for candidate in (path, prefix + path, path.removeprefix(prefix)) if candidate in modules), None
        ):
            self._model.set_submodule(owner, ScaledActivation(modules[owner], width, self.target.dtype))
        else:
            refuse(f"{path}.scales", "divides the result of an activation that is no module of the model")

    def _put_experts(self, layer: Layer, experts: Sequence[Expert]) -> None:
        stock = self._model.get_submodule(layer.path)
        ours = sources.experts(stock, layer, experts, self.target)
        check_experts(stock, layer, self._comparisons)
        self._put(layer.path, ours)

    def _put(self, owner: str, module: Module) -> None:
        module._is_hf_initialized = True
        self._model.set_submodule(owner, module)
        self._taken.add(owner)
        self._served += module.gemmsmith_site(owner).weights

    def _check_most_stays_quantised(self) -> None:
        layers = [
            (module, stored) for module, stored in self.to_dequantise if not isinstance(module, torch.nn.Embedding)
        ]
        if sum(stored.n * stored.k for _, stored in layers) > self._served:
            module, largest = max(layers, key=lambda pair: pair[1].n * pair[1].k)
            problem = f"is a {type(module).__name__}, which multiplies in its own code"
            refuse(largest.path, f"{problem}; most of the model would have to be dequantised")

    def _hide_from_transformers(self) -> None:
        """It would report these tensors as unexpected, perhaps with the model's prefix added or left out."""
        prefix = f"{self._model.base_model_prefix}."
        paths = "|".join(re.escape(path.removeprefix(prefix)) for path in sorted(self._taken))
        hidden = rf"^({re.escape(prefix)})?({paths})\."
        self._check_nothing_else_matches(re.compile(hidden))
        weights = {re.escape(f"{path}.weight") + "$" for path in self._taken}
        for kind, patterns in (("unexpected", {hidden}), ("missing", weights)):
            name = f"_keys_to_ignore_on_load_{kind}"
            setattr(self._model, name, {*(getattr(self._model, name) or ()), *(patterns if self._taken else ())})

    def _check_nothing_else_matches(self, hidden: re.Pattern[str]) -> None:
        loaded = self._model.state_dict()
        for path in sorted(self._checkpoint.modules.keys() - self._checkpoint.taken):
            for name in sorted(self._checkpoint.modules[path].keys() - UNUSED):
                key = self._keys.renamed(f"{path}.{name}")[0]
                if key not in loaded and hidden.search(key):
                    refuse(f"{path}.{name}", "has no place in the model")


def _numbers(path: str) -> list[int]:
    return [int(part) for part in path.split(".") if part.isdigit()]
