"""What tuning learns from a GPU, and the interface through which it asks."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from gemmsmith.tuner.manifest.kernel import Kernel
from gemmsmith.tuner.manifest.schedule import Schedule
from gemmsmith.tuner.workload.fields import Workload

Outcome = Literal["ok", "compile_error", "wrong", "crashed", "timeout"]
# Which calls follow a small ordinary kernel. Tuning takes every other one, so that both timings count.
Spacing = Literal["never", "alternately", "always"]
Peers = Callable[..., Mapping[str, Any]]  # run in the child, to add rivals to a race: see `bench.peers`


@dataclass(frozen=True)
class Trial:
    number: int  # from 0, for each workload of a job
    schedule: Schedule
    outcome: Outcome
    time_us: float | None = None
    detail: str = ""  # why it failed
    elapsed_s: float = 0  # since the search began


@dataclass(frozen=True)
class Verdict:
    """`fault` says what was wrong with a kernel's results, and is None if nothing was."""

    fault: str | None
    checks: tuple[str, ...] = ()
    time_us: float | None = None


@dataclass(frozen=True)
class Race:
    """Median times from rounds in shuffled order."""

    times_us: tuple[float, ...]  # of the kernels, in the order given
    baseline_us: float | None = None
    baseline: str | None = None  # what was timed: cuBLASLt, or what stood in
    peers_us: dict[str, float] = field(default_factory=dict)
    contended: bool = False
    routing: str | None = None  # of groups


class BenchmarkRunner(Protocol):
    """One GPU, as the child process sees it. Tests put a stand-in here."""

    def driver(self) -> str: ...

    def anticipate(self, workload: Workload) -> None:
        """Starts, in the background, to compile what verifying its function will need."""

    def prepare(self, workload: Workload) -> None:
        """Makes inputs and references. Raises GemmsmithError if they do not fit."""

    def time_batch(self, kernels: Sequence[Kernel], unchecked: Collection[int]) -> list[Verdict]:
        """Verifies the candidates at those indices, and then times all that are right, the slow ones only roughly."""

    def certify(self, kernel: Kernel) -> Verdict:
        """The further checks of a winner."""

    def race(
        self,
        kernels: Sequence[Kernel],
        rounds: int,
        *,
        baseline: bool = False,
        spacing: Spacing = "never",
        peers: Peers | None = None,
        plain: Kernel | None = None,
        patient: bool = False,
        watched: bool = True,
    ) -> Race:
        """Times kernels, which may have been tuned for another M, on the prepared workload.

        `plain` is the first without its epilogue, for the baseline. `patient` waits to see whether others used the GPU.
        A race that is not `watched` is never called contended.
        """

    def release(self) -> None:
        """Gives back the memory of the inputs, and unloads the kernels that were timed."""
