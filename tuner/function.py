"""Where pickles from the first release look for `Packed`."""

from gemmsmith.tuner.runtime.packing import Packed

__all__ = ["Packed"]
