"""Where an installation keeps its state."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from platformdirs import user_data_path

from gemmsmith.tuner.errors import InvalidInput

MAX_QUEUED = 20_000  # as many workloads as one file may hold
URL_FORMS = "postgresql://USER:PASSWORD@HOST/NAME or sqlite:///PATH"


@dataclass(frozen=True)
class Settings:
    data_dir: Path
    database_url: str = field(repr=False)  # it may hold a password
    max_queued: int = MAX_QUEUED

    @classmethod
    def of(cls, data_dir: Path | None = None, database_url: str | None = None) -> "Settings":
        folder = data_dir or user_data_path("gemmsmith")
        try:
            folder = folder.expanduser().resolve()
            folder.mkdir(parents=True, exist_ok=True)
        except (OSError, RuntimeError) as error:  # the latter for an unknown ~user, or a loop of links
            raise InvalidInput("data-dir", f"cannot use {folder}: {getattr(error, 'strerror', error)}") from None
        return cls(folder, _normal(database_url or f"sqlite:///{folder / 'gemmsmith.db'}"))

    @property
    def sqlite_file(self) -> Path | None:
        scheme, _, path = self.database_url.partition(":///")
        return Path(path.partition("?")[0]) if scheme == "sqlite" else None


def _normal(url: str) -> str:
    scheme, _, rest = url.partition("://")
    if scheme in ("postgres", "postgresql", "postgresql+psycopg") and rest:
        return f"postgresql+psycopg://{_escaped(rest)}"
    if scheme == "sqlite" and rest.startswith("/") and rest not in ("/", "/:memory:"):
        return url
    raise InvalidInput("database-url", f"should be {URL_FORMS}")


def _escaped(address: str) -> str:
    """SQLAlchemy would end a password at its first @, and name the rest in an error as the host."""
    from psycopg.pq import Conninfo

    options = "|".join(option.keyword.decode() for option in Conninfo.get_defaults())
    place, *query = re.split(rf"(?=\?(?:{options})=)", address, maxsplit=1)
    credentials, at, location = place.rpartition("@")
    user, colon, password = credentials.partition(":")
    if re.search("@.*[/?]", password, re.DOTALL):  # or the database's name has the last @
        raise InvalidInput("database-url", "could be read in two ways; write each @ but the one before the host as %40")
    return user + colon + password.replace("@", "%40") + at + location + "".join(query).replace("@", "%40")
