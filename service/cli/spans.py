"""Tells people where a function wins, and what to do where it loses."""

from collections.abc import Collection, Iterable, Sequence

from gemmsmith.service.cli.output import figure, print_table
from gemmsmith.service.console import errors
from gemmsmith.tuner.manifest.span import Span
from gemmsmith.tuner.workload.spec import LADDER


def print_spans(functions: Iterable[tuple[str, Sequence[Span]]]) -> None:
    rows = [
        [name, span.arch, span.label, verdict(span.speedup), span.kernel_id]
        for name, spans in functions
        for span in spans
    ]
    if rows:
        print()
        print_table(("name", "arch", "span of M", "worst speedup", "served by"), rows)


def verdict(speedup: float | None) -> str:
    return figure(speedup, "{:.2f}×") + (" (cuBLASLt is faster)" if speedup and speedup < 1 else "")


def name_losses(name: str, spans: Sequence[Span], tuned: Collection[int]) -> None:
    for span in spans:
        if span.lost:
            values = ",".join(map(str, _worth_adding(span, tuned)))
            remedy = f"add M = {values}" if values else "--retune with more --trials may help"
            errors.print(f"{name} loses to cuBLASLt at M = {span.label} on {span.arch} ({span.speedup:.3f}×); {remedy}")


def _worth_adding(span: Span, tuned: Collection[int]) -> list[int]:
    """The standard values of M in the span or, if they are all tuned already, its middle."""
    untuned = [m for m in LADDER if span.min_m <= m <= span.max_m and m not in tuned]
    return untuned or [m for m in [(span.min_m + span.max_m) // 2] if m not in tuned]
