"""One set of inputs with its reference, against which a kernel is judged."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from gemmsmith.intrins.dtype import DTYPES
from gemmsmith.tuner.measure.finishing import along_axes
from gemmsmith.tuner.measure.harness import POISON, Buffer, DeviceMatrix, Harness
from gemmsmith.tuner.measure.input_cache import InputCache, Setting
from gemmsmith.tuner.measure.inputs import further_outputs
from gemmsmith.tuner.measure.projections import slices_of
from gemmsmith.tuner.measure.reference import Reference
from gemmsmith.tuner.runtime.launcher import Launcher
from gemmsmith.tuner.workload.arguments import Argument, epilogue_arguments, projection_names
from gemmsmith.tuner.workload.fields import Workload


def settings_for(workload: Workload) -> tuple[Setting, Setting]:
    """Integer results are exact on any input. For floats only small integers are, and random inputs check rounding.

    A layer of experts rounds between its GEMMs, so no input is exact.
    """
    if DTYPES[workload.out_dtype].integer:
        return ("random", "even"), ("extreme", "even")
    return ("random" if workload.top_k else "exact", "wild"), ("random", "skewed")


def _calming(w: Workload, *, exact: bool) -> float:
    """A power of two that brings the sums near 1, where a user's functions are neither flat nor overflowing."""
    if not w.epilogue or w.top_k:
        return 1
    widened = DTYPES[w.a_dtype].integer and w.scale == "none" and not exact
    return 2.0 ** -(5 if exact else w.k.bit_length() // 2 + widened * (2 * DTYPES[w.a_dtype].bits - 4))


@dataclass(frozen=True)
class Call:
    arguments: dict[str, Any]
    buffers: dict[str, Buffer]  # which the arguments point into
    output: Buffer  # D; or where projections' outputs are put side by side, to be judged


class Case:
    def __init__(
        self,
        harness: Harness,
        workload: Workload,
        setting: Setting,
        cache: InputCache | None = None,
        *,
        skewed: bool = True,
    ) -> None:
        self.cache = cache or InputCache(harness)
        self._harness, self.workload, (kind, routing) = harness, workload, setting
        self._name = f"{kind} inputs" + f", routed as `{routing}`," * (workload.groups > 1)
        integer, exact = DTYPES[workload.out_dtype].integer, kind == "exact"
        self._alpha, self._beta = (1.0, 1.0) if integer else (2.0, -1.0) if exact else (0.75, 0.5)
        self._alpha *= _calming(workload, exact=exact)
        self.inputs = self.cache.inputs(workload, kind, skewed=skewed, routing=routing)
        cached = partial(self.cache.product, workload, setting)
        self._reference = Reference(harness, self.inputs, self._alpha, cached, exact=exact or integer)
        self.checksum = 0  # of the last outputs judged
        self.judged: set[str] = set()  # the outputs of which some value has had a defined truth

    def fault(
        self, launcher: Launcher, *, in_place: tuple[str, str] | None = None, without_c: bool = False
    ) -> str | None:
        """Runs the kernel, and says what was wrong.

        `in_place` passes an output as an input too. `without_c` passes beta = 0, and no C.
        """
        call = self.call(launcher)
        if in_place:
            output, given = in_place
            self._harness.copy(call.arguments[output], call.arguments[given], self.inputs.buffers[given].size)
            call.arguments[given] = call.arguments[output]
        if without_c:
            call.arguments.update(c=0, beta=0.0)
        launcher.run(self.workload.m, call.arguments, self._harness.stream)
        return self.judge(call)

    def call(self, launcher: Launcher | None = None) -> Call:
        """The arguments for one run, with a D and a workspace of its own. `launcher` packs, and sizes the workspace."""
        w, d = self.workload, self.workload.operand("d")
        buffers = self.inputs.arguments(launcher) if launcher else dict(self.inputs.buffers)
        buffers["d"] = self.inputs.allocate(d.total_bytes, d.promised_bytes)
        buffers["workspace"] = self.inputs.allocate(launcher.manifest.workspace_bytes(w.m) if launcher else 0, 16)
        output = buffers["d"]
        buffers |= self._projections_inputs | further_outputs(self.inputs)
        buffers |= {name: Buffer(self._harness, part.size) for name, part in slices_of(w).items() if part.whole == "d"}
        scalars = {"alpha": self._alpha, "beta": self._beta if w.add_c else 0.0, "types": self.inputs.types}
        scalars |= self.inputs.numbers
        return Call({name: buffer.address for name, buffer in buffers.items()} | scalars, buffers, output)

    def judge(self, call: Call) -> str | None:
        """Says what was wrong with a call that has run, and leaves its D and workspace poisoned for another run."""
        w, output, workspace = self.workload, call.output, call.buffers["workspace"]
        self._harness.set_bytes(workspace.address, POISON, workspace.size)
        guarded = [output, workspace, *(self._join_outputs(call) if w.separate_outputs else ())]
        finishing, where = self._reference.finishing, f"on {self._name} at M = {w.m}"
        further = {argument.tensor: argument for argument in epilogue_arguments(finishing.epilogue) if argument.output}
        words = *finishing.d.words, *finishing.words(call.arguments["beta"])
        self.checksum, faults = 0, []
        for root, (tensor, _) in enumerate(finishing.epilogue.stores, len(finishing.across)):
            if argument := further.get(tensor):
                matrix, own = self._matrix_of(argument), [call.buffers[argument.name]]
            else:
                matrix, own = DeviceMatrix.of(w.operand("d")), guarded
            matrix = replace(matrix, address=own[0].address).with_rows(finishing.rows)
            found = self._harness.compare(finishing.epilogue, matrix, (*words, root, tensor.columns.divisor), own)
            self.checksum ^= found.checksum
            self.judged |= {tensor.name} if found.judged else set()
            name, place = tensor.name if argument else "D", [found.batch] * (w.batch > 1) + [found.row, found.column]
            if found.wrong:
                faults.append(
                    f"{found.wrong} outputs are wrong {where}: {name}{place} is {found.got:.9g}, not {found.wanted:.9g}"
                )
            elif found.stray:
                faults.append(f"wrote outside {name} or its workspace {where}")
        return next(iter(faults), None)

    def _matrix_of(self, argument: Argument) -> DeviceMatrix:
        assert argument.tensor
        return along_axes(DeviceMatrix.lying(argument.array(self.workload)), argument.tensor, self.workload)

    @cached_property
    def _projections_inputs(self) -> dict[str, Buffer]:
        """A copy of each one's B and bias, between guard bands, with the last allocated first."""
        copies = {}
        for name, part in reversed(slices_of(self.workload).items()):
            if whole := self.inputs.buffers.get(part.whole):
                copies[name] = Buffer(self._harness, part.size, skew=whole.address % 32)
                self._harness.copy(copies[name].address, whole.address + part.offset, part.size)
        return copies

    def _join_outputs(self, call: Call) -> list[Buffer]:
        """Moves each projection's D into `call.output`, and returns their buffers, poisoned again."""
        w, size = self.workload, self.workload.operand("d").bits // 8
        buffers = [call.buffers[name] for name in projection_names("d", len(w.projections))]
        for buffer, columns in zip(buffers, w.projections, strict=True):
            corner = call.output.address + columns.start * size
            self._harness.copy_rows(corner, w.n * size, buffer.address, len(columns) * size, w.m)
            self._harness.set_bytes(buffer.address, POISON, buffer.size)
        return buffers
