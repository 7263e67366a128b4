"""Puts files on disk, each whole or not at all, however many processes do so at once."""

from collections.abc import Mapping
from pathlib import Path
from uuid import uuid4

from gemmsmith.tuner.bundle.index import CHECKSUMS, INDEX, read_checksums
from gemmsmith.tuner.bundle.verify import read_archive
from gemmsmith.tuner.errors import GemmsmithError, InvalidInput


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
    if _names_archive(out):
        write_file(out, archive)
    else:
        write_folder(files, out)


def write_folder(files: Mapping[str, bytes], folder: Path) -> None:
    """Replaces an earlier bundle's files, and no others."""
    earlier = _bundled(folder)
    for path, data in files.items():
        if path not in earlier and _contents(folder / path) not in (None, data):
            raise InvalidInput("--out", f"{folder / path} is not from a bundle; use a folder of the bundle's own")
    for path in sorted(files, key=lambda path: (path == CHECKSUMS, path == INDEX)):
        write_file(folder / path, files[path])
    for path in earlier - files.keys():
        (folder / path).unlink(missing_ok=True)


def check_destination(out: Path) -> None:
    if out.exists() and out.is_dir() == _names_archive(out):
        raise InvalidInput("--out", f"{out} should be a folder, or a file named *.tar.gz")


def _bundled(folder: Path) -> set[str]:
    listed = set(read_checksums(_contents(folder / CHECKSUMS) or b""))
    return listed | {CHECKSUMS} if INDEX in listed else set()


def _names_archive(out: Path) -> bool:
    return out.name.endswith((".tar.gz", ".tgz"))


def _contents(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except OSError:
        return None
