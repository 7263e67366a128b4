"""Where an installation keeps its state."""

from dataclasses import dataclass
from pathlib import Path

from platformdirs import user_data_path

from gemmsmith.tuner.errors import InvalidInput


@dataclass(frozen=True)
class Settings:
    data_dir: Path
    database_url: str

    @classmethod
    def of(cls, data_dir: Path | None = None, database_url: str | None = None) -> "Settings":
        folder = (data_dir or user_data_path("gemmsmith")).expanduser().resolve()
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InvalidInput("data-dir", f"cannot use {folder}: {error.strerror}") from None
        return cls(folder, database_url or f"sqlite:///{folder / 'gemmsmith.db'}")
