"""A model as its page in the dashboard lists it. Only tuning imports this."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import count

from gemmsmith.models.layers import Module
from gemmsmith.service.client.models import LayerOutline, ModelOutline
from gemmsmith.service.models.schemas import Engine
from gemmsmith.torch.layers.site import Site
from gemmsmith.tuner.workload.spec import MAX_NAME_LENGTH


def outline_of(model: Module, sites: Sequence[Site], wanted: Sequence[Site], *, batch_invariant: bool) -> ModelOutline:
    """The same layer of every block is one row, under the label that the report gives it."""
    calls: Counter[tuple[str, str]] = Counter()
    for site in wanted:
        function = site.workload.replace(batch_invariant=batch_invariant).default_name
        calls[site.label, function] += not site.is_spare
    left_out = dict.fromkeys(f"{site.label}: {site.obstacle}" for site in sites if site.obstacle)
    title = getattr(model, "name_or_path", None) or type(model).__name__
    return ModelOutline(str(title), layer_outlines(calls), list(left_out), Engine(name="torch"))


def layer_outlines(calls: Mapping[tuple[str, str], int]) -> list[LayerOutline]:
    """From the calls in a pass, by a layer's label and its function's name. Namesakes are numbered."""
    layers: dict[str, LayerOutline] = {}
    for (given, function), times in calls.items():
        label = _printable(given)
        numbered = (f"{label} ({number})" for number in count(2))
        name = next(name for name in numbered if name not in layers) if label in layers else label
        layers[name] = LayerOutline(name, function, times or None)
    return list(layers.values())


def _printable(label: str) -> str:
    """A module may have any name. This leaves room for a number."""
    return "".join(filter(str.isprintable, label))[-(MAX_NAME_LENGTH - 10) :].strip() or "layer"
