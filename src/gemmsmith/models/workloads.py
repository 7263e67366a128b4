"""The workload with which an engine multiplies a layer, or several at once. All but M is decided here."""

from collections.abc import Sequence
from dataclasses import replace

from gemmsmith.models.formats import ALL_OF_K, NVFP4, Format
from gemmsmith.models.layers import Layer
from gemmsmith.models.rows import Fields
from gemmsmith.tuner.workload.fields import SCALE_BLOCK
from gemmsmith.tuner.workload.rules import GROUP_SIZES


def of_layer(layer: Layer, dtype: str | None, stored: Format | None = None) -> Fields:
    """`dtype` is that of the activations. Quantised weights are laid out anew as they are loaded."""
    experts = layer.groups > 1
    if not stored or not stored.quantised:
        if experts:
            return layer.fields() | {"dtype": dtype}
        layout = {"b_layout": "row"} if layer.b_layout == "row" else {}
        return {"n": layer.n, "k": layer.k, "dtype": dtype, "bias": layer.bias} | layout
    stored = for_experts(stored) if experts else stored
    # NVFP4 has a global scale. FP8's one scale is repeated for each row, so that layers and experts can be joined.
    scale = "tensor" if stored == NVFP4 else "row" if stored.scale == "tensor" else stored.scale
    types = replace(stored, scale=scale).fields(str(dtype), layer.k)
    if not experts:
        return {"n": layer.n, "k": layer.k, "bias": layer.bias} | types
    if stored.group_size == ALL_OF_K:  # the two GEMMs have one group size, and another K each
        types["group_size"] = max(GROUP_SIZES)
    return layer.fields() | {"b_layout": "col"} | types


def for_experts(stored: Format) -> Format:
    """No kernel for experts quantises activations to INT8, so those stay in 16 bits."""
    if stored.b_dtype == "s8" and not stored.group_size and stored.scale != "block":
        return replace(stored, a_dtype=None, scale=None, group_size=ALL_OF_K)
    return stored


def fused(layers: Sequence[Fields], activation: str = "none", *, gated: bool = False) -> Fields | None:
    """One call for layers that read one input, each with weights of its own, or None if they are too unlike.

    If it is `gated`, they are the gate and the up layer, or one layer that is both.
    """
    first, widths = layers[0], [layer["n"] for layer in layers]
    if any(layer | {"n": 0} != first | {"n": 0} for layer in layers):
        return None
    if gated and (len(set(widths)) > 1 or sum(widths) % 2):
        return None
    if first.get("scale") == "block" and any(width % SCALE_BLOCK for width in widths[:-1]):
        return None
    fields = first | {"n": sum(widths) // (1 + gated)}
    fields |= {"gate": "halves"} if gated else {}
    fields |= {"activation": activation} if activation != "none" else {}
    return fields | ({"widths": ",".join(map(str, widths))} if len(layers) > 1 else {})
