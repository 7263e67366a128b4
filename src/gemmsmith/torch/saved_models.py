"""The paths by which earlier releases' pickles, as from `torch.save(model)`, name classes that have since moved."""

import sys
from functools import partial
from pkgutil import resolve_name
from types import ModuleType

# By the old module: its class, and where that is now. Some import transformers, so each is looked up when it is wanted.
_MOVED = {
    "linear": ("TunedLinear", "layers.linear"),
    "conv1d": ("TunedConv1D", "layers.conv1d"),
    "experts": ("TunedConfig", "layers.experts"),
    "pretrained.unpacking": ("Layout", "pretrained.pack_layouts"),
}


def _find(moved: str, home: str, name: str) -> object:
    if name != moved:
        raise AttributeError(name)
    return resolve_name(f"{__package__}.{home}:{name}")


def add_old_paths() -> None:
    for old, (moved, home) in _MOVED.items():
        module = sys.modules[f"{__package__}.{old}"] = ModuleType(f"{__package__}.{old}")
        vars(module)["__getattr__"] = partial(_find, moved, home)
    vars(sys.modules[str(__package__)])["_TunedLinear"] = _find("TunedLinear", "layers.linear", "TunedLinear")
