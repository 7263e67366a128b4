"""The chart of a benchmark: a bar for each row, from 1×, so that a loss shows as plainly as a win."""

from collections.abc import Sequence
from html import escape
from math import log

from gemmsmith.tuner.bench.rows import Row, summary

WIDTH, LEFT, RIGHT, TOP, PITCH = 900, 330, 60, 84, 17
_TICKS = (0.1, 0.25, 0.5, 0.75, 1, 1.25, 1.5, 2, 3, 4, 6, 10)
_STYLE = "text{font:12px sans-serif;fill:#222}.end{text-anchor:end}.mid{text-anchor:middle}"


def speedup_chart(rows: Sequence[Row]) -> str:
    """SVG. The scale is logarithmic."""
    drawn = [(row, row.speedup, row.spaced_speedup) for row in rows if row.speedup and row.spaced_speedup]
    values = [0.9, 1.1, *(value for _, *both in drawn for value in both)]
    low, high, bottom = min(values) / 1.03, max(values), TOP + PITCH * len(drawn)

    def x(speedup: float) -> float:
        return round(LEFT + (WIDTH - LEFT - RIGHT) * log(speedup / low) / log(high / low), 1)

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 12}"><style>{_STYLE}</style>',
        '<rect width="100%" height="100%" fill="#fff"/>',
        f'<text x="12" y="22" style="font-weight:bold">Speedup over tuned cuBLASLt on {escape(rows[0].gpu)}</text>',
        f'<text x="12" y="39">{escape(summary(rows))}.</text>',
        '<text x="12" y="56">Bars: launches back to back. Circles: with a small kernel between launches.</text>',
    ]
    for tick in (tick for tick in _TICKS if low <= tick <= high):
        parts.append(f'<path d="M{x(tick)} {TOP - 4}V{bottom}" stroke="{"#222" if tick == 1 else "#ddd"}"/>')
        parts.append(f'<text class="mid" x="{x(tick)}" y="{TOP - 8}">{tick:g}×</text>')
    for index, (row, speedup, spaced) in enumerate(drawn):
        y, (left, right) = TOP + PITCH * index, sorted((x(1), x(speedup)))
        colour = "#2a6fb0" if speedup >= 1 else "#d1600a"
        parts += [
            f'<text class="end" x="{LEFT - 8}" y="{y + 12}">{escape(row.name)}  {row.m}×{row.n}×{row.k}</text>',
            f'<rect x="{left}" y="{y + 2}" width="{max(1, right - left):.1f}" height="12" fill="{colour}"/>',
            f'<circle cx="{x(spaced)}" cy="{y + 8}" r="3" fill="#fff" stroke="#222"/>',
            f'<text x="{max(right, x(spaced)) + 7:.1f}" y="{y + 12}">{speedup:.2f}×</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])
