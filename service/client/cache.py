"""Archives that were fetched before, under their hashes."""

from dataclasses import dataclass
from pathlib import Path

from gemmsmith.tuner.bundle.index import sha256
from gemmsmith.tuner.bundle.write import write_file


@dataclass(frozen=True)
class Cache:
    folder: Path

    def get(self, digest: str) -> bytes | None:
        """A damaged file counts as absent."""
        try:
            archive = self._path(digest).read_bytes()
        except OSError:
            return None
        return archive if sha256(archive) == digest else None

    def put(self, archive: bytes) -> None:
        write_file(self._path(sha256(archive)), archive)

    def _path(self, digest: str) -> Path:
        return self.folder / f"{digest}.tar.gz"
