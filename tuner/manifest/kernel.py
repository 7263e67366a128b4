"""A kernel: a cubin with its manifest and source."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from gemmsmith.tuner.manifest.format import Manifest


@dataclass(frozen=True)
class Kernel:
    manifest: Manifest
    cubin: bytes
    source: str

    def labelled(self, **fields: object) -> "Kernel":
        """The same kernel with other fields in its manifest."""
        return replace(self, manifest=self.manifest.model_copy(update=fields))


class Entry(NamedTuple):
    """A line of a function's dispatch: a call takes the first kernel of its architecture whose `max_m` reaches M."""

    kernel: Kernel
    max_m: int
