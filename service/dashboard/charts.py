"""A chart as data, which static/charts.js draws."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from pydantic import BaseModel


class Point(NamedTuple):
    x: float
    y: float
    note: str = ""  # shown on hover
    url: str = ""


class Series(BaseModel):
    """Each series of a chart gets its own marker or dashes as well as a colour. A rule is level with its one point,
    and each two points of `bars` are the ends of one.
    """

    label: str
    style: Literal["points", "steps", "line", "rule", "bars"]
    points: Sequence[Point]
    tone: Literal["win", "loss", "ink", "muted"] | None = None


class Axis(BaseModel):
    label: str
    log: Literal[2, 10] | None = None


class Chart(BaseModel):
    summary: str  # for those who cannot see it
    x: Axis
    y: Axis
    series: Sequence[Series]
