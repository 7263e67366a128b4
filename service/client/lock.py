"""gemmsmith.lock: the kernel pinned for each name, architecture and M, and the hash of their bundle."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt, StringConstraints, ValidationError

from gemmsmith.service.bundles.schemas import SHA256
from gemmsmith.tuner.bundle.index import INDEX, Index, Line, kernel_paths
from gemmsmith.tuner.bundle.verify import check_format
from gemmsmith.tuner.bundle.write import write_file
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.manifest.format import Manifest
from gemmsmith.tuner.manifest.span import Span
from gemmsmith.tuner.manifest.versions import FORMAT, TooNew, readable
from gemmsmith.tuner.workload.fields import Workload, digest
from gemmsmith.tuner.workload.spec import Spec

DEFAULT_PATH = Path("gemmsmith.lock")


class Pin(Line):
    m: int  # that the kernel was tuned for
    draft: bool = False
    gpu: str | None = None  # the model that was asked for, if one was
    filler: bool = False  # it serves a span between the values of M that were asked for

    def fits(self, workload: Workload, manifest: Manifest) -> bool:
        """Whether the kernel of that manifest is what this pin says it is. A draft may have been verified since."""
        same = (manifest.workload.id, manifest.arch) == (workload.id, self.arch)
        return same and (self.draft or manifest.status != "draft")


class LockedFunction(BaseModel):
    workload: Annotated[dict[str, Any], BeforeValidator(readable)]  # without m
    dispatch: list[Pin]
    spans: list[Span] = []

    def at(self, m: int) -> Workload:
        return Workload.parse(self.workload | {"m": m})

    def tuned(self, arch: str) -> list[Pin]:
        """A pin for each M that was asked for, by rising M. A kernel may have several lines in `dispatch`."""
        pins = {pin.m: pin for pin in self.dispatch if pin.arch == arch and not pin.filler}
        return [pins[m] for m in sorted(pins)]

    @property
    def archs(self) -> list[str]:
        return sorted({pin.arch for pin in self.dispatch})


class Source(BaseModel):
    """The options that files were imported with. An older gemmsmith passes over this, so it needs no new format."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    files: list[str]  # without their folders, which differ between checkouts
    fields: dict[str, str] = {}
    tp: PositiveInt = 1
    fuse: bool = False
    experts: bool = False
    ep: PositiveInt | None = None
    engine: Annotated[str | None, Field(alias="for")] = None

    @property
    def options(self) -> dict[str, Any]:
        return self.model_dump(exclude={"files", "fields"}, by_alias=False)

    @property
    def flags(self) -> dict[str, str]:
        given = self.fields | self.model_dump(exclude={"files", "fields"}, exclude_defaults=True)
        return {f"--{name.replace('_', '-')}": str(value) for name, value in given.items()}

    def __str__(self) -> str:
        """As they are typed."""
        flags = self.flags.items()
        return " ".join(flag if value == "True" else f"{flag} {shlex.quote(value)}" for flag, value in flags)


class Lock(BaseModel):
    format: int
    sha256: Annotated[str, StringConstraints(pattern=SHA256)]
    checksum: str | None = None  # of all but `source`. A lock from before 0.3.0 has none
    prefix: str
    source: Source | None = None
    functions: dict[str, LockedFunction]

    @classmethod
    def of(cls, *, sha256: str, prefix: str, functions: dict[str, LockedFunction]) -> "Lock":
        """For functions that are known to be those of that bundle."""
        lock = cls(format=FORMAT, sha256=sha256, prefix=prefix, functions=functions)
        return lock.model_copy(update={"checksum": lock.actual_checksum()})

    def actual_checksum(self) -> str:
        return digest(self.model_dump(mode="json", exclude={"checksum", "source"}, exclude_defaults=True))[:32]

    @classmethod
    def read(cls, path: Path) -> "Lock":
        try:
            data = path.read_text(encoding="utf-8-sig", errors="replace").encode()
        except OSError as error:
            raise InvalidInput(str(path), f"{error.strerror}; `gemmsmith lock FILE` writes one") from None
        check_format(str(path), data, FORMAT)
        try:
            return cls.model_validate_json(data)
        except TooNew as error:
            raise InvalidInput(str(path), str(error)) from None
        except ValidationError as error:
            first = error.errors()[0]
            fault = f"{'.'.join(map(str, first['loc']))} {first['msg']}".strip()
            if b"\n<<<<<<<" in data:
                fault = "it has a merge conflict; keep either side, and run `gemmsmith lock` again"
            raise InvalidInput(str(path), f"is not a valid lock file: {fault}") from None

    def encoded(self) -> bytes:
        return self.model_dump_json(indent=2, exclude_defaults=True).encode() + b"\n"

    def write(self, path: Path) -> None:
        write_file(path, self.encoded())

    def pins(self) -> Iterator[tuple[str, Workload, Pin]]:
        """Those that were asked for, and so no filler."""
        for name, function in self.functions.items():
            for arch in function.archs:
                for pin in function.tuned(arch):
                    yield name, function.at(pin.m), pin

    def places(self) -> list[dict[str, str]]:
        """Each architecture, with the model of GPU if all its pins asked for the same."""
        gpus: dict[str, str | None] = {}
        for _, _, pin in self.pins():
            if gpus.setdefault(pin.arch, pin.gpu) != pin.gpu:
                gpus[pin.arch] = None
        return [{"arch": arch} | ({"gpu": gpu} if gpu else {}) for arch, gpu in sorted(gpus.items())]

    def changed_by(self, specs: Sequence[Spec]) -> list[str]:
        """The names that would stand for another workload than they do here."""
        locked = {name: workload.function_id for name, workload, _ in self.pins()}
        return [spec.name for spec in specs if locked.get(spec.name) not in (None, spec.workloads[0].function_id)]

    def matches(self, files: Mapping[str, bytes]) -> bool:
        """Whether all that it says is true of the bundle with those files, which an edit or a merge may have undone."""
        return self.describes(Index.model_validate_json(files[INDEX])) and all(
            pin.fits(function.at(pin.m), Manifest.model_validate_json(files[kernel_paths(pin.kernel_id)[0]]))
            for function in self.functions.values()
            for pin in function.dispatch
        )

    def describes(self, index: Index) -> bool:
        """Whether it has the same names, lines and spans. The server chose its format, and a client the lock's."""
        pinned = {name: function.model_dump()["dispatch"] for name, function in self.functions.items()}
        spans = {name: function.spans for name, function in self.functions.items() if function.spans}
        fields = {"format": index.format, "prefix": self.prefix, "functions": pinned, "spans": spans}
        return Index.model_validate(fields) == index

    def drafts(self) -> list[str]:
        """The names that have any."""
        return [name for name, function in self.functions.items() if any(pin.draft for pin in function.dispatch)]
