"""What a module such as `for_torch` gives: the calls that an engine makes for a model."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from gemmsmith.models.description import Checkpoint
from gemmsmith.models.names import Named
from gemmsmith.models.rows import Fields, LeftOut, Note, Options
from gemmsmith.tuner.errors import InvalidInput


@dataclass(frozen=True)
class Need:
    """One call in one block. Equal ones become one function, under the layer's name."""

    layer: Named  # with its format only if the function multiplies the weights as they are stored
    fields: Fields  # of the workload. The options add M, and any field that is not a type


Needs = Iterable[Need | LeftOut | Note]
Engine = Callable[[Checkpoint, Options], Needs]


def check_fields(options: Options, engine: str) -> None:
    """An engine decides all but those that its own user can choose."""
    for name in options.fields:
        if name not in ("m", "dtype", "batch_invariant"):
            raise InvalidInput(name, f"does not go with --for {engine}, which takes --m, --dtype and --batch-invariant")
