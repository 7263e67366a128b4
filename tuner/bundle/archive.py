"""A bundle as a .tar.gz."""

import gzip
import io
import tarfile
from collections.abc import Mapping


def to_archive(files: Mapping[str, bytes]) -> bytes:
    """Holds no date, owner or order of the machine that made it."""
    buffer = io.BytesIO()
    with (
        gzip.GzipFile(fileobj=buffer, mode="wb", compresslevel=6, mtime=0) as compressed,
        tarfile.open(fileobj=compressed, mode="w", format=tarfile.USTAR_FORMAT) as archive,
    ):
        for path, data in sorted(files.items()):
            member = tarfile.TarInfo(path)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def from_archive(data: bytes) -> dict[str, bytes]:
    """The regular files, in memory, so that no name in the archive decides where anything is written."""
    with tarfile.open(fileobj=io.BytesIO(gzip.decompress(data)), mode="r:") as archive:
        return {
            member.name.removeprefix("./"): file.read()
            for member in archive
            if member.isfile() and (file := archive.extractfile(member))
        }
