"""Where pickles from release c927545f0364 look for `Packed`."""

from gemmsmith.tuner.runtime.packing import Packed

__all__ = ["Packed"]
