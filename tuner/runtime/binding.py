"""Prepared calls, joined to the library that their arrays come from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from gemmsmith.tuner.runtime import driver
from gemmsmith.tuner.runtime.arrays import DLPACK, Library, library_of, stream_handle, view_of
from gemmsmith.tuner.runtime.calls import REMEMBERED_FORMS, Call, Calls, PackedForm
from gemmsmith.tuner.runtime.closures import closure
from gemmsmith.tuner.runtime.prepared import Run

Label = tuple[tuple[str, ...], PackedForm, bool]  # the arrays' names, the packed ones' form, and `pdl`
Caller = Callable[[Sequence[Any], float, float, Any], Any]

_GIVEN_D = """
def run(arrays, alpha, beta, stream):
    {names} = arrays
    if launch(current_stream() if stream is None else stream_handle(stream), alpha, beta, {addresses}):
        return out
"""
_NEW_D = """
def run(arrays, alpha, beta, stream):
    {names} = arrays
    if stream is None:
        stream, out = current_stream(), allocate()
    else:
        out = allocate_on(stream := stream_handle(stream))
    if launch(stream, alpha, beta, {addresses}, new_address(out)):
        return out
"""


@dataclass(frozen=True, slots=True)
class Binding:
    """It serves every call that has its label, and whose arrays it `matches`. It holds none of them."""

    label: object
    matches: Callable[..., bool]
    call: Caller  # takes the arrays, alpha, beta and a stream or None; returns D, or None for a wrong address


UNBOUND = Binding(None, DLPACK.guard(), lambda *_: None)


def caller(
    launch: Run, names: Sequence[str], reader: Library, current_stream: Callable[[], int], **new_d: Any
) -> Caller:
    """Without `out` among the names, `new_d` has what `_NEW_D` calls."""
    source = (_NEW_D if new_d else _GIVEN_D).format(
        names=", ".join(names), addresses=", ".join(f"address({name})" for name in names)
    )
    constants = {"launch": launch, "address": reader.address, "current_stream": current_stream}
    return closure(source, constants | {"stream_handle": stream_handle} | new_d)


class Bindings:
    """Those of one function. A call tries `latest` itself, since most differ from the one before only in addresses."""

    def __init__(self, calls: Calls) -> None:
        self._calls, self.latest = calls, UNBOUND
        self._by_shape: dict[object, Binding] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return Bindings, (self._calls,)

    def call(self, label: Label, arrays: Sequence[Any], alpha: float, beta: float, stream: Any) -> Any:
        """Serves any call, or says what is wrong with it."""
        key = label, None if library_of(arrays[0]) is DLPACK else arrays[0].shape
        binding = self._by_shape.get(key, UNBOUND)
        if binding.matches(*arrays) and (d := binding.call(arrays, alpha, beta, stream)) is not None:
            self.latest = binding
            return d

        names, packed, pdl = label
        libraries = list(map(library_of, arrays))
        # DLPack has no current stream, so the first array that has one decides.
        leader = next((index for index, each in enumerate(libraries) if each is not DLPACK), 0)
        current_stream = libraries[leader].streams(names[leader], arrays[leader])
        handle = current_stream() if stream is None else stream_handle(stream)
        views = {name: view_of(name, array, handle) for name, array in zip(names, arrays, strict=True)}
        call = self._calls.prepared(views, packed, pdl)

        reader = libraries[0] if len(set(libraries)) == 1 else DLPACK
        launch = partial(_with_scratch, call) if call.missing_workspace_bytes else call.run
        new_d = {} if "out" in views else allocation(libraries[0], call, call.d.shape, call.d.strides or ())
        binding = Binding(label, reader.guard(*arrays), caller(launch, names, reader, current_stream, **new_d))
        if reader is DLPACK:  # `views` holds each export until the launch is queued
            d = binding.call(tuple(views.values()), alpha, beta, handle)
            d = arrays[names.index("out")] if d is not None and "out" in views else d
        else:
            if len(self._by_shape) >= REMEMBERED_FORMS:
                self._by_shape.clear()
            self.latest = self._by_shape[key] = binding
            d = binding.call(arrays, alpha, beta, stream)
        return self._calls.refuse(views, packed) if d is None else d


def allocation(library: Library, call: Call, shape: tuple[int, ...], strides: tuple[int, ...]) -> dict[str, Any]:
    """How `caller` makes a new D."""
    allocate = library.allocator(shape, strides, call.d.dtypes[0], call.device)

    def allocate_on(stream: int) -> Any:
        with driver.current(call.device), library.on_stream(stream, call.device):
            return allocate()

    return {"allocate": allocate, "allocate_on": allocate_on, "new_address": library.new_address}


def _with_scratch(call: Call, stream: int, *inputs: Any) -> bool:
    with driver.current(call.device), driver.scratch(call.device, call.missing_workspace_bytes, stream) as workspace:
        return call.run(stream, *inputs, workspace)
