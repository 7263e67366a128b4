"""Opens a bundle."""

import json
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from gemmsmith.tuner.bundle.files import INDEX
from gemmsmith.tuner.kernel import Entry, Kernel
from gemmsmith.tuner.manifest import Manifest

if TYPE_CHECKING:
    from gemmsmith.tuner.function import Function


def load(path: str | PathLike[str]) -> "Mapping[str, Function]":
    """The functions of a bundle, by name. Never touches the network, and needs no GPU until one is called."""
    from gemmsmith.tuner.function import Function

    folder = Path(path)

    def kernel(kernel_id: str) -> Kernel:
        stem = folder / "kernels" / kernel_id
        manifest = Manifest.model_validate_json(stem.with_suffix(".json").read_bytes())
        return Kernel(manifest, stem.with_suffix(".cubin").read_bytes(), stem.with_suffix(".cu").read_text())

    return {
        name: Function(name, [Entry(kernel(line["kernel_id"]), line["max_m"]) for line in dispatch])
        for name, dispatch in json.loads((folder / INDEX).read_bytes())["functions"].items()
    }
