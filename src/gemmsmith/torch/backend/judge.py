"""Whether a fusion is kept: it has to agree with the nodes that it replaces, and to beat Inductor's code for them."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import geometric_mean

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from gemmsmith.torch.backend.builder import Builder
from gemmsmith.torch.backend.comparison import compare
from gemmsmith.torch.backend.fusions import Fusion
from gemmsmith.torch.backend.nodes import Node, Unsupported, example, size_of
from gemmsmith.torch.backend.subgraphs import Subgraphs, extract
from gemmsmith.torch.backend.symbols import Values, evaluated
from gemmsmith.torch.operators.policy import LARGE_M
from gemmsmith.torch.operators.registry import Tensor
from gemmsmith.torch.races import recorded_speedups
from gemmsmith.tuner.manifest.kernel import choose
from gemmsmith.tuner.runtime import driver
from gemmsmith.tuner.runtime.arrays import TORCH
from gemmsmith.tuner.runtime.function import Function, calls_of, spans_of
from gemmsmith.tuner.runtime.inductor_internals import is_autotuning
from gemmsmith.tuner.workload.fields import digest

Race = Callable[[Subgraphs, Sequence[Tensor]], float]
Speedups = dict[int, float]  # over Inductor, by M

_WORST = 0.9  # with a dynamic M, a fusion may lose this much at one M if it wins on the whole
_RACED = (8, 100, 700, 4000)  # about these values of a dynamic M
_SMALL_M = 16  # a kernel for this many rows has the smallest tiles
_log = logging.getLogger("gemmsmith.torch")


class NotTuned(Unsupported):
    """No smaller fusion would do better."""


@dataclass
class Judge:
    builder: Builder
    race: Race
    folder: Path | None  # which keeps the races
    known: Mapping[Node, Tensor]  # the graph's inputs in the call that is being compiled
    _verdicts: dict[str, float | str] = field(default_factory=dict)  # by pattern: a speedup, or why there is none

    def speedups(self, fusion: Fusion, function: Function, replacements: Mapping[Node, Node]) -> Speedups:
        """Raises Unsupported for a fusion that is not to be kept."""
        rows, speedups = size_of(fusion.gemm.rows), Speedups()
        for values in self._cases(fusion, function):
            m = evaluated(rows, values)
            speedups[m] = self._speedup(fusion, function, replacements, values, m)
            if speedups[m] < _WORST:
                break
        if min(speedups.values()) < _WORST or geometric_mean(speedups.values()) <= 1:
            raise Unsupported(f"Inductor was faster: our speedup is {in_words(speedups)}")
        return speedups

    def _cases(self, fusion: Fusion, function: Function) -> list[Values]:
        """The values of the symbols to race at. A graph that could meet an M far from those tuned gets a guard."""
        rows, symbols = fusion.gemm.rows, self.builder.symbols
        if isinstance(size_of(rows), int):
            return [symbols.hints]
        tuned = [entry.kernel.manifest.workload.m for entry in calls_of(function).entries]
        tuned += (end for span in spans_of(function) for end in (span.min_m, span.max_m))
        low, high = min(tuned), max(tuned)
        holds = bool if symbols.is_unbounded(size_of(rows)) else statically_known_true
        if (high < LARGE_M and not holds(rows <= high)) or (low > _SMALL_M and not holds(rows >= low // 2)):
            raise NotTuned("its M is not among those that were tuned")
        wanted = sorted({min(max(m, low), high) for m in _RACED})
        return [symbols.giving(size_of(rows), m) for m in wanted]

    def _speedup(
        self, fusion: Fusion, function: Function, replacements: Mapping[Node, Node], values: Values, m: int
    ) -> float:
        raced = extract(fusion, replacements, self.builder, values, raced=True)
        if (pattern := f"{raced.device}\n{raced.pattern}\n{raced.ours}") not in self._verdicts:
            try:
                alone = extract(fusion, replacements, self.builder, values, raced=False)
                compare(alone, alone.inputs(self.known), fusion.workload)
                self._verdicts[pattern] = self._raced(fusion, function, raced, m)
            except Exception as error:  # of a kernel, of Inductor, or for lack of memory
                self._verdicts[pattern] = reason_of(error)
        if isinstance(verdict := self._verdicts[pattern], str):
            raise Unsupported(verdict)
        return verdict

    def _raced(self, fusion: Fusion, function: Function, subgraphs: Subgraphs, m: int) -> float:
        def run(sizes: object) -> Speedups:
            return {m: self.race(subgraphs, subgraphs.inputs(self.known))}

        if not self.folder:
            return run([m])[m]
        gpu = driver.gpu(TORCH.device("a", example(fusion.gemm.a)))
        entry = choose(calls_of(function).entries, m, gpu.arch, gpu.shared_bytes)
        of = {
            "kernel": entry.kernel.manifest.id if entry else "",
            "gpu": gpu.name,
            "versions": f"PyTorch {torch.__version__}",
            "rival": digest([subgraphs.pattern, is_autotuning()]),
        }
        return recorded_speedups(self.folder, of, [m], run, _log)[m]


def reason_of(error: Exception) -> str:
    if isinstance(error, Unsupported):
        return str(error)
    _log.debug("gemmsmith leaves a GEMM to Inductor", exc_info=error)
    return f"it could not be checked: {type(error).__name__}: {error}".splitlines()[0]


def in_words(speedups: Speedups) -> str:
    return ", ".join(f"{speedup:.2f}× at M = {m}" for m, speedup in speedups.items())
