"""Where pickles from the first release look for `Quantised`."""

from gemmsmith.tuner.runtime.weights import Quantised

__all__ = ["Quantised"]
