"""Reads the fixtures, and compares today's answers with them."""

import json
import lzma
from pathlib import Path

HERE = Path(__file__).parent
BUNDLE = HERE / "bundle.tar.gz"
PASSING = {"stale", "notes", "waiting_for"}  # these follow today's generator and workers


def unpacked(name):
    return lzma.decompress((HERE / f"{name}.xz").read_bytes())


def released(name):
    return json.loads(unpacked(f"{name}.json"))


def cut_to(today, old):
    """Without the keys that were added since, or that are passing."""
    if isinstance(today, dict) and isinstance(old, dict):
        return {key: cut_to(today[key], value) for key, value in old.items() if key not in PASSING}
    if isinstance(today, list) and isinstance(old, list):
        return [cut_to(*pair) for pair in zip(today, old, strict=True)]
    return today
