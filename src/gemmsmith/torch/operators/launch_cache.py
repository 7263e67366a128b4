"""The launch cache. A form of call is checked once, and then a guard on its tensors finds its route.

A route makes no tensor but the outputs, in their final shapes, and any workspace. It keeps nothing of a layer's
tensors, so none can go stale. Callers search `routes` in their own loop, since a call would add to their host time.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager

from gemmsmith.torch.operators.call_counts import CallCounts, Route, counted, counting
from gemmsmith.torch.operators.registry import Tensor
from gemmsmith.tuner.runtime.arrays import TORCH
from gemmsmith.tuner.runtime.calls import REMEMBERED_FORMS, Call
from gemmsmith.tuner.runtime.closures import closure
from gemmsmith.tuner.workload.arguments import packed_strides

_FORMS_OF_A_SHAPE = 16  # they differ in device, strides, type or mode
_RUN = """
def run({tensors}):
    {outputs}, workspace = {allocations}, {workspace}
    if launch(stream(), 1.0, 0.0, {addresses}):
        return {outputs}
    return realigned({tensors})
"""

routes: dict[Hashable, tuple[tuple[Callable[..., bool], Route], ...]] = {}


def remembered(form: Hashable, tensors: Sequence[Tensor], route: Route) -> Route:
    route = counted(route)
    if len(routes) >= REMEMBERED_FORMS:
        routes.clear()
    routes[form] = ((TORCH.guard(*tensors), route), *routes.get(form, ()))[:_FORMS_OF_A_SHAPE]
    return route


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
    leading, scratch = tuple(tensors[0].shape[:-1]), call.missing_workspace_bytes
    outputs = {f"out{index}": output for index, output in enumerate(call.missing_outputs.values())}
    arrays = [*(f"t{index}" for index in order), *outputs, *["workspace"] * bool(scratch)]
    source = _RUN.format(
        tensors=", ".join(f"t{index}" for index in range(len(tensors))),
        outputs=", ".join(outputs),
        allocations=", ".join(f"allocate_{name}()" for name in outputs),
        workspace="allocate_workspace()" if scratch else "None",
        addresses=", ".join(f"address({name})" for name in arrays),
    )
    constants = {
        "launch": call.run,
        "address": TORCH.address,
        "stream": TORCH.streams("a", tensors[0]),
        "allocate_workspace": TORCH.allocator((scratch,), (1,), "uint8", call.device),
        "realigned": realigned,
    }
    for name, output in outputs.items():
        shape = (*leading, *output.shape[1:])
        constants[f"allocate_{name}"] = TORCH.allocator(shape, packed_strides(shape), output.dtypes[0], call.device)
    return closure(source, constants)
