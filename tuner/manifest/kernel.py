"""A kernel: a cubin with its manifest and source."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from gemmsmith.intrins.arch import compatible_archs
from gemmsmith.tuner.manifest.format import Manifest


@dataclass(frozen=True)
class Kernel:
    manifest: Manifest
    cubin: bytes
    source: str

    def labelled(self, **fields: object) -> "Kernel":
        """The same kernel with other fields in its manifest."""
        return replace(self, manifest=self.manifest.model_copy(update=fields))

    @property
    def without_source(self) -> "Kernel":
        """All that running it takes, and much less to send to another process."""
        return replace(self, source="")


class Entry(NamedTuple):
    """A line of a function's dispatch: its kernel serves each M above the line before, up to `max_m`."""

    kernel: Kernel
    max_m: int


def shared_bytes_of(manifest: Manifest) -> int:
    """The most that a block of any launch has."""
    return max(manifest.resources.shared_bytes, *manifest.symbols.values())


def runs_on(manifest: Manifest, arch: str, shared_bytes: int) -> bool:
    """Whether a GPU of `arch`, which lets a block have `shared_bytes`, can run the kernel."""
    if manifest.arch == arch:
        return True
    return manifest.arch in compatible_archs(arch) and shared_bytes_of(manifest) <= shared_bytes


def choose(entries: Sequence[Entry], m: int, arch: str, shared_bytes: int) -> Entry | None:
    """The line that serves M on a GPU, among lines in order of `max_m`. `choose` in launcher.h must agree.

    An architecture's line is its first that reaches M. The nearest architecture whose line the GPU can run wins.
    """
    for built in (arch, *compatible_archs(arch)):
        entry = next((entry for entry in entries if entry.kernel.manifest.arch == built and m <= entry.max_m), None)
        if entry and runs_on(entry.kernel.manifest, arch, shared_bytes):
            return entry
    return None
