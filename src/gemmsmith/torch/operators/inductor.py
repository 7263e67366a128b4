"""Has Inductor's code call an operator's function itself. A trip through the dispatcher takes as long as a launch."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch

from gemmsmith.tuner.runtime.torch_internals import redirect_in_inductor


def called_directly(real: Callable[..., Any], fake: Callable[..., Any]) -> Callable[..., Any]:
    """Returns the fake to register. Inductor is slow to import, so it hears of the operator only when that is traced.

    The function is reached through its operator, so that code which Inductor has cached needs no import.
    """
    getattr(torch.ops.gemmsmith, real.__name__).default.direct = real

    @wraps(fake)
    def announced(*args: Any, **kwargs: Any) -> Any:
        _announce(real.__name__)
        return fake(*args, **kwargs)

    return announced


@cache
def _announce(name: str) -> None:
    redirect_in_inductor(f"torch.ops.gemmsmith.{name}.default", "direct")
