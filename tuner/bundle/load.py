"""Opens a bundle."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path

from gemmsmith.tuner.bundle.index import INDEX, Index
from gemmsmith.tuner.bundle.verify import kernels_in, read_bundle, refuse_suspects
from gemmsmith.tuner.manifest.kernel import Entry
from gemmsmith.tuner.runtime.function import Function


def load(path: str | PathLike[str]) -> Mapping[str, Function]:
    """The functions of a bundle folder or archive, by name. Never touches the network, and needs no GPU until a call.

    Raises InvalidInput if the bundle is damaged, has a newer format, or holds a kernel that a known fault can affect.
    """
    label, files = str(path), read_bundle(Path(path))
    index, kernels = Index.model_validate_json(files[INDEX]), kernels_in(label, files)
    refuse_suspects(label, index, kernels)
    return {
        name: Function(name, [Entry(kernels[line.kernel_id], line.max_m) for line in lines], index.spans.get(name, ()))
        for name, lines in index.functions.items()
    }
