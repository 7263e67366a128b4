"""Functions written out as text, where a loop or a `*` would take longer than the work inside it."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from textwrap import indent
from typing import Any


def closure(source: str, constants: Mapping[str, object]) -> Callable[..., Any]:
    """The function `run` that `source` defines, over `constants`. Equal sources are compiled once.

    No text from a manifest or a caller may be in it, but for the declared names of buffers and scalars.
    """
    return factory(source, tuple(constants))(*constants.values())


@lru_cache(maxsize=1024)
def factory(source: str, names: tuple[str, ...]) -> Callable[..., Callable[..., Any]]:
    """Takes the value of each name, and gives the closure."""
    namespace: dict[str, Callable[..., Callable[..., Any]]] = {}
    text = f"def factory({', '.join(names)}):{indent(source, '    ')}    return run"
    exec(compile(text, "<gemmsmith call>", "exec"), namespace)
    return namespace["factory"]
