"""What a function's cases have in common at every M: its weights, and the reference's product.

Each element of an input depends on its place, and not on M. So the weights are the same at every M, and the product at
one M is the first rows of that at a larger one.
"""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from gemmsmith.tuner.measure.harness import Buffer, DeviceMatrix, Harness, Pattern
from gemmsmith.tuner.measure.inputs import WEIGHTS, Inputs, Kind
from gemmsmith.tuner.workload.fields import Workload
from gemmsmith.tuner.workload.routing import Routing

Setting = tuple[Kind, Routing]
_Weights = dict[str, tuple[Buffer, DeviceMatrix]]  # by name


class InputCache:
    """It holds each setting's weights, and its product at the largest M so far."""

    def __init__(self, harness: Harness) -> None:
        self._harness = harness
        self._weights: dict[tuple[str, Kind, bool], _Weights] = {}
        self._products: dict[tuple[str, Setting], tuple[int, Buffer]] = {}  # each with its number of rows
        self._checksums: WeakKeyDictionary[Buffer, int] = WeakKeyDictionary()  # from before any kernel saw them

    def clear(self) -> None:
        self._weights.clear()
        self._products.clear()

    def damaged(self) -> bool:
        """Whether a kernel has written into one of its buffers that is still in use."""
        return any(self._harness.checksum(buffer) != checksum for buffer, checksum in self._checksums.items())

    def inputs(self, w: Workload, kind: Kind, *, skewed: bool, routing: Routing = "even") -> Inputs:
        weights = self._weights.setdefault((w.function_id, kind, skewed), {})
        inputs = _SharingWeights(weights, self._harness, w, kind, skewed=skewed, routing=routing)
        for buffer, _ in weights.values():
            self._keep_checksum(buffer)
        return inputs

    def product(self, w: Workload, setting: Setting, multiply: Callable[[], Buffer]) -> Buffer:
        """It may have further rows. With a batch or groups, M decides where each row lies, so none is kept."""
        if w.batch > 1 or w.groups > 1:
            return multiply()
        key = w.function_id, setting
        if key not in self._products or self._products[key][0] < w.m:
            self._products.pop(key, None)  # first, to make room
            self._products[key] = w.m, multiply()
        self._keep_checksum(product := self._products[key][1])
        return product

    def _keep_checksum(self, buffer: Buffer) -> None:
        if buffer not in self._checksums:
            self._checksums[buffer] = self._harness.checksum(buffer)


class _SharingWeights(Inputs):
    """Takes its weights from `weights`, or fills them and leaves them there."""

    def __init__(self, weights: _Weights, *arguments: Any, **options: Any) -> None:
        self._weights = weights
        super().__init__(*arguments, **options)

    def _factor(self, name: str, part: Workload, pattern: Pattern) -> None:
        if name in self._weights:
            self.buffers[name], self.matrices[name] = self._weights[name]
            return
        super()._factor(name, part, pattern)
        if name in WEIGHTS:
            self._weights[name] = self.buffers[name], self.matrices[name]
