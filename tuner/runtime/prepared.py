"""The launches of one path, as a function that patches their parameter blocks and calls the driver.

A loop over a launch's words would take longer than the driver does, so the function is written out. A launch's
statements read like these:

    pointers[0] = maps[a]
    integers[3] = workspace + offset
    doubles[7] = alpha
    config.stream = stream
    if result := launch(config, function, pointers, None): raise failure(result)

M is an input, since a server meets a new one at nearly every prefill. What depends on it is patched when it changes.
"""

import ctypes
import struct
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from ctypes import byref, c_uint, c_uint64, c_void_p
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from cuda.bindings import driver as cu

from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.manifest.format import DOUBLES, Launch, TensorMap, Word
from gemmsmith.tuner.runtime import capture, driver, tensor_maps
from gemmsmith.tuner.runtime.closures import closure
from gemmsmith.tuner.runtime.tensor_maps import Encoder, Pointers, Slots

Run = Callable[..., bool]  # takes a stream, M and each input; False if it refused their addresses, and did nothing

_MOST_BLOCKS = 2**31 - 1
_REMEMBERED_M = 4096
_ATTRIBUTE = struct.Struct("i4x3I52x")  # a CUlaunchAttribute whose value is up to three integers
# The driver has copied the parameters when it returns, so the lock need last no longer.
_SOURCE = """
def run({parameters}):
    nonlocal {variables}
    if {refused}:
        return False
    with lock:
        get_context(context_pointer)
        if context.value == primary:
            if m != latest_m:
                {targets}, = values_at[m]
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

    def prepare(self, launches: Sequence[Launch], inputs: Inputs, overlap: bool) -> Run:
        """Needs the device's context to be current, as the result does not."""
        code, configs = _Code(self._shared, inputs), [_configure(launch, overlap) for launch in launches]
        if overlap and launches:
            code.add("end = stream and capture_end(stream)")  # the default stream cannot be captured
            first, count = code.name(configs[0]), code.name(configs[0].attributes_count)
            code.add(f"{first}.attributes_count = {count} - (end not in ours)")
        for launch, config in zip(launches, configs, strict=True):
            self._write(code, launch, config)
        if overlap and launches:
            code.add("if end: ours[1] = capture_end(stream)")
        return code.function()

    def _write(self, code: "_Code", launch: Launch, config: _Config) -> None:
        words = (ctypes.c_int64 * len(launch.words))(*(code.offset(word)(0) for word in launch.words))
        pointers = (c_uint64 * (len(launch.tensor_maps) + 1))(
            *[tensor_maps.UNUSED] * len(launch.tensor_maps), ctypes.addressof(words)
        )
        maps, integers = code.name(pointers), code.name(words)
        doubles = code.name((ctypes.c_double * len(words)).from_buffer(words))
        code.follow_m(f"{code.name(config.grid)}[0]", partial(_blocks, launch))
        for index, tensor_map in enumerate(launch.tensor_maps):
            if tensor_map:
                known = self._pointers(code, index, tensor_map)
                code.add(f"{maps}[{index}] = {known}[{code.expression(tensor_map.address)}]")
        for index, word in enumerate(launch.words):
            if code.is_input(word):
                view = doubles if word.scalar in DOUBLES else integers
                code.add(f"{view}[{index}] = {code.expression(word)}")
            elif word.value.terms:
                code.follow_m(f"{integers}[{index}]", code.offset(word))
        arguments = ", ".join(map(code.name, (byref(config), self._functions[launch.function], byref(pointers))))
        code.add(f"{code.name(config)}.stream = stream")
        code.add(f"if result := launch({arguments}, None): raise failure(result)")
        # Only its address is in `pointers`, and a launch whose words are all constant never names it.
        config.words = words

    def _pointers(self, code: "_Code", index: int, tensor_map: TensorMap) -> str:
        """B has one geometry at every M, so its maps outlast a change of M."""
        slots, encoder = self._slots[index], Encoder(tensor_map)
        if encoder.depends_on_m:
            return code.variable(lambda m: Pointers(slots, encoder.geometry(m)))
        return code.name(Pointers(slots, encoder.geometry(0)))


class _Values(dict[int, list[object]]):
    """Of some functions, by M."""

    def __init__(self, functions: Iterable[Callable[[int], object]]) -> None:
        self._functions = list(functions)

    def __missing__(self, m: int) -> list[object]:
        if len(self) >= _REMEMBERED_M:
            self.clear()
        self[m] = values = [function(m) for function in self._functions]
        return values


class _Code:
    """A `Run` as it is written. Its numbers are in its closure, so that kernels of one shape share compiled code."""

    def __init__(self, shared: Mapping[str, Any], inputs: Inputs) -> None:
        self._constants, self._inputs = {**shared, "latest_m": None}, inputs
        self._targets: dict[str, Callable[[int], object]] = {"latest_m": int}  # assigned when M changes
        self._statements: list[str] = []

    def name(self, constant: object) -> str:
        self._constants[name := f"_{len(self._constants)}"] = constant
        return name

    def follow_m(self, target: str, value: Callable[[int], object]) -> None:
        self._targets[target] = value

    def variable(self, value: Callable[[int], object]) -> str:
        self.follow_m(name := self.name(None), value)
        return name

    def add(self, statement: str) -> None:
        self._statements.append(statement)

    def is_input(self, word: Word) -> bool:
        return (word.buffer or word.scalar) in self._inputs.names

    def offset(self, word: Word) -> Callable[[int], int]:
        """All of a word but the input that it adds, as a function of M."""
        source, formula = word.buffer or word.scalar, word.value
        fixed = self._inputs.fixed[source] if source and not self.is_input(word) else 0
        return (lambda m: formula(m) + fixed) if fixed else formula

    def expression(self, word: Word) -> str:
        terms, offset = [str(word.buffer or word.scalar)] if self.is_input(word) else [], self.offset(word)
        if word.value.terms:
            terms.append(self.variable(offset))
        elif offset(0) or not terms:
            terms.append(self.name(offset(0)))
        return " + ".join(terms)

    def function(self) -> Run:
        refusals = [f"{name} & {size - 1}" for name, size in self._inputs.alignments.items() if size > 1]
        refusals += [f"{one} == {other}" for one, other in self._inputs.distinct]
        source = _SOURCE.format(
            parameters=", ".join(["stream", "m", *self._inputs.names]),
            variables=", ".join(filter(str.isidentifier, self._targets)),
            refused=" or ".join(refusals) or "False",
            targets=", ".join(self._targets),
            statements=("\n" + " " * 12).join(self._statements),
        )
        return closure(source, self._constants | {"values_at": _Values(self._targets.values())})


def _blocks(launch: Launch, m: int) -> int:
    if (blocks := launch.blocks(m)) > _MOST_BLOCKS:
        raise InvalidInput("m", f"{m} rows need more blocks than one launch may have")
    return blocks


def _configure(launch: Launch, overlap: bool) -> _Config:
    """All but the number of blocks."""
    ids, attributes = cu.CUlaunchAttributeID, []
    if launch.cluster > 1:
        attributes.append(_ATTRIBUTE.pack(ids.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, launch.cluster, 1, 1))
    if overlap:  # last, so that a call can leave it out
        attributes.append(_ATTRIBUTE.pack(ids.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, 1, 0, 0))
    array = ctypes.cast(ctypes.create_string_buffer(b"".join(attributes)), c_void_p)  # which `config` keeps alive
    return _Config((0, 1, 1), (launch.threads, 1, 1), launch.shared_bytes, None, array, len(attributes))
