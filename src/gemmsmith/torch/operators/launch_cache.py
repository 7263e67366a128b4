"""The launch cache. A form of call is checked once, and then a guard on its tensors finds its route.

A route makes no tensor but the outputs, in their final shapes, and any workspace. It keeps nothing of a layer's
tensors, so none can go stale. Callers search `routes` in their own loop, since a call would add to their host time.

A route is for one shape. But where an operator launches at every M, matrices get one route for any number of rows.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache

import torch

from gemmsmith.torch.operators.call_counts import CallCounts, Route, counted, counting
from gemmsmith.torch.operators.registry import Tensor
from gemmsmith.tuner.runtime.arrays import TORCH, View
from gemmsmith.tuner.runtime.calls import REMEMBERED_FORMS, Call, Calls, PackedForm
from gemmsmith.tuner.runtime.closures import closure, factory
from gemmsmith.tuner.runtime.series import Series, series_of
from gemmsmith.tuner.workload.arguments import packed_strides

_FORMS_OF_A_SHAPE = 16  # they differ in device, strides, type or mode
_RUN = """
def run({tensors}):
    {new} = {allocations}
    if launch(stream(), m, 1.0, 0.0, {addresses}):
        return {outputs}
    return realigned({tensors})
"""
_RUN_AT_ANY_M = """
def run({tensors}):
    launch, scratch = series[m := t0.shape[0]]
    {outputs} = {allocations}
    if scratch:
        workspace = allocate_workspace(scratch)
        if launch(stream(), m, 1.0, 0.0, {addresses}, address(workspace)):
            return {outputs}
    elif launch(stream(), m, 1.0, 0.0, {addresses}):
        return {outputs}
    return realigned({tensors})
"""
_HAVE_EQUAL_ROWS = """
def run(*tensors):
    return guard(*tensors) and {rows}
"""

routes: dict[Hashable, tuple[tuple[Callable[..., bool], Route], ...]] = {}


def remembered(form: Hashable, tensors: Sequence[Tensor], route: Route) -> Route:
    return _remembered(form, TORCH.guard(*tensors), route)


def _remembered(form: Hashable, matches: Callable[..., bool], route: Route) -> Route:
    route = counted(route)
    if len(routes) >= REMEMBERED_FORMS:
        routes.clear()
    routes[form] = ((matches, route), *routes.get(form, ()))[:_FORMS_OF_A_SHAPE]
    return route


def remembered_launch(
    label: Hashable, calls: Calls, views: Mapping[str, View], tensors: Sequence[Tensor], realigned: Route
) -> Route:
    """Checks a call, whose `views` are of `tensors`, A first. Its route is kept under `label` if it serves any M.

    Otherwise it is kept under the label and A's shape.
    """
    formats = tuple(calls.entries[0].kernel.manifest.packs[name][1] for name in calls.packed_operands)
    packed: PackedForm = (0, *formats) if formats else None
    call, given = calls.prepared(views, packed), dict(zip(views, tensors, strict=True))
    series = series_of(calls, views, packed)
    if series is None or not _rows_are_free(series.with_m_rows, views, given):
        route = launching_route(call, range(len(views)), tensors, realigned)
        return remembered((label, tensors[0].shape), tensors, route)
    matches = _guard_at_any_m(tensors, [[*views].index(name) for name in series.with_m_rows])
    return _remembered(label, matches, _route_at_any_m(call, series, tensors, realigned))


def _rows_are_free(with_m_rows: Sequence[str], views: Mapping[str, View], given: Mapping[str, Tensor]) -> bool:
    """Whether each of those tensors is just as its view says, and is not also an array whose rows are fixed."""
    fixed = {id(tensor) for name, tensor in given.items() if name not in with_m_rows}
    return all(
        (view.shape, view.strides) == (tensor.shape, tensor.stride()) and id(tensor) not in fixed
        for view, tensor in ((views[name], given[name]) for name in with_m_rows)
    )


def _guard_at_any_m(tensors: Sequence[Tensor], with_m_rows: Sequence[int]) -> Callable[..., bool]:
    guard = TORCH.guard(*tensors, any_rows=[tensors[place] for place in with_m_rows])
    rows = " == ".join(f"tensors[{place}].shape[0]" for place in with_m_rows)
    return closure(_HAVE_EQUAL_ROWS.format(rows=rows), {"guard": guard}) if with_m_rows[1:] else guard


def _route_at_any_m(call: Call, series: Series, tensors: Sequence[Tensor], realigned: Route) -> Route:
    given = [f"t{index}" for index in range(len(tensors))]
    outputs = {f"out{index}": output for index, output in enumerate(call.missing_outputs.values())}
    source = _RUN_AT_ANY_M.format(
        tensors=", ".join(given),
        outputs=", ".join(outputs),
        allocations=", ".join(f"allocate_{name}(m)" for name in outputs),
        addresses=", ".join(f"address({name})" for name in (*given, *outputs)),
    )
    constants = {
        "series": series,
        "address": TORCH.address,
        "stream": TORCH.streams("a", tensors[0]),
        "allocate_workspace": TORCH.row_allocator((), "uint8", call.device),
        "realigned": realigned,
    }
    for name, output in outputs.items():
        constants[f"allocate_{name}"] = TORCH.row_allocator(output.shape[1:], output.dtypes[0], call.device)
    return closure(source, constants)


def with_copies(inputs: int, again: Route, refused: Route, *tensors: Tensor) -> Tensor | None:
    """Calls `again` with a copy of each of the first `inputs` tensors that is strided or misaligned.

    If none is, a copy cannot help, and it calls `refused`.
    """
    given = list(tensors)
    unfit = [place for place in range(inputs) if not given[place].is_contiguous() or given[place].data_ptr() % 16]
    for place in unfit:
        given[place] = given[place].clone(memory_format=torch.contiguous_format)
    return again(*given) if unfit else refused()


@contextmanager
def counting_calls() -> Iterator[CallCounts]:
    """Routes are made afresh on the way in and on the way out, so that only those in between count."""
    counting.append(counts := CallCounts())
    routes.clear()
    try:
        yield counts
    finally:
        counting.pop()
        routes.clear()


def launching_route(call: Call, order: Sequence[int], tensors: Sequence[Tensor], realigned: Route) -> Route:
    """`order` has the place among `tensors` of each array that `call` takes."""
    leading, scratch, device = tuple(tensors[0].shape[:-1]), call.missing_workspace_bytes, call.device
    allocators = []
    for output in call.missing_outputs.values():
        shape = (*leading, *output.shape[1:])
        allocators.append(TORCH.allocator(shape, packed_strides(shape), output.dtypes[0], device))
    if scratch:
        allocators.append(TORCH.allocator((scratch,), (1,), "uint8", device))
    make_route = _route_factory(len(tensors), tuple(order), len(call.missing_outputs), bool(scratch))
    return make_route(call.run, call.m, TORCH.address, TORCH.streams("a", tensors[0]), realigned, *allocators)


@cache
def _route_factory(tensors: int, order: tuple[int, ...], outputs: int, has_workspace: bool) -> Callable[..., Route]:
    returned = [f"out{index}" for index in range(outputs)]
    new = [*returned, *["workspace"] * has_workspace]
    source = _RUN.format(
        tensors=", ".join(f"t{index}" for index in range(tensors)),
        new=", ".join(new),
        allocations=", ".join(f"allocate_{name}()" for name in new),
        addresses=", ".join(f"address({name})" for name in (*(f"t{index}" for index in order), *new)),
        outputs=", ".join(returned),
    )
    return factory(source, ("launch", "m", "address", "stream", "realigned", *(f"allocate_{name}" for name in new)))
