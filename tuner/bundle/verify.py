"""Reads a bundle's files, and refuses one that is damaged, from a newer gemmsmith, or known to be faulty."""

import json
import tarfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path

from gemmsmith.tuner.bundle.archive import from_archive
from gemmsmith.tuner.bundle.folders import turn
from gemmsmith.tuner.bundle.index import CHECKSUMS, INDEX, Index, kernel_paths, read_checksums, sha256
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.manifest.faults import FAULT, is_suspect
from gemmsmith.tuner.manifest.format import Manifest
from gemmsmith.tuner.manifest.kernel import Kernel
from gemmsmith.tuner.manifest.versions import FORMAT, TooNew

_MALFORMED = ValueError, LookupError, TypeError, RecursionError  # from parsing any JSON, and looking into it


def read_bundle(path: Path) -> dict[str, bytes]:
    """From a folder or an archive."""
    try:
        if path.is_dir():
            with turn(path, writing=False):
                return _verified(str(path), lambda name: file.read_bytes() if (file := path / name).is_file() else None)
        return read_archive(str(path), path.read_bytes())
    except OSError as error:
        raise InvalidInput(str(path), f"cannot be read as a bundle: {error.strerror}") from None


def read_archive(label: str, data: bytes) -> dict[str, bytes]:
    return _verified(label, unpack(label, data).get)


def unpack(label: str, data: bytes) -> dict[str, bytes]:
    """An archive's files, which are not checked."""
    try:
        return from_archive(data)
    except InvalidInput as error:
        raise InvalidInput(label, error.problem) from None
    except (OSError, EOFError, ValueError, zlib.error, tarfile.TarError) as error:
        raise damaged(label, f"it is not a whole .tar.gz ({error})") from None


def kernels_in(label: str, files: Mapping[str, bytes]) -> dict[str, Kernel]:
    """By id. Takes the files of a bundle that has been read."""
    functions, kernels = Index.model_validate_json(files[INDEX]).functions, {}
    for kernel_id in dict.fromkeys(line.kernel_id for lines in functions.values() for line in lines):
        text, cubin, source = (files[path] for path in kernel_paths(kernel_id))
        try:
            manifest = Manifest.model_validate_json(text)
        except TooNew as error:
            raise InvalidInput(label, str(error)) from None
        except ValueError:
            raise damaged(label, f"the manifest of {kernel_id} is malformed") from None
        kernels[kernel_id] = Kernel(manifest, cubin, source.decode(errors="replace"))
    return kernels


def refuse_suspects(label: str, index: Index, kernels: Mapping[str, Kernel]) -> None:
    """A C program cannot be told of a fault once it is built, so no such bundle is written for a build, or loaded."""
    for name, lines in index.functions.items():
        for line in lines:
            if is_suspect(kernels[line.kernel_id].manifest):
                remedy = "run `gemmsmith lock --update` or tune again, and rebuild whatever was built from this bundle"
                raise InvalidInput(label, f"{name!r} has the kernel {line.kernel_id}, which {FAULT}; {remedy}")


def damaged(label: str, fault: str) -> InvalidInput:
    return InvalidInput(label, f"the bundle is damaged: {fault}; fetch it again")


def check_format(label: str, data: bytes, known: int) -> None:
    """Comes before any other check of a JSON file, since a newer format may change all the rest."""
    try:
        found = json.loads(data)["format"]
    except _MALFORMED:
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
    if not all(functions.values()):
        raise damaged(label, f"{INDEX} is malformed, since a function has no kernel")
    for kernel_id in sorted({line.kernel_id for lines in functions.values() for line in lines}):
        if unlisted := set(kernel_paths(kernel_id)) - files.keys():
            raise damaged(label, f"{CHECKSUMS} lacks {min(unlisted)}")
        _check_kernel(label, kernel_id, *(files[path] for path in kernel_paths(kernel_id)))
    return files


def _check_kernel(label: str, kernel_id: str, manifest: bytes, cubin: bytes, source: bytes) -> None:
    """The sums were taken when the bundle was made, but a manifest's hashes when its kernel was compiled."""
    check_format(label, manifest, FORMAT)
    try:
        fields = json.loads(manifest)
        named, of_source = (fields["id"], fields["sha256"]), fields["provenance"]["source_sha256"]
    except _MALFORMED:
        raise damaged(label, f"the manifest of {kernel_id} is malformed") from None
    if named != (kernel_id, sha256(cubin)):
        raise damaged(label, f"the cubin of {kernel_id} is not the one in its manifest")
    if of_source != sha256(source):
        raise damaged(label, f"the source of {kernel_id} is not the one in its manifest")
