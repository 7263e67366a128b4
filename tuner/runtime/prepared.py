"""Launches at one M, as a function that patches their parameter blocks and calls the driver.

A loop over a launch's words would take longer than the driver does, so the function is written out. A launch's
statements read like these:

    pointers[0] = maps[a]
    integers[3] = workspace + offset
    doubles[7] = alpha
    config.stream = stream
    if result := launch(config, function, pointers, None): raise failure(result)
"""

import ctypes
import struct
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from ctypes import byref, c_uint, c_uint64, c_void_p
from dataclasses import dataclass, field
from typing import Any

from cuda.bindings import driver as cu

from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.manifest.format import DOUBLES, Launch, Word
from gemmsmith.tuner.runtime import capture, driver, tensor_maps
from gemmsmith.tuner.runtime.closures import closure
from gemmsmith.tuner.runtime.tensor_maps import Slots

Run = Callable[..., bool]  # takes a stream and each input; False if it refused their addresses, and launched nothing

_MOST_BLOCKS = 2**31 - 1
_ATTRIBUTE = struct.Struct("i4x3I52x")  # a CUlaunchAttribute whose value is up to three integers
# The driver has copied the parameters when it returns, so the lock need last no longer.
_SOURCE = """
def run({parameters}):
    if {refused}:
        return False
    with lock:
        get_context(context_pointer)
        if context.value == primary:
            {statements}
            return True
    with current(device):
        return run({parameters})
"""


@dataclass(frozen=True)
class Inputs:
    """The buffers and scalars that a `Run` takes, in order, and what it asks of them."""

    names: Sequence[str]
    fixed: Mapping[str, int] = field(default_factory=dict)  # the value of each other one that the launches read
    alignments: Mapping[str, int] = field(default_factory=dict)  # powers of two
    distinct: Sequence[tuple[str, str]] = ()


class _Config(ctypes.Structure):
    """A CUlaunchConfig."""

    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attributes_count", c_uint),
    )


class Preparer:
    """Makes the `Run`s of one module. They share its tensor maps, and so one lock."""

    def __init__(self, functions: Mapping[str, int], device: int) -> None:
        self._functions = {name: c_void_p.from_param(handle) for name, handle in functions.items()}
        self._slots = defaultdict[int, Slots](Slots)
        self._preparing = threading.Lock()
        context = c_uint64()
        self._shared = {
            "lock": threading.Lock(),
            "get_context": driver.unchecked("cuCtxGetCurrent", waits=False),
            "context": context,
            "context_pointer": byref(context),
            "primary": driver.primary_context(device),
            "current": driver.current,
            "device": device,
            "launch": driver.unchecked("cuLaunchKernelEx"),
            "failure": driver.failure,
            "capture_end": capture.CaptureEnd(),
            "ours": capture.ours,
        }

    def prepare(self, launches: Sequence[Launch], m: int, inputs: Inputs, overlap: bool) -> Run:
        """Needs the device's context to be current, as the result does not."""
        code = _Code(self._shared, m, inputs)
        with self._preparing:
            configs = [_configure(launch, m, overlap) for launch in launches]
            if overlap and launches:
                code.add("end = stream and capture_end(stream)")  # the default stream cannot be captured
                first, count = code.name(configs[0]), code.name(configs[0].attributes_count)
                code.add(f"{first}.attributes_count = {count} - (end not in ours)")
            for launch, config in zip(launches, configs, strict=True):
                self._write(code, launch, m, config)
            if overlap and launches:
                code.add("if end: ours[1] = capture_end(stream)")
        return code.function()

    def _write(self, code: "_Code", launch: Launch, m: int, config: _Config) -> None:
        words = (ctypes.c_int64 * len(launch.words))(*map(code.constant_part, launch.words))
        pointers = (c_uint64 * (len(launch.tensor_maps) + 1))(
            *[tensor_maps.UNUSED] * len(launch.tensor_maps), ctypes.addressof(words)
        )
        maps, integers = code.name(pointers), code.name(words)
        doubles = code.name((ctypes.c_double * len(words)).from_buffer(words))
        for index, tensor_map in enumerate(launch.tensor_maps):
            if tensor_map:
                known = code.name(self._slots[index].pointers(tensor_maps.encode(tensor_map, m)))
                code.add(f"{maps}[{index}] = {known}[{code.expression(tensor_map.address)}]")
        for index, word in enumerate(launch.words):
            if code.varies(word):
                view = doubles if word.scalar in DOUBLES else integers
                code.add(f"{view}[{index}] = {code.expression(word)}")
        arguments = ", ".join(map(code.name, (byref(config), self._functions[launch.function], byref(pointers))))
        code.add(f"{code.name(config)}.stream = stream")
        code.add(f"if result := launch({arguments}, None): raise failure(result)")
        # Only its address is in `pointers`, and a launch whose words are all constant never names it.
        config.words = words


class _Code:
    """A `Run` as it is written. All that depends on M is in its closure, so that every M shares the compiled code."""

    def __init__(self, shared: Mapping[str, Any], m: int, inputs: Inputs) -> None:
        self._constants, self._m, self._inputs = dict(shared), m, inputs
        self._statements: list[str] = []

    def name(self, constant: object) -> str:
        self._constants[name := f"_{len(self._constants)}"] = constant
        return name

    def add(self, statement: str) -> None:
        self._statements.append(statement)

    def varies(self, word: Word) -> bool:
        return (word.buffer or word.scalar) in self._inputs.names

    def constant_part(self, word: Word) -> int:
        source = word.buffer or word.scalar
        return word.value(self._m) + (self._inputs.fixed[source] if source and not self.varies(word) else 0)

    def expression(self, word: Word) -> str:
        terms = [str(word.buffer or word.scalar)] if self.varies(word) else []
        if (constant := self.constant_part(word)) or not terms:
            terms.append(self.name(constant))
        return " + ".join(terms)

    def function(self) -> Run:
        refusals = [f"{name} & {size - 1}" for name, size in self._inputs.alignments.items() if size > 1]
        refusals += [f"{one} == {other}" for one, other in self._inputs.distinct]
        source = _SOURCE.format(
            parameters=", ".join(["stream", *self._inputs.names]),
            refused=" or ".join(refusals) or "False",
            statements=("\n" + " " * 12).join(self._statements),
        )
        return closure(source, self._constants)


def _configure(launch: Launch, m: int, overlap: bool) -> _Config:
    if (blocks := launch.blocks(m)) > _MOST_BLOCKS:
        raise InvalidInput("m", f"{m} rows need more blocks than one launch may have")
    ids, attributes = cu.CUlaunchAttributeID, []
    if launch.cluster > 1:
        attributes.append(_ATTRIBUTE.pack(ids.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, launch.cluster, 1, 1))
    if overlap:  # last, so that a call can leave it out
        attributes.append(_ATTRIBUTE.pack(ids.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, 1, 0, 0))
    array = ctypes.cast(ctypes.create_string_buffer(b"".join(attributes)), c_void_p)  # which `config` keeps alive
    return _Config((blocks, 1, 1), (launch.threads, 1, 1), launch.shared_bytes, None, array, len(attributes))
