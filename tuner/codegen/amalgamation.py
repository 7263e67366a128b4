"""Joins files of `kernels/` and all that they include into one source, so that a stored kernel compiles alone."""

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, lru_cache
from importlib.resources import files

_DIRECTIVE = re.compile(r'^#(?:include "(.+)"|pragma once)\n+', re.MULTILINE)


@cache
def kernel_file(name: str) -> str:
    return files("gemmsmith.tuner.codegen").joinpath("kernels", name).read_text(encoding="utf-8")


def amalgamate(names: Iterable[str], generated: Mapping[str, str], without: Iterable[str] = ()) -> str:
    """Each file comes once, after those that it includes.

    A text in `generated` takes the place of the file of its name. Files in `without` are in the source already.
    """
    seen = set(without)

    def texts(wanted: Iterable[str]) -> Iterator[str]:
        for name in wanted:
            if name not in seen:
                seen.add(name)
                includes, text = _split(generated.get(name) or kernel_file(name))
                yield from texts(includes)
                yield f"// {name}\n{text}"

    return "\n".join(texts(names))


@lru_cache(maxsize=256)
def _split(text: str) -> tuple[tuple[str, ...], str]:
    """The names that it includes, and the rest of it."""
    return tuple(filter(None, _DIRECTIVE.findall(text))), _DIRECTIVE.sub("", text)
