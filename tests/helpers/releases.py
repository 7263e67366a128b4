"""Reads each release's fixtures, and compares today's answers with them."""

import json
import lzma
from dataclasses import dataclass
from pathlib import Path
from runpy import run_path
from types import SimpleNamespace

HERE = Path(__file__).parents[1] / "release"
PASSING = {"stale", "notes", "waiting_for"}  # these follow today's generator and workers


@dataclass(frozen=True)
class Release:
    commit: str  # which names its folder
    format: int  # of its bundle and its locks

    def __str__(self):
        return self.commit

    @property
    def folder(self):
        return HERE / self.commit

    @property
    def bundle(self):
        return self.folder / "bundle.tar.gz"

    @property
    def caller(self):
        return SimpleNamespace(**run_path(str(self.folder / "caller.py")))

    def bytes(self, name):
        return lzma.decompress((self.folder / f"{name}.xz").read_bytes())

    def json(self, name):
        return json.loads(self.bytes(f"{name}.json"))


RELEASES = FIRST, SECOND = Release("c927545f0364", 1), Release("020a4cfe0c4c", 2)


def cut_to(today, old):
    """Without the keys that were added since, or that are passing."""
    if isinstance(today, dict) and isinstance(old, dict):
        return {key: cut_to(today[key], value) for key, value in old.items() if key not in PASSING}
    if isinstance(today, list) and isinstance(old, list):
        return [cut_to(*pair) for pair in zip(today, old, strict=True)]
    return today
