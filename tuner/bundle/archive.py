"""A bundle as a .tar.gz."""

import gzip
import io
import tarfile
from collections.abc import Mapping

from gemmsmith.tuner.errors import InvalidInput

# Of an archive once it is expanded. 2,000 kernels, the most that a server bundles, take a small part of either.
MAX_BYTES = 2 << 30
MAX_FILES = 20_000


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
            _check_limits(compressed.tell())
    return buffer.getvalue()


def from_archive(data: bytes) -> dict[str, bytes]:
    """The regular files, in memory, so that no name in the archive decides where anything is written."""
    files, expanded = {}, 0
    with _Bounded(fileobj=io.BytesIO(data)) as stream, tarfile.open(fileobj=stream, mode="r:") as archive:
        for count, member in enumerate(archive, 1):
            _check_limits(expanded := expanded + abs(member.size), count)
            if member.isfile() and (file := archive.extractfile(member)):
                files[member.name.removeprefix("./")] = file.read()
        while stream.read(1 << 20):  # gzip checks its CRC at the end
            pass
    return files


class _Bounded(gzip.GzipFile):
    """tarfile reads an extended header whole, whatever size it claims."""

    def read(self, size: int | None = -1) -> bytes:
        _check_limits(self.tell() + (size or 0))
        return super().read(-1 if size is None else size)


def _check_limits(size: int, files: int = 0) -> None:
    if size > MAX_BYTES or files > MAX_FILES:
        raise InvalidInput("bundle", f"expands past the limit of {MAX_BYTES >> 30} GiB, or of {MAX_FILES} files")
