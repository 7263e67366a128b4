"""Tells what a launch follows in a graph that is being captured.

Programmatic dependent launch saves about 0.6 µs after a kernel that signals early, as ours do, and costs about 0.2 µs
after one that does not. A graph pays that at every replay, so there a call takes it only after another of ours.
"""

from ctypes import POINTER, byref, c_int, c_size_t, c_uint64, c_void_p

from cuda.bindings import driver as cu

from gemmsmith.tuner.runtime import driver

NOT_CAPTURING, NO_NODE = 0, -1

_ACTIVE = int(cu.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE)

ours = [NOT_CAPTURING, NOT_CAPTURING]  # the ends after which a call overlaps. The second is our latest node


class CaptureEnd:
    """Gives the last node on a stream. For one thread at a time."""

    def __init__(self) -> None:
        self._ask = driver.unchecked("cuStreamGetCaptureInfo_v3", waits=False)
        self._stream, self._status, self._nodes, self._count = c_void_p(), c_int(), POINTER(c_uint64)(), c_size_t()
        self._answers = byref(self._status), None, None, byref(self._nodes), byref(c_void_p()), byref(self._count)

    def __call__(self, stream: int) -> int:
        self._stream.value = stream
        if self._ask(self._stream, *self._answers) or self._status.value != _ACTIVE:  # the launch reports any error
            return NOT_CAPTURING
        return self._nodes[self._count.value - 1] if self._count.value else NO_NODE
