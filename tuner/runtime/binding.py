"""Prepared calls, joined to the library that their arrays come from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any

from gemmsmith.tuner.runtime import driver
from gemmsmith.tuner.runtime.arrays import DLPACK, Library, library_of, stream_handle, view_of
from gemmsmith.tuner.runtime.calls import REMEMBERED_FORMS, Call, Calls, PackedForm
from gemmsmith.tuner.runtime.closures import closure

Label = tuple[tuple[str, ...], PackedForm, bool]  # the arrays' names, the packed ones' form, and `pdl`
Caller = Callable[[Sequence[Any], float, float, Sequence[float], Any], Any]

_GIVEN_OUTPUTS = """
def run(arrays, alpha, beta, numbers, stream):
    {names} = arrays
    if launch(current_stream() if stream is None else stream_handle(stream), m, alpha, beta, {words}):
        return {outputs}
"""
_NEW_OUTPUTS = """
def run(arrays, alpha, beta, numbers, stream):
    {names} = arrays
    if stream is None:
        stream, {new} = current_stream(), {allocations}
    else:
        {new}, = allocate_on(stream := stream_handle(stream))
    if launch(stream, m, alpha, beta, {words}):
        return {outputs}
"""


@dataclass(frozen=True, slots=True)
class Binding:
    """It serves every call that has its label, and whose arrays it `matches`. It holds none of them."""

    label: object
    matches: Callable[..., bool]
    call: Caller  # takes the arrays, alpha, beta, the numbers and a stream or None; returns None for a wrong address


UNBOUND = Binding(None, DLPACK.guard(), lambda *_: None)


def _caller(
    calls: Calls, call: Call, names: Sequence[str], reader: Library, maker: Library, stream: Callable[[], int]
) -> Caller:
    """`reader` finds the addresses of the arrays that are given, and `maker` allocates the other outputs."""
    variables = {name: f"array{index}" for index, name in enumerate([*names, *call.missing_outputs])}
    given = [variables[name] for name in names]
    numbers = [f"numbers[{index}]" for index in range(len(calls.keywords.numbers))]
    allocators = {
        variables[name]: maker.allocator(array.shape, array.strides or (), array.dtypes[0], call.device)
        for name, array in call.missing_outputs.items()
    }

    def allocate_on(stream: int) -> list[Any]:
        with driver.current(call.device), maker.on_stream(stream, call.device):
            return [allocate() for allocate in allocators.values()]

    source = (_NEW_OUTPUTS if allocators else _GIVEN_OUTPUTS).format(
        names=", ".join(given),
        new=", ".join(allocators),
        allocations=", ".join(f"allocate_{name}()" for name in allocators),
        words=", ".join(
            [*numbers, *(f"address({name})" for name in given), *(f"new_address({name})" for name in allocators)]
        ),
        outputs=", ".join(variables[name] for name in calls.outputs),
    )
    constants = {
        "launch": partial(_with_scratch, call) if call.missing_workspace_bytes else call.run,
        "m": call.m,
        "address": reader.address,
        "new_address": maker.new_address,
        "current_stream": stream,
        "stream_handle": stream_handle,
        "allocate_on": allocate_on,
    }
    return closure(source, constants | {f"allocate_{name}": allocate for name, allocate in allocators.items()})


class Bindings:
    """Those of one function. A call tries `latest` itself, since most differ from the one before only in addresses."""

    def __init__(self, calls: Calls) -> None:
        self._calls, self.latest = calls, UNBOUND
        self._by_shape: dict[object, Binding] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return Bindings, (self._calls,)

    def call(
        self, label: Label, arrays: Sequence[Any], alpha: float, beta: float, numbers: Sequence[float], stream: Any
    ) -> Any:
        """Serves any call, or says what is wrong with it."""
        key = label, None if library_of(arrays[0]) is DLPACK else arrays[0].shape
        binding = self._by_shape.get(key, UNBOUND)
        if binding.matches(*arrays) and (d := binding.call(arrays, alpha, beta, numbers, stream)) is not None:
            self.latest = binding
            return d

        names, packed, pdl = label
        libraries = list(map(library_of, arrays))
        # DLPack has no current stream, so the first array that has one decides.
        first = next((index for index, library in enumerate(libraries) if library is not DLPACK), 0)
        current_stream = libraries[first].streams(names[first], arrays[first])
        handle = current_stream() if stream is None else stream_handle(stream)
        views = {name: view_of(name, array, handle) for name, array in zip(names, arrays, strict=True)}
        call = self._calls.prepared(views, packed, pdl)

        reader = libraries[0] if len(set(libraries)) == 1 else DLPACK
        outputs = self._calls.outputs
        binding = Binding(
            label, reader.guard(*arrays), _caller(self._calls, call, names, reader, libraries[0], current_stream)
        )
        if reader is DLPACK:  # `views` holds each export until the launch is queued
            d = binding.call(tuple(views.values()), alpha, beta, numbers, handle)
            if d is not None:  # with the caller's own arrays in place of their views
                results = dict(zip(outputs, d if outputs[1:] else [d], strict=True)) | dict(
                    zip(names, arrays, strict=True)
                )
                d = itemgetter(*outputs)(results)
        else:
            if len(self._by_shape) >= REMEMBERED_FORMS:
                self._by_shape.clear()
            self.latest = self._by_shape[key] = binding
            d = binding.call(arrays, alpha, beta, numbers, stream)
        return self._calls.refuse(views, packed) if d is None else d


def _with_scratch(call: Call, stream: int, *inputs: Any) -> bool:
    with driver.current(call.device), driver.scratch(call.device, call.missing_workspace_bytes, stream) as workspace:
        return call.run(stream, *inputs, workspace)
