"""Results, which go to standard output. Users' text is never taken for markup."""

import io
import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table


def write_utf8() -> None:
    """Whatever the locale, since what `import` prints is a workload file."""
    for stream, undecodable in ((sys.stdout, "surrogateescape"), (sys.stderr, "backslashreplace")):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors=undecodable)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*row)
    Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 400).print(table)


def figure(value: float | None, pattern: str = "{:.1f}") -> str:
    return "–" if value is None else pattern.format(value)
