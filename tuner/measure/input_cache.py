"""What a function's cases have in common at every M: its weights, and the reference's product.

Each element of an input depends on its place, and not on M. So the weights are the same at every M, and the product at
one M is the first rows of that at a larger one.
"""

from collections.abc import Callable
from typing import Any

from gemmsmith.tuner.measure.harness import Buffer, DeviceMatrix, Harness, Pattern
from gemmsmith.tuner.measure.inputs import WEIGHTS, Inputs, Kind
from gemmsmith.tuner.workload.fields import Workload
from gemmsmith.tuner.workload.routing import Routing

Setting = tuple[Kind, Routing]
_Weights = dict[str, tuple[Buffer, DeviceMatrix]]  # by name


class InputCache:
    """For each function, it holds no more than the two cases and the rotation of its largest M would."""

    def __init__(self) -> None:
        self._weights: dict[tuple[str, Kind, bool], _Weights] = {}
        self._products: dict[tuple[str, Setting], tuple[int, Buffer]] = {}  # each with its number of rows

    def clear(self) -> None:
        self._weights.clear()
        self._products.clear()

    def inputs(self, harness: Harness, w: Workload, kind: Kind, *, skewed: bool, routing: Routing = "even") -> Inputs:
        weights = self._weights.setdefault((w.function_id, kind, skewed), {})
        return _SharingWeights(weights, harness, w, kind, skewed=skewed, routing=routing)

    def product(self, w: Workload, setting: Setting, multiply: Callable[[], Buffer]) -> Buffer:
        """It may have further rows. With a batch or groups, M decides where each row lies, so none is kept."""
        if w.batch > 1 or w.groups > 1:
            return multiply()
        key = w.function_id, setting
        if key not in self._products or self._products[key][0] < w.m:
            self._products.pop(key, None)  # first, to make room
            self._products[key] = w.m, multiply()
        return self._products[key][1]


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
