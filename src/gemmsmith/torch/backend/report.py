"""`tune`'s report for one graph, with the races against Inductor."""

from collections.abc import Sequence
from dataclasses import replace

from gemmsmith.torch.backend.judge import in_words
from gemmsmith.torch.backend.selection import Decision
from gemmsmith.torch.layers.site import Site
from gemmsmith.torch.operators.policy import ALWAYS
from gemmsmith.torch.operators.registry import function_of
from gemmsmith.torch.report import Placement, report_of
from gemmsmith.tuner.runtime.function import calls_of


class _Site(Site):
    policy = ALWAYS  # the race against Inductor has decided, and not that against cuBLASLt


def describe(decisions: Sequence[Decision]) -> str:
    placements = list(map(_placement, decisions))
    wins = (
        f"{placement.site.label} over Inductor's code: {in_words(decision.speedups)}"
        for placement, decision in zip(placements, decisions, strict=True)
        if decision.fusion
    )
    return "\n".join([str(report_of(placements)), *dict.fromkeys(wins)])


def _placement(decision: Decision) -> Placement:
    """It has the reason for the largest fusion that was refused."""
    path, weights, key = decision.layer
    function = decision.function if decision.fusion else function_of(key) if key else None
    reason = decision.refusals[0] if decision.refusals else "nothing reads its result"
    if not function:
        return Placement(site := _Site(path, None, weights), site, None, reason)
    site = _Site(path, None, weights, calls_of(function).workload.fields())
    return Placement(site, site, function, "", replace(site, obstacle=reason) if decision.refusals else None)
