"""Reads a bundle's files, and refuses one that is damaged or from a newer gemmsmith."""

import json
import tarfile
import zlib
from collections.abc import Callable
from pathlib import Path

from gemmsmith.tuner.bundle.archive import from_archive
from gemmsmith.tuner.bundle.index import CHECKSUMS, INDEX, Index, kernel_paths, read_checksums, sha256
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.manifest.versions import FORMAT


def read_bundle(path: Path) -> dict[str, bytes]:
    """From a folder or an archive."""
    try:
        if path.is_dir():
            return _verified(str(path), lambda name: (path / name).read_bytes() if (path / name).is_file() else None)
        return read_archive(str(path), path.read_bytes())
    except OSError as error:
        raise InvalidInput(str(path), f"cannot be read as a bundle: {error.strerror}") from None


def read_archive(label: str, data: bytes) -> dict[str, bytes]:
    try:
        files = from_archive(data)
    except (OSError, EOFError, zlib.error, tarfile.TarError) as error:
        raise damaged(label, f"it is not a whole .tar.gz ({error})") from None
    return _verified(label, files.get)


def damaged(label: str, fault: str) -> InvalidInput:
    return InvalidInput(label, f"the bundle is damaged: {fault}; fetch it again")


def check_format(label: str, data: bytes, known: int) -> None:
    """Comes before any other check of a JSON file, since a newer format may change all the rest."""
    try:
        found = json.loads(data)["format"]
    except (ValueError, LookupError, TypeError):
        return
    if isinstance(found, int) and found > known:
        raise InvalidInput(label, f"has format {found}, newer than the {known} that this gemmsmith reads; upgrade it")


def _verified(label: str, read: Callable[[str], bytes | None]) -> dict[str, bytes]:
    if (index := read(INDEX)) is None:
        raise InvalidInput(label, f"is not a bundle, since it has no {INDEX}; `gemmsmith fetch` writes one")
    check_format(label, index, FORMAT)
    files = {CHECKSUMS: read(CHECKSUMS) or b""}
    for path, digest in read_checksums(files[CHECKSUMS]).items():
        if (data := read(path)) is None or sha256(data) != digest:
            raise damaged(label, f"{path} {'is missing' if data is None else 'does not match its hash'}")
        files[path] = data
    try:
        functions = Index.model_validate_json(files[INDEX]).functions
    except (KeyError, ValueError):
        raise damaged(label, f"{INDEX} is malformed, or {CHECKSUMS} lacks it") from None
    needed = {path for lines in functions.values() for line in lines for path in kernel_paths(line.kernel_id)}
    if unlisted := needed - files.keys():
        raise damaged(label, f"{CHECKSUMS} lacks {min(unlisted)}")
    return files
