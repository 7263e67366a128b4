"""The files of a bundle."""

import json
from collections.abc import Mapping, Sequence

from gemmsmith.tuner.kernel import Entry
from gemmsmith.tuner.manifest import FORMAT

INDEX = "bundle.json"


def bundle_files(functions: Mapping[str, Sequence[Entry]]) -> dict[str, bytes]:
    """Each file's bytes, by its path in the bundle."""
    files: dict[str, bytes] = {}
    index: dict[str, list[dict[str, object]]] = {}
    for name, entries in sorted(functions.items()):
        for kernel, max_m in entries:
            manifest = kernel.manifest
            index.setdefault(name, []).append({"arch": manifest.arch, "max_m": max_m, "kernel_id": manifest.id})
            files[f"kernels/{manifest.id}.json"] = manifest.model_dump_json().encode()
            files[f"kernels/{manifest.id}.cubin"] = kernel.cubin
            files[f"kernels/{manifest.id}.cu"] = kernel.source.encode()
    return files | {INDEX: json.dumps({"format": FORMAT, "functions": index}, indent=2).encode()}
