"""What a model calls the tensors of its checkpoint."""

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from gemmsmith.models.layers import Module


class Keys:
    def __init__(self, model: Module) -> None:
        transforms = get_model_conversion_mapping(model)
        self._renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
        self.converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
        self._prefix, self._parameters = model.base_model_prefix, model.state_dict()

    def __contains__(self, key: str) -> bool:
        return key in self._parameters

    def renamed_module(self, name: str) -> str:
        """What the model calls a module, or a pattern of them, that a checkpoint has under this name."""
        for renaming in self._renamings:
            name = renaming.rename_source_key(name)[0]
        return name

    def renamed(self, key: str) -> tuple[str, str | None]:
        """The parameter that transformers would load a tensor into, and the pattern of any conversion on the way."""
        name, pattern = rename_source_key(key, self._renamings, self.converters, self._prefix, self._parameters)
        return (key, None) if name not in self and key in self else (name, pattern)
