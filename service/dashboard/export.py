"""Kernels as CSV."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from gemmsmith.service.kernels import results
from gemmsmith.service.store.database import Database
from gemmsmith.tuner.workload.fields import Workload

_FIGURES = ("id", "arch", "gpu", "status", "stale", "best", "time_us", "baseline", "baseline_us", "speedup")
_MARKS = ("contended", "revoked_reason")
_CHUNK = 500


def lines(database: Database, keys: Sequence[Sequence[Any]]) -> Iterator[str]:
    """Holds no transaction while it waits for a slow reader."""
    yield _encoded([["name", *Workload.model_fields, *_FIGURES, "faster", "intrinsic", "schedule", *_MARKS]])
    for start in range(0, len(keys), _CHUNK):
        with database.transaction() as session:
            chunk = results.load(session, keys[start : start + _CHUNK])
        yield _encoded(map(_row, chunk))


def _row(result: results.Result) -> list[object]:
    faster = result.speedup and (result.baseline if result.speedup < 1 else "gemmsmith")
    figures, marks = ([getattr(result, name) for name in names] for names in (_FIGURES, _MARKS))
    schedule = [result.schedule.intrinsic, result.schedule.describe()]
    return [result.name, *result.workload.model_dump().values(), *figures, faster, *schedule, *marks]


def _encoded(rows: Iterable[Sequence[object]]) -> str:
    """Text is always quoted, so that a spreadsheet that splits at semicolons starts no cell within it."""
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_inert, row) for row in rows)
    return text.getvalue()


def _inert(cell: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
