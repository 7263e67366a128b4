"""Where each element of a tensor lies in a GEMM's result, after any views."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import sympy

from gemmsmith.torch.backend.nodes import SPLITS, Node, Size, argument, example, is_reshape, kind, shape_of

Axis = Literal["m", "n", ""]


class Dim(NamedTuple):
    """Going one further along it adds `step` to the row m or to the column n."""

    axis: Axis
    size: Size
    step: Size


UNIT = Dim("", 1, 0)  # every dimension of size 1


@dataclass(frozen=True)
class Coordinates:
    """The dimensions along m always cover every row."""

    dims: tuple[Dim, ...]
    start: int = 0  # the column of the first element

    @classmethod
    def of_result(cls, shape: Sequence[Size]) -> "Coordinates":
        """The last dimension has the columns, and the others have the rows."""
        dims, step = [Dim("n", shape[-1], 1)], 1
        for size in reversed(shape[:-1]):
            dims.append(UNIT if size == 1 else Dim("m", size, step))
            step = _product(step, size)
        return cls(tuple(reversed(dims)))

    def along(self, axis: Axis) -> list[int]:
        """The places of an axis's dimensions, from the greatest step to the least."""
        places = {dim.step: place for place, dim in enumerate(self.dims) if dim.axis == axis}
        if axis == "n":
            return [places[step] for step in sorted(places, reverse=True)]
        found, step = [], 1
        while step in places:
            found.append(places[step])
            step = _product(step, self.dims[found[-1]].size)
        return found[::-1]

    def columns(self, block: int = 1) -> range | None:
        """Those that it covers, if they have no gaps. Each element stands for `block` of them."""
        width = block
        for place in reversed(self.along("n")):
            if self.dims[place].step != width:
                return None
            width *= self.dims[place].size
        return range(self.start, self.start + width)

    def viewed(self, view: Node) -> "Coordinates | None":
        """After a view or a copy, if that keeps every row, and mixes no rows with columns."""
        name = kind(view)
        if is_reshape(view) or name == "clone":
            return self.reshaped(shape_of(view))
        if name == "permute":
            return replace(self, dims=tuple(self.dims[place] for place in view.args[1]))
        if name in SPLITS:  # whose parts are taken by getitem
            return self
        if not (cut := _cut(view)):
            return None
        place, first, size = cut
        dim = self.dims[place]
        if dim.axis != "n" or not isinstance(first, int) or not isinstance(size, int) or size < 1:
            return None
        first = max(first + dim.size, 0) if first < 0 else first
        part = self.with_dim(place, dim._replace(size=size))
        return replace(part, start=self.start + first * dim.step).reshaped(shape_of(view))

    def with_dim(self, place: int, dim: Dim) -> "Coordinates":
        dims = list(self.dims)
        dims[place] = UNIT if dim.size == 1 else dim
        return replace(self, dims=tuple(dims))

    def reshaped(self, shape: Sequence[Size]) -> "Coordinates | None":
        runs, dims = self._runs(), []
        for size in reversed(shape):
            if size == 1:
                dims.append(UNIT)
                continue
            if not runs or (rest := _quotient(runs[-1].size, size)) is None:
                return None
            axis, _, step = runs.pop()
            if axis == "n" and not isinstance(size, int):
                return None
            dims.append(Dim(axis, size, step))
            runs += [Dim(axis, rest, _product(step, size))] * (rest != 1)
        return None if runs else replace(self, dims=tuple(reversed(dims)))

    def _runs(self) -> list[Dim]:
        """The dimensions, with neighbours joined where one continues the other."""
        runs: list[Dim] = []
        for dim in self.dims:
            if runs and runs[-1].axis == dim.axis and runs[-1].step == _product(dim.step, dim.size):
                runs[-1] = dim._replace(size=_product(runs[-1].size, dim.size))
            elif dim != UNIT:
                runs.append(dim)
        return runs


def _cut(view: Node) -> tuple[int, Size, Size] | None:
    """The dimension that a view takes a part of, with that part's first index and its size."""
    name = kind(view)
    if name == "select":
        return view.args[1], view.args[2], 1
    if name == "slice" and argument(view, 4, "step", 1) == 1:
        place = argument(view, 1, "dim", 0)
        return place, argument(view, 2, "start") or 0, shape_of(view)[place]
    if name != "getitem" or kind(split := view.args[0]) not in SPLITS:
        return None
    index = view.args[1] % len(example(split))
    if kind(split) == "unbind":
        return argument(split, 1, "dim", 0), index, 1
    place = argument(split, 2, "dim", 0)
    return place, sum(part.shape[place] for part in example(split)[:index]), shape_of(view)[place]


def _product(left: Size, right: Size) -> Size:
    product = left * right
    return product if isinstance(product, int) else sympy.expand(product)


def _quotient(dividend: Size, divisor: Size) -> Size | None:
    """If it is certain to be whole."""
    if isinstance(dividend, int) and isinstance(divisor, int):
        return None if dividend % divisor else dividend // divisor
    quotient = sympy.cancel(dividend / divisor)
    return int(quotient) if quotient.is_Integer else quotient if quotient.is_integer else None
