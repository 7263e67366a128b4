"""Checks a call, picks and loads its kernel, and prepares its launches: once for each form that its arrays take."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from math import prod
from typing import NamedTuple, NoReturn

from gemmsmith.intrins.arch import KIB, compatible_archs
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.manifest.kernel import Entry, Kernel, choose
from gemmsmith.tuner.runtime import driver
from gemmsmith.tuner.runtime.arrays import View
from gemmsmith.tuner.runtime.launcher import Launcher
from gemmsmith.tuner.runtime.prepared import Inputs, Run
from gemmsmith.tuner.runtime.signature import (
    Expected,
    Keywords,
    Signatures,
    check_all,
    packed_operands,
    workspace_signature,
)
from gemmsmith.tuner.workload.arguments import EXTRAS, arguments_of, distinct_pairs, output_arguments

REMEMBERED_FORMS = 4096
PackedForm = tuple[int, *tuple[str, ...]] | None  # the first packed operand's rows, and each one's format

_ABSENT = {extra.name: 0 for extra in EXTRAS if not extra.needed}
# Graphs may hold a kernel for as long as the process lives, so none is unloaded, and each is loaded once.
_launchers: dict[tuple[str, int], Launcher] = {}
_log = logging.getLogger(__name__)


class Call(NamedTuple):
    """`run` takes the stream, `m`, alpha, beta, the epilogue's numbers and each array's address.

    Then it takes those of `missing_outputs`, which go by keyword, and of a workspace.
    """

    run: Run
    m: int
    device: int
    missing_outputs: dict[str, Expected]
    missing_workspace_bytes: int


class Calls:
    """Those of one function."""

    def __init__(self, name: str, entries: Sequence[Entry]) -> None:
        self.name, self.entries = name, sorted(entries, key=lambda entry: entry.max_m)
        self.workload = self.entries[0].kernel.manifest.workload
        self.packed_operands = packed_operands(self.workload)
        self.outputs = [argument.keyword for argument in output_arguments(self.workload)]
        self._buffers = {argument.keyword: argument.name for argument in arguments_of(self.workload)}
        self._buffers["workspace"] = "workspace"
        self.keywords, self._distinct_pairs = Keywords(self.workload), distinct_pairs(self.workload)
        self._known: dict[object, Call] = {}
        # What one M leaves for the next. Both are by the arrays' names and types, and a run also by its path.
        self._signatures: dict[object, Signatures] = {}
        self._runs: dict[object, Run] = {}

    def __reduce__(self) -> tuple[object, ...]:
        """What has been prepared points into this process."""
        return Calls, (self.name, self.entries)

    def prepared(self, views: Mapping[str, View], packed: PackedForm = None, pdl: bool = True) -> Call:
        """A known form is not checked again: its `run` refuses wrong addresses, and `refuse` then says why."""
        form = (packed, pdl, *views, *[view[1:5] for view in views.values()])
        if not (call := self._known.get(form)):
            if len(self._known) >= REMEMBERED_FORMS:
                self._known.clear()
            call = self._known[form] = self._check(views, packed, pdl)
        return call

    def refuse(self, views: Mapping[str, View], packed: PackedForm = None) -> NoReturn:
        self._check(views, packed, pdl=False)
        for output, other in self._distinct(views):
            if views[output].address == views[other].address:
                if other in self.outputs:
                    raise InvalidInput(output, f"is also the output {other}")
                remedy = "only `c`, or an epilogue's input [m, n] of the same type, may be overwritten"
                raise InvalidInput(output, f"is also an input, {other}, which other tiles still read; {remedy}")
        raise AssertionError("a call that was refused passes every check")

    def signatures(self, views: Mapping[str, View]) -> Signatures:
        if (types := _types_of(views)) not in self._signatures:
            self._signatures[types] = Signatures(self.workload, views)
        return self._signatures[types]

    def launcher(self, device: int, m: int) -> Launcher:
        gpu = driver.gpu(device)
        entry = choose(self.entries, m, gpu.arch, gpu.shared_bytes)
        if not entry:
            raise self._unserved(gpu, m)
        key = entry.kernel.manifest.id, device
        if key not in _launchers:
            _launchers[key] = self._load(entry.kernel, gpu)
        return _launchers[key]

    def _load(self, kernel: Kernel, gpu: driver.Gpu) -> Launcher:
        manifest = kernel.manifest
        if manifest.arch != gpu.arch:
            origin = f"built for {manifest.arch}" + (f" and measured on {manifest.gpu}" if manifest.gpu else "")
            _log.warning("%s runs a kernel %s; tune it on %s (%s) for speed", self.name, origin, gpu.name, gpu.arch)
        with driver.current(gpu.index):
            return Launcher(manifest, kernel.cubin, gpu.index)

    def _unserved(self, gpu: driver.Gpu, m: int) -> InvalidInput:
        archs = {gpu.arch, *compatible_archs(gpu.arch)}
        reach = max((max_m for kernel, max_m in self.entries if kernel.manifest.arch in archs), default=None)
        held = ", ".join(sorted({kernel.manifest.arch for kernel, _ in self.entries}))
        problem = f"{self.name} has kernels for {held}, but {gpu.name} is {gpu.arch}"
        if reach is None:
            return InvalidInput("arch", problem)
        if m > reach:
            return InvalidInput("m", f"{m} is above the {reach} rows that {self.name} serves")
        lack = f"its {gpu.shared_bytes // KIB} KiB of shared memory are too little for the kernel of M = {m}"
        return InvalidInput("arch", f"{problem}, and {lack}; tune for {gpu.arch}")

    def _check(self, views: Mapping[str, View], packed: PackedForm, pdl: bool) -> Call:
        w, device = self.workload, views["a"].device
        m = int(packed[0]) if packed and w.packed_operand == "a" else self._rows(views)
        launcher, signature = self.launcher(device, m), self.signatures(views).at(m, views)
        manifest, needed = launcher.manifest, launcher.manifest.workspace_bytes(m) if m else 0
        missing = {name: signature.pop(name) for name in self.outputs if name not in views}
        for name, given in zip(self.packed_operands, packed[1:] if packed else (), strict=False):
            pack, pack_format = manifest.packs[name]
            if given != pack_format:
                raise InvalidInput(name, f"has pack_format {given}, but the kernel takes {pack_format}")
            signature[name] = Expected(("uint8",), (pack.bytes(m),), (1,), 16)
        if "workspace" in views:
            signature["workspace"] = workspace_signature(views["workspace"], needed)
        check_all(signature, views, device)

        launches, missing_bytes = manifest.path(m).launches if m else (), 0 if "workspace" in views else needed
        empty = [name for name, view in views.items() if 0 in view.shape]
        key = (_types_of(views), launcher, id(launches), pdl, not m, not missing_bytes, *empty)
        if not (run := self._runs.get(key)):
            expected = {name: signature[name] for name in views}
            inputs = self._inputs(expected, [*missing, *["workspace"] * bool(missing_bytes)], launches_any=m > 0)
            with driver.current(device):
                run = self._runs[key] = launcher.prepare(launches, inputs, pdl)
        return Call(run, m, device, missing, missing_bytes)

    def _inputs(self, given: Mapping[str, Expected], missing: Sequence[str], *, launches_any: bool) -> Inputs:
        buffers = {self._buffers[name]: expected for name, expected in given.items()}
        scalars = ["alpha", "beta", *self.workload.epilogue_graph.number_slots.values()]
        distinct = self._distinct(given) if launches_any else []
        return Inputs(
            names=[*scalars, *buffers, *map(self._buffers.__getitem__, missing)],
            fixed=_ABSENT | {"workspace": 0, "types": sum(buffer.type_bit for buffer in buffers.values())},
            alignments={name: buffer.alignment for name, buffer in buffers.items() if prod(buffer.shape)},
            distinct=[(self._buffers[one], self._buffers[other]) for one, other in distinct],
        )

    def _distinct(self, keywords: Iterable[str]) -> list[tuple[str, str]]:
        """Each output that is given, with each array that it must not be."""
        given = {self._buffers[name]: name for name in keywords}
        return [(given[one], given[other]) for one, other in self._distinct_pairs if {one, other} <= {*given}]

    def _rows(self, views: Mapping[str, View]) -> int:
        shape, a = views["a"].shape, self.workload.operand("a")
        if len(shape) < 2:
            raise InvalidInput("a", f"has shape {shape}, but should be a matrix [m, k]")
        if a.runs_along_m and a.bits == 4:  # two rows to a byte, so only `out` can tell an odd M
            return views["out"].shape[-2] if "out" in views and len(views["out"].shape) > 1 else 2 * shape[-2]
        return shape[-2]


def _types_of(views: Mapping[str, View]) -> tuple[str, ...]:
    return (*views, *[view.dtype for view in views.values()])
