"""Where pickles from release c927545f0364 look for `Quantised`."""

from gemmsmith.tuner.runtime.weights import Quantised

__all__ = ["Quantised"]
