"""Which options of `import` the files of `gemmsmith lock` are read with: those given, or those that the lock has."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from gemmsmith.service.cli.imports import ModelOptions
from gemmsmith.service.client.lock import Lock, Source
from gemmsmith.service.console import errors
from gemmsmith.service.imports.targets import SHAPE, as_text, read_targets
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.workload.spec import Spec, merge


def given_source(targets: Sequence[str], fields: dict[str, str], model: ModelOptions) -> Source:
    names = map(_file_name, targets)
    return Source(files=sorted(name for name in names if name is not None), fields=fields, **asdict(model))


def read_with_options(targets: Sequence[str], given: Source, remembered: Source | None) -> tuple[list[Spec], Source]:
    """Also gives the options to remember. A file keeps its own, whichever others come or go, unless any is given."""
    known = [name for name in given.files if remembered and name in remembered.files]
    if not remembered or not known:
        return _read(targets, given), given
    if given.flags:
        if given.flags != remembered.flags:
            errors.print(f"The options given take the place of all those in the lock: {remembered}")
        return _read(targets, given), given

    errors.print(f"With the options that the lock has for {', '.join(known)}: {remembered}")
    new = [target for target in targets if _file_name(target) not in (None, *known)]
    specs = _read([target for target in targets if target not in new], remembered) + _read(new, given)
    return [spec.thinned() for spec in merge(specs)], remembered.model_copy(update={"files": known})


def refuse_forgotten_options(earlier: Lock, specs: Sequence[Spec], source: Source) -> None:
    """A function must not change under its callers only because an option was not typed again."""
    forgotten = earlier.source.flags.keys() - source.flags.keys() - {"--m", "--name"} if earlier.source else set()
    if forgotten and (changed := earlier.changed_by(specs)):
        problem = f"is in the lock ({earlier.source}), and without it {', '.join(changed)} would change"
        raise InvalidInput(", ".join(sorted(forgotten)), f"{problem}; give it again, or add --forget")


def _file_name(target: str) -> str | None:
    return None if SHAPE.fullmatch(target) else as_text(Path(target).name)


def _read(targets: Sequence[str], source: Source) -> list[Spec]:
    return read_targets(targets, source.fields, **source.options)
