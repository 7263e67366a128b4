"""Puts files on disk, each whole or not at all, however many processes do so at once."""

import shutil
from collections.abc import Mapping, Set
from pathlib import Path
from uuid import uuid4

from gemmsmith.tuner.bundle.folders import turn
from gemmsmith.tuner.bundle.index import CHECKSUMS, INDEX, Index, read_checksums, write_checksums
from gemmsmith.tuner.bundle.verify import kernels_in, read_archive, refuse_suspects
from gemmsmith.tuner.errors import GemmsmithError, InvalidInput

_STAGING, _UNFINISHED = ".gemmsmith-staging", ".gemmsmith-unfinished"  # in a folder that is being written


def write_file(path: Path, data: bytes) -> None:
    """Leaves an equal file alone, so that a build system sees no change."""
    if _contents(path) == data:
        return
    partial = path.with_name(f".{uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(data)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise GemmsmithError(f"cannot write {path}: {error.strerror}") from None


def write_bundle(archive: bytes, out: Path) -> None:
    """As an archive if `out` is named like one, and otherwise as a folder."""
    files = read_archive("bundle", archive)
    refuse_suspects("bundle", Index.model_validate_json(files[INDEX]), kernels_in("bundle", files))
    if _names_archive(out):
        write_file(out, archive)
    else:
        write_folder(files, out)


def write_folder(files: Mapping[str, bytes], folder: Path) -> None:
    """Replaces an earlier bundle's files, and no others. Writers take turns, so the last one's bundle is left whole."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with turn(folder, writing=True):
            earlier = _bundled(folder) | (set(files) if _contents(folder / INDEX) == files[INDEX] else set())
            changed = {path: data for path, data in files.items() if _contents(folder / path) != data}
            if foreign := [path for path in changed.keys() - earlier if (folder / path).exists()]:
                fault = f"{folder / min(foreign)} is not from a bundle; use a folder of the bundle's own"
                raise InvalidInput("--out", fault)
            if changed or (folder / _UNFINISHED).exists():
                _replace(folder, changed, earlier | files.keys(), obsolete=earlier - files.keys())
    except OSError as error:
        raise GemmsmithError(f"cannot write {folder}: {error.strerror}") from None


def _replace(folder: Path, changed: Mapping[str, bytes], ours: Set[str], obsolete: Set[str]) -> None:
    """Nothing is replaced until all is on disk. If it is cut short after that, the next write still knows `ours`."""
    staging = folder / _STAGING
    # The record lists paths as the sums do. No hash is true of a folder that is being changed.
    record = {_UNFINISHED: write_checksums(dict.fromkeys(ours, b""))}
    ordered = record | {path: changed[path] for path in sorted(changed, key=lambda p: (p == CHECKSUMS, p == INDEX))}
    try:
        staging.mkdir(exist_ok=True)
        for number, data in enumerate(ordered.values()):
            (staging / str(number)).write_bytes(data)
        for number, path in enumerate(ordered):
            (folder / path).parent.mkdir(exist_ok=True)
            (staging / str(number)).replace(folder / path)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    for path in (*obsolete, _UNFINISHED):
        (folder / path).unlink(missing_ok=True)


def check_destination(out: Path) -> None:
    if out.exists() and out.is_dir() == _names_archive(out):
        raise InvalidInput("--out", f"{out} should be a folder, or a file named *.tar.gz")


def holds_bundle(out: Path) -> bool:
    return out.is_file() or (out / INDEX).exists()


def _bundled(folder: Path) -> set[str]:
    listed = set(read_checksums(_contents(folder / CHECKSUMS) or b""))
    unfinished = set(read_checksums(_contents(folder / _UNFINISHED) or b""))
    return unfinished | (listed | {CHECKSUMS} if INDEX in listed else set())


def _names_archive(out: Path) -> bool:
    return out.name.endswith((".tar.gz", ".tgz"))


def _contents(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except OSError:
        return None
