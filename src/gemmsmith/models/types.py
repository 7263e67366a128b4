"""A layer's types: the checkpoint's, or those that the options give it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gemmsmith.intrins.dtype import parse_type
from gemmsmith.models.formats import ALL_OF_K, NVFP4, PLAIN_TYPES, Format
from gemmsmith.models.names import Named
from gemmsmith.models.rows import Fields, whole
from gemmsmith.tuner.errors import InvalidInput

TYPE_FIELDS = ("dtype", "a_dtype", "b_dtype", "a_from", "scale", "scale_dtype", "group_size", "zero_point", "act_order")
_SPREADS_TO = {"tensor": ("row", "block")}  # one scale can be repeated


@dataclass(frozen=True)
class Types:
    dtype: str  # the model's own
    given: Mapping[str, Any]  # those of the options that are TYPE_FIELDS
    quantised: bool  # whether the checkpoint has any such layer

    def __post_init__(self) -> None:
        for name in self.given.keys() & {"dtype", "a_dtype", "b_dtype"}:
            try:
                parse_type(str(self.given[name]))
            except ValueError as error:
                raise InvalidInput(name, str(error)) from None

    @property
    def weights(self) -> str | None:
        """The type that the options give B, if any."""
        return spelt(self.given.get("b_dtype") or self.given.get("dtype"))

    @property
    def activations(self) -> str | None:
        """The unquantised type that they give A, if any."""
        named = (spelt(self.given.get(name)) for name in ("a_from", "a_dtype", "dtype"))
        return next((spelling for spelling in named if spelling in PLAIN_TYPES), None)

    @property
    def sixteen_bits(self) -> str:
        """The type of a quantised layer's input, even in a model that is otherwise f32."""
        return self.dtype if self.dtype in ("f16", "bf16") else "bf16"

    def of(self, layer: Named) -> Fields:
        stored, given = layer.format, dict(self.given)
        if not self.quantised or self.weights in PLAIN_TYPES:
            return {"dtype": stored.b_dtype if stored and not stored.quantised else self.dtype} | given
        if not stored or not stored.quantised:
            return {"dtype": self.activations or (stored.b_dtype if stored else self.dtype)}
        own = stored.fields(self.activations or self.sixteen_bits, layer.k)
        if stored == NVFP4 and layer.role == "experts":  # one layer's global scale is alpha, but each expert has one
            own["scale"] = "tensor"
        fields = ({"dtype": self.sixteen_bits} if self.weights else own) | given
        if given and stored.b_dtype and not _can_run(fields, stored, layer.k):
            problem = f"{layer.name} is {stored.title}, which a kernel of the types in the options cannot run"
            remedy = "leave them out for the checkpoint's own types, or give --dtype bf16 alone for 16 bits"
            raise InvalidInput(next(iter(given)), f"{problem}; {remedy}")
        return fields


def spelt(dtype: object) -> str | None:
    """What is not a type stays as it is, for `Workload.parse` to refuse."""
    try:
        return parse_type(str(dtype)) if dtype else None
    except ValueError:
        return str(dtype)


def is_set(flag: object) -> bool:
    return str(flag).lower() in ("true", "1", "yes", "on")


def _can_run(fields: Fields, stored: Format, k: int) -> bool:
    """Whether the stored values can be given to such a kernel without being quantised again."""
    weights, scale = str(spelt(fields.get("b_dtype") or fields.get("dtype"))), str(fields.get("scale")).lower()
    if weights.lstrip("su") != str(stored.b_dtype).lstrip("su") or stored.act_order != is_set(fields.get("act_order")):
        return False
    if stored.scale == "tensor" and scale == "none":  # alpha carries the scales
        return True
    if stored.scale and not stored.group_size:
        return scale in (stored.scale, *_SPREADS_TO.get(stored.scale, ()))
    size = whole(fields.get("group_size"))
    if stored.scale_dtype:
        return size == stored.group_size or fields.get("scale_dtype") == stored.scale_dtype
    own_size = k if stored.group_size == ALL_OF_K else stored.group_size or 0
    fits = bool(size) and (own_size >= k or own_size % size == 0)
    return fits and (stored.symmetric or is_set(fields.get("zero_point")))
