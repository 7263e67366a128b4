"""A Hugging Face config.json."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from gemmsmith.models.layers import TOP_K_KEYS, UNKNOWN_ACTIVATION
from gemmsmith.tuner.errors import InvalidInput

MAX_BLOCKS = 1000

_ACTIVATIONS = {"silu": "silu", "swish": "silu", "relu": "relu", "gelu": "gelu"}
_ACTIVATIONS |= dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh")
_HEADLESS = re.compile(
    r"(?<!Head)(?<!Heads)Model$|Classification|QuestionAnswering|MultipleChoice|NextSentence|Retrieval|CTC|Encoder$"
)


@dataclass(frozen=True)
class Config:
    values: Mapping[str, Any]

    def size(self, key: str, default: int | None = None) -> int:
        value = default if self.values.get(key) is None else self.values[key]
        if value is None:
            raise InvalidInput("file", f"the config has no {key}")
        if isinstance(value, bool) or not isinstance(value, int | float) or value < 1 or value % 1 != 0:
            raise InvalidInput("file", f"the config's {key} should be a whole number from 1, not {value!r}")
        return int(value)

    def flag(self, key: str, default: bool = False) -> bool:
        if not isinstance(value := self.values.get(key), bool | None):
            raise InvalidInput("file", f"the config's {key} should be true or false, not {value!r}")
        return default if value is None else value

    def find(self, *keys: str) -> Any:
        """The first of `keys` that is set, here or in a multimodal model's config of its language model."""
        return next((part[key] for part in self._parts() for key in keys if part.get(key)), None)

    def count(self, *keys: str) -> int | None:
        return value if type(value := self.find(*keys)) is int and value > 0 else None

    @property
    def model_type(self) -> str:
        return str(self.values.get("model_type", "")).strip().lower()

    @property
    def architecture(self) -> str:
        names = self.values.get("architectures") or ""
        return str(names[0] if isinstance(names, list) else names).strip()

    @property
    def has_head(self) -> bool:
        """Whether the model predicts tokens, as one that names no architecture is taken to."""
        return not _HEADLESS.search(self.architecture)

    @property
    def heads(self) -> int | None:
        return self.count("num_attention_heads", "n_head", "num_heads", "n_heads", "decoder_attention_heads")

    @property
    def top_k(self) -> int | None:
        return self.count(*(key for key in TOP_K_KEYS if key != "top_k"))  # which in a config is for sampling

    @property
    def activation(self) -> str:
        """That of the experts."""
        if self.model_type == "gpt_oss":
            return "swiglu_oai"
        if self.find("swiglu_limit", "swiglu_limits"):
            return UNKNOWN_ACTIVATION
        name = self.find("mlp_hidden_act", "hidden_activation", "hidden_act", "dense_act_fn", "activation_function")
        return _ACTIVATIONS.get(str(name or "silu").strip(), UNKNOWN_ACTIVATION)

    def _parts(self) -> Iterator[Mapping[str, Any]]:
        yield self.values
        for key in ("text_config", "llm_config", "language_config"):
            if isinstance(part := self.values.get(key), dict):
                yield part


def recognises(value: Any) -> bool:
    return isinstance(value, dict) and not value.keys().isdisjoint({"model_type", "architectures", "hidden_size"})
