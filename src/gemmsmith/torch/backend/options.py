"""What a user gives as the `options` of torch.compile."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from os import PathLike
from pathlib import Path
from typing import Any

from gemmsmith.torch.tuning import Rows, specs_of
from gemmsmith.tuner.bundle.load import load
from gemmsmith.tuner.bundle.write import check_destination
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.runtime.function import Function
from gemmsmith.tuner.runtime.inductor_internals import inductor_settings


@dataclass(frozen=True)
class Options:
    """Ours are those of `gemmsmith.torch.tune`, and `bundle`."""

    m: Rows | None = None
    out: str | PathLike[str] | None = None
    server: str | None = None
    trials: int | None = None
    seconds: float | None = None
    bundle: str | PathLike[str] | Mapping[str, Function] | None = None
    inductor: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def parse(cls, given: Mapping[str, Any], mode: str | None = None) -> "Options":
        """torch.compile takes a mode or options but not both, so the options may hold the mode."""
        names = [own.name for own in fields(cls) if own.name != "inductor"]
        ours = {name: given[name] for name in names if given.get(name) is not None}
        others = {name: value for name, value in given.items() if name not in (*names, "mode")}
        try:
            inductor = inductor_settings(given.get("mode", mode), others)
        except RuntimeError as error:
            problem = str(error).partition(", known options")[0]
            raise InvalidInput(
                "options", f"{problem}; beside Inductor's there are {', '.join(names)} and mode"
            ) from None
        if "bundle" in ours and (unused := ours.keys() - {"bundle"}):
            raise InvalidInput("bundle", f"leaves nothing to tune, so {min(unused)} does not apply")
        for name, kind in (("trials", int), ("seconds", int | float)):
            if name in ours and not (isinstance(ours[name], kind) and ours[name] > 0):
                raise InvalidInput(name, "should be a number above 0")
        if "m" in ours:
            specs_of([{"n": 1, "k": 1}], ours["m"])
        if "out" in ours:
            check_destination(Path(ours["out"]).expanduser())
        return cls(**ours, inductor=inductor)

    def functions(self) -> Mapping[str, Function] | None:
        """Those of the bundle, if there is one."""
        if self.bundle is None or isinstance(self.bundle, Mapping):
            return self.bundle
        return load(Path(self.bundle).expanduser())
