"""Counts who makes the calls of swapped layers, while `tune` runs an example. Other calls pay nothing for it."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from gemmsmith.torch.operators import Tensor

Route = Callable[..., Tensor | None]

NOT_FASTER = "at their M the kernel lost, or was not tuned"


@dataclass
class Tally:
    ours: int = 0
    theirs: Counter[str] = field(default_factory=Counter)  # by the reason
    addresses: set[int] = field(default_factory=set)  # of all that a kernel was given

    def declined(self, reason: str) -> None:
        self.theirs[reason] += 1

    @property
    def calls(self) -> int:
        return self.ours + self.theirs.total()


tallies: list[Tally] = []


def counted(route: Route) -> Route:
    """The route itself, unless calls are being counted."""
    if not tallies:
        return route
    tally = tallies[-1]

    def counting(*tensors: Tensor) -> Tensor | None:
        before = tally.calls
        d = route(*tensors)
        if tally.calls == before:  # or else the route gave a reason, or made the call through another
            if d is None:
                tally.declined(NOT_FASTER)
            else:
                tally.ours += 1
                tally.addresses.update(tensor.data_ptr() for tensor in tensors)
        return d

    return counting


@contextmanager
def counting_calls(*remembered_routes: dict[Any, Any]) -> Iterator[Tally]:
    """Routes are made afresh on the way in and on the way out, so that only those in between count."""
    tallies.append(tally := Tally())
    try:
        for routes in remembered_routes:
            routes.clear()
        yield tally
    finally:
        tallies.pop()
        for routes in remembered_routes:
            routes.clear()
