"""Opens a bundle."""

from collections.abc import Mapping
from functools import cache
from os import PathLike
from pathlib import Path

from gemmsmith.tuner.bundle.index import INDEX, Index, kernel_paths
from gemmsmith.tuner.bundle.verify import damaged, read_bundle
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.manifest.format import Manifest
from gemmsmith.tuner.manifest.kernel import Entry, Kernel
from gemmsmith.tuner.manifest.versions import TooNew
from gemmsmith.tuner.runtime.function import Function


def load(path: str | PathLike[str]) -> Mapping[str, Function]:
    """The functions of a bundle folder or archive, by name. Never touches the network, and needs no GPU until a call.

    Raises InvalidInput if the bundle is damaged or has a newer format.
    """
    label, files = str(path), read_bundle(Path(path))

    @cache
    def kernel(kernel_id: str) -> Kernel:
        text, cubin, source = (files[each] for each in kernel_paths(kernel_id))
        try:
            manifest = Manifest.model_validate_json(text)
        except TooNew as error:
            raise InvalidInput(label, str(error)) from None
        except ValueError:
            raise damaged(label, f"the manifest of {kernel_id} is malformed") from None
        return Kernel(manifest, cubin, source.decode(errors="replace"))

    index = Index.model_validate_json(files[INDEX])
    return {
        name: Function(name, [Entry(kernel(line.kernel_id), line.max_m) for line in lines], index.spans.get(name, ()))
        for name, lines in index.functions.items()
    }
