"""How users' names become C identifiers, which is the only form in which they reach C or a file name."""

import re
from collections.abc import Collection, Iterable
from functools import cache
from pathlib import Path

from gemmsmith.tuner.bundle.tables import INPUTS
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.workload.arguments import STANDARD_ARGUMENTS

DEFAULT_PREFIX = "gemmsmith"
TEMPLATES = Path(__file__).with_name("templates")

_OF_BUNDLE = ("{}_init", "{}_driver_error")
_OF_FUNCTION = ("", "_workspace_bytes", "_pack", "_packed_bytes", "_pack_format")
_OF_DOWN = ("_pack_down", "_packed_down_bytes")  # which any other function leaves free
# The bundle's folder is on the include path, where a header of one of these names would hide the system's.
# They are those that the launcher or the C++ library includes, so that a program would not build.
_HEADERS = {
    *("alloca", "assert", "ctype", "dlfcn", "endian", "errno", "features", "libintl", "limits", "locale", "math"),
    *("pthread", "sched", "semaphore", "stdarg", "stdbool", "stddef", "stdint", "stdio", "stdlib", "string"),
    *("strings", "syscall", "syslimits", "time", "unistd", "wchar", "wctype"),
}
# The prefix names a CMake library. These are CMake's own targets, keywords of target_link_libraries, and what it links.
_CMAKE_WORDS = {
    *("all", "clean", "help", "install", "preinstall", "edit_cache", "rebuild_cache", "ALL_BUILD", "INSTALL"),
    *("ZERO_CHECK", "debug", "optimized", "general", "PRIVATE", "PUBLIC", "INTERFACE", "dl"),
}


def symbols(prefix: str, names: Iterable[str], packing_down: Collection[str] = ()) -> dict[str, str]:
    """The C function for each name. Refuses names that would collide, with each other or with the launcher's."""
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,63}", prefix):
        raise InvalidInput("prefix", "should be up to 64 ASCII letters, digits and underscores, starting with a letter")
    if prefix in _HEADERS:
        raise InvalidInput("prefix", f"{prefix}.h is a header of C's own; choose another")
    if prefix in _CMAKE_WORDS:
        raise InvalidInput("prefix", f"CMake cannot build or link a library named {prefix}; choose another")
    owners = dict.fromkeys([*_launcher_words(), *(pattern.format(prefix) for pattern in _OF_BUNDLE)], "the launcher")
    found = {}
    for name in names:
        if not re.search("[A-Za-z0-9]", name):
            raise InvalidInput("name", f"{name!r} has no ASCII letter or digit to make a C function's name from")
        found[name] = f"{prefix}_{re.sub('[^A-Za-z0-9_]+', '_', name)}"
        for symbol in (found[name] + suffix for suffix in _OF_FUNCTION + _OF_DOWN * (name in packing_down)):
            if owners.setdefault(symbol, repr(name)) != repr(name):
                raise InvalidInput("name", f"{name!r} and {owners[symbol]} would both define {symbol} in C; rename it")
    return found


@cache
def _launcher_words() -> frozenset[str]:
    written = (word for path in TEMPLATES.glob("*.h*") for word in re.findall(r"\w+", path.read_text()))
    flags = (f"GEMMSMITH_{argument.alternative.flag}" for argument in STANDARD_ARGUMENTS if argument.alternative)
    return frozenset([*written, *flags, *INPUTS, "INPUT_COUNT", "NO_INPUT"])
