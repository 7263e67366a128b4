"""Counts who makes the calls of swapped layers, while `tune` runs an example. Other calls pay nothing for it."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from gemmsmith.torch.operators.registry import Tensor

Route = Callable[..., Tensor | None]

NOT_FASTER = "at their M the kernel lost, or was not tuned"


@dataclass
class CallCounts:
    ours: int = 0
    theirs: Counter[str] = field(default_factory=Counter)  # by the reason
    addresses: set[int] = field(default_factory=set)  # of all that a kernel was given

    def declined(self, reason: str) -> None:
        self.theirs[reason] += 1

    @property
    def calls(self) -> int:
        return self.ours + self.theirs.total()


counting: list[CallCounts] = []  # those in progress


def counted(route: Route) -> Route:
    """The route itself, unless calls are being counted."""
    if not counting:
        return route
    counts = counting[-1]

    def counting_route(*tensors: Tensor) -> Tensor | None:
        before = counts.calls
        d = route(*tensors)
        if counts.calls == before:  # or else the route gave a reason, or made the call through another
            if d is None:
                counts.declined(NOT_FASTER)
            else:
                counts.ours += 1
                counts.addresses.update(tensor.data_ptr() for tensor in tensors)
        return d

    return counting_route
