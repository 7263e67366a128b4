"""From a file to its text, within limits that a huge file or a gzip bomb meets before memory runs out."""

import gzip
import io
import zlib
from typing import BinaryIO

from gemmsmith.service.imports import foreign, profiler
from gemmsmith.tuner.errors import InvalidInput

MAX_BYTES = 256 << 20
MAX_UPLOADED_BYTES = 64 << 20  # once a gzip is expanded
MAX_GZIPPED_BYTES = 8 << 20  # likewise, of anything but a trace: the other readers hold every row at once
START = 512  # bytes, enough to tell a kind of file

_CHUNK = 1 << 20


def text_of(file: BinaryIO, start: bytes, limit: int = MAX_BYTES) -> str:
    """`start` has been read from `file` already."""
    gzipped = start.startswith(b"\x1f\x8b")
    if not gzipped:
        foreign.check_start(start)
    if file.seekable():  # so that a huge file need not be read
        place = file.tell()
        _check(file.seek(0, io.SEEK_END), limit, "is larger than")
        file.seek(place)
    data = _read(file, start, limit, "is larger than")
    if gzipped:
        try:
            with gzip.GzipFile(fileobj=data) as expanded:
                foreign.check_start(start := expanded.read(_CHUNK))
                limit = limit if profiler.recognises(start.decode("utf-8-sig", "replace")) else MAX_GZIPPED_BYTES
                data = _read(expanded, start, limit, "is a gzip file that expands past")
        except (OSError, EOFError, zlib.error) as error:
            raise InvalidInput("file", f"is a gzip file that is damaged or cut short: {error}") from None
    try:
        return io.TextIOWrapper(data, "utf-8-sig").read()
    except UnicodeDecodeError:
        raise InvalidInput("file", "is not UTF-8 text; save it as UTF-8 (in a spreadsheet, as CSV UTF-8)") from None


def _read(file: BinaryIO | gzip.GzipFile, chunk: bytes, limit: int, fault: str) -> io.BytesIO:
    data = io.BytesIO()
    while chunk:
        _check(data.tell() + len(chunk), limit, fault)
        data.write(chunk)
        chunk = file.read(_CHUNK)
    data.seek(0)
    return data


def _check(size: int, limit: int, fault: str) -> None:
    if size > limit:
        raise InvalidInput("file", f"{fault} the limit of {limit >> 20} MiB; divide it, or record fewer steps")
