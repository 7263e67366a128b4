"""The copy of a SQLite store that is kept before its schema changes."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

from gemmsmith.tuner.errors import GemmsmithError


def keep_copy(store: Path, label: str) -> Path:
    """Of all that is committed, beside the store and with its permissions. It appears whole or not at all."""
    copy = store.with_name(f"{store.name}.{label}")
    try:
        with TemporaryDirectory(dir=store.parent) as folder:
            partial = Path(folder, copy.name)
            with closing(sqlite3.connect(store)) as source, closing(sqlite3.connect(partial)) as target:
                source.backup(target)
            shutil.copymode(store, partial)
            return partial.replace(copy)
    except (OSError, sqlite3.Error) as error:
        raise GemmsmithError(f"cannot copy the store to {copy}, so it was not upgraded: {error}") from None
