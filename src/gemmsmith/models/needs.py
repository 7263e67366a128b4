"""What a module such as `for_torch` gives: the calls that an engine makes for a model."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from gemmsmith.models.description import Checkpoint
from gemmsmith.models.names import Named
from gemmsmith.models.rows import Fields, LeftOut, Note, Options

DEFAULT_M = "1..8192"  # the numbers of tokens that an engine is tuned for


@dataclass(frozen=True)
class Need:
    """One call in one block. Equal ones become one function, under the layer's name."""

    layer: Named  # with its format only if the function multiplies the weights as they are stored
    fields: Fields  # of the workload. The options add M, and any field that is not a type


Needs = Iterable[Need | LeftOut | Note]
Engine = Callable[[Checkpoint, Options], Needs]
