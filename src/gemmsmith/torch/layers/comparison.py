"""Runs a stock module beside the arithmetic that is to replace it. Names and source can mislead, but results cannot.

A kernel is verified against its workload when it is tuned. What is checked here is that the workload is the module.
"""

import warnings
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch

from gemmsmith.models.sources.replica import Module, Path
from gemmsmith.torch.layers.settings import fingerprint
from gemmsmith.torch.operators.registry import Tensor

TOLERANCE = 1e-3  # far above the rounding of f32, in which both sides run, and below that of bf16
_SCALES = (0.1, 3, 1000)  # of an input's rows: small ones show a norm's epsilon or a bias, and large ones a clamp

Trial = Callable[[set[Path]], float]  # runs a replica that records into the set, and gives the two sides' distance


class Verdict(NamedTuple):
    obstacle: str | None
    reads: set[Path]


class Comparisons:
    """Runs a trial once for each kind of module and settings."""

    def __init__(self) -> None:
        self._known: dict[tuple[type, Hashable], list[tuple[list[object], Verdict]]] = {}

    def verdict(self, module: Module, kind: Hashable, trial: Trial) -> Verdict:
        known = self._known.setdefault((type(module), kind), [])
        for settings, verdict in known:
            if fingerprint(module, verdict.reads) == settings:
                return verdict
        verdict = _tried(type(module).__name__, trial)
        known.append((fingerprint(module, verdict.reads), verdict))
        return verdict


def sample(width: int) -> Tensor:
    """An input, with a row of each scale."""
    return torch.randn(len(_SCALES), width, dtype=torch.float32) * torch.tensor(_SCALES, dtype=torch.float32)[:, None]


def worst_row(found: Tensor, expected: Tensor) -> float:
    """The greatest relative distance between two rows."""
    if found.shape != expected.shape or found.dtype != expected.dtype:
        return float("inf")
    if torch.equal(found, expected):
        return 0
    found, expected = found.double(), expected.double()
    return float(((found - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)).max())


def _tried(name: str, trial: Trial) -> Verdict:
    reads: set[Path] = set()
    try:
        with warnings.catch_warnings(action="ignore"):
            distance = trial(reads)
    except Exception as error:  # of any code that the model has
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        return Verdict(f"{name} could not be checked, since a copy of it failed on the CPU with {cause}", reads)
    if distance <= TOLERANCE:
        return Verdict(None, reads)
    return Verdict(
        f"{name} computes something else than the kernel: on a test input they differ by {distance:.2g}", reads
    )
