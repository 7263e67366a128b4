"""Spans: what a function knows of its speed. An M that lies in none was never raced."""

from collections.abc import Iterable, Sequence

from pydantic import BaseModel, ConfigDict, Field


class Span(BaseModel):
    """Values of M that one kernel serves, with the worst of its races against the baseline there."""

    model_config = ConfigDict(frozen=True)

    arch: str
    min_m: int = Field(ge=1)
    max_m: int
    kernel_id: str
    speedup: float | None = Field(gt=0, allow_inf_nan=False, description="Null if the work has no baseline")

    @property
    def lost(self) -> bool:
        return self.speedup is not None and self.speedup < 1

    @property
    def label(self) -> str:
        return label_of(self.min_m, self.max_m)


def label_of(min_m: int, max_m: int) -> str:
    return str(min_m) if min_m == max_m else f"{min_m}..{max_m}"


def joined(spans: Iterable[Span]) -> list[Span]:
    """Makes one of neighbours that have the same kernel, and both won or both lost."""
    result: list[Span] = []
    for span in spans:
        if result and (result[-1].kernel_id, result[-1].lost) == (span.kernel_id, span.lost):
            worst = min(filter(None, (result[-1].speedup, span.speedup)), default=None)
            result[-1] = result[-1].model_copy(update={"max_m": span.max_m, "speedup": worst})
        else:
            result.append(span)
    return result


def between(spans: Sequence[Span], above: int, up_to: int) -> list[Span]:
    """Those from one tuned M to the next. No span crosses a tuned M."""
    return [span for span in spans if above < span.max_m <= up_to]
