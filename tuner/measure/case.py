"""One set of inputs with its true product, against which a kernel is judged."""

from dataclasses import dataclass, replace
from math import sqrt
from typing import Any

from gemmsmith.intrins.dtype import DTYPES, FP8_TYPES
from gemmsmith.tuner.measure.harness import POISON, Buffer, Harness, Matrix
from gemmsmith.tuner.measure.inputs import Inputs, Kind
from gemmsmith.tuner.runtime.launcher import Launcher
from gemmsmith.tuner.workload.fields import Workload

_ACTIVATIONS = ("none", "relu", "gelu", "gelu_tanh", "silu")


def kinds_for(workload: Workload) -> tuple[Kind, Kind]:
    """Integer results are exact on any input. For floats only small integers are, and random inputs check rounding."""
    return ("random", "extreme") if DTYPES[workload.out_dtype].integer else ("exact", "random")


def sum_error(w: Workload) -> float:
    """What rounding may cost a sum of K products of unit normals: several times what it does, and no more.

    It tells f32 from tf32, and promoted FP8 sums from short ones. Dropped terms are the exact case's to find.
    """
    a, k = DTYPES[w.a_dtype], w.k + 16
    if a.integer:
        return 0
    unit = 2.0**-53 if w.a_dtype == "f64" else 2.0**-24
    if w.accumulate == "fast" and w.a_dtype in ("f16", *FP8_TYPES) and not w.group_size:
        unit = 2.0**-11 if w.a_dtype == "f16" else 2.0**-14
    truncation = 0 if w.a_dtype in ("f32", "f64") or unit == 2.0**-11 else sqrt(k) / 2  # biased, so it adds up
    error = unit * k * (8 + truncation)
    if w.a_dtype == "tf32" or w.group_size:  # the factors themselves are rounded
        error += 2.0**-a.mantissa * 8 * sqrt(k)
    if a.bits == 8:  # within each promoted batch
        error += 2.0**-13 * 48 * sqrt(k)
    return error * (3 if w.group_size else 1)


@dataclass(frozen=True)
class Call:
    arguments: dict[str, Any]
    buffers: dict[str, Buffer]  # which the arguments point into

    @property
    def output(self) -> Buffer:
        return self.buffers["d"]


class Case:
    def __init__(self, harness: Harness, workload: Workload, kind: Kind, *, skewed: bool = True) -> None:
        w = self.workload = workload
        self._harness, self.kind = harness, kind
        self.inputs = inputs = Inputs(harness, w, kind, skewed=skewed)
        a, b = (
            harness.expand(inputs["a"]),
            harness.expand(inputs["b"], inputs["scales"], inputs["zeros"], w.group_size or 1),
        )
        self._product = harness.product(a, b, w.batch, w.m, w.n, w.k)
        self.checksum = 0  # of the last outputs judged

    def fault(self, launcher: Launcher, *, in_place: bool = False, without_c: bool = False) -> str | None:
        """Runs the kernel, and says what was wrong. `in_place` passes D as C; `without_c` passes beta = 0, and no C."""
        call = self.call(launcher)
        if in_place:
            self._harness.copy(call.output.address, call.arguments["c"], self.inputs.buffers["c"].size)
            call.arguments["c"] = call.output.address
        if without_c:
            call.arguments.update(c=0, beta=0.0)
        launcher.run(self.workload.m, call.arguments, self._harness.stream)
        return self.judge(call)

    def call(self, launcher: Launcher | None = None) -> Call:
        """The arguments for one run, with a D and a workspace of its own. `launcher` packs, and sizes the workspace."""
        w, d = self.workload, self.workload.operand("d")
        alpha, beta = (
            (1.0, 1.0) if DTYPES[w.out_dtype].integer else (2.0, -1.0) if self.kind == "exact" else (0.75, 0.5)
        )
        buffers = self.inputs.arguments(launcher) if launcher else dict(self.inputs.buffers)
        buffers["d"] = self.inputs.allocate(d.total_bytes, d.promised_bytes)
        buffers["workspace"] = self.inputs.allocate(launcher.manifest.workspace_bytes(w.m) if launcher else 0, 16)
        addresses = {name: buffer.address for name, buffer in buffers.items()}
        return Call(addresses | {"alpha": alpha, "beta": beta if w.add_c else 0.0}, buffers)

    def judge(self, call: Call) -> str | None:
        """Says what was wrong with a call that has run, and leaves its D and workspace poisoned for another run."""
        w, exact, output, workspace = self.workload, self.kind == "exact", call.output, call.buffers["workspace"]
        a, b, d = DTYPES[w.a_dtype], DTYPES[w.b_dtype], w.operand("d")
        self._harness.set_bytes(workspace.address, POISON, workspace.size)
        sums = Matrix(("s32" if a.signed or b.signed else "u32") if a.integer else "f64", (0, 0, 0), (0, 0, 0))
        operands = (word for name in ("c", "bias", "a_scale", "b_scale") for word in self.inputs[name].words)
        errors = (float(sum_error(w)), 2.0**-53 if w.out_dtype == "f64" else 2.0**-24)
        tolerance = (0.0, 0.0) if exact or DTYPES[w.out_dtype].integer else errors
        words = (
            *sums.words,
            *operands,
            self._product.address,
            _ACTIVATIONS.index(w.activation),
            call.arguments["alpha"],
            call.arguments["beta"],
            *tolerance,
        )
        found = self._harness.compare(replace(Matrix.of(d), address=output.address), words, [output, workspace])
        self.checksum = found.checksum
        where = f"on {self.kind} inputs at M = {w.m}"
        if found.wrong:
            place = [found.batch] * (w.batch > 1) + [found.row, found.column]
            return f"{found.wrong} outputs are wrong {where}: D{place} is {found.got:.9g}, not {found.wanted:.9g}"
        return f"wrote outside D or its workspace {where}" if found.stray else None
