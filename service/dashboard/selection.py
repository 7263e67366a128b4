"""Which kernels a search and its filters select, and in what order."""

import re
from typing import Any, Literal

from pydantic import BaseModel
from sqlalchemy import ColumnElement, Select, and_, exists, or_, select

from gemmsmith.intrins.dtype import TYPES
from gemmsmith.service.dashboard import results
from gemmsmith.service.dashboard.pages import Filter, PageNumber
from gemmsmith.service.tables import JobRow, KernelRow, MeasurementRow
from gemmsmith.tuner.source import generator_version

_ORDERS: dict[str, tuple[ColumnElement[Any], ...]] = {
    "newest": (KernelRow.created_at.desc(), KernelRow.id.desc()),
    "wins": (MeasurementRow.speedup.desc(), MeasurementRow.kernel_id.desc()),
    "losses": (MeasurementRow.speedup.asc(), MeasurementRow.kernel_id.asc()),
}


class Selection(BaseModel):
    """The query of the kernels page. An empty value selects everything."""

    q: Filter = ""
    function: Filter = ""
    dtype: Filter = ""
    arch: Filter = ""
    gpu: Filter = ""
    status: Literal["", "best", "verified", "draft", "stale", "revoked"] = ""
    outcome: Literal["", "win", "loss"] = ""
    sort: Literal["newest", "wins", "losses"] = "newest"
    page: PageNumber = 1

    def query(self) -> Select[str, str]:
        """Gives keys for `results.load`."""
        of_kernel, of_measurement = self._of_kernel(), self._of_measurement()
        if self.sort == "newest":
            query = results.keys().where(*of_kernel)
        else:
            query = select(MeasurementRow.kernel_id, MeasurementRow.gpu).where(MeasurementRow.speedup.is_not(None))
            if of_kernel:
                query = query.where(MeasurementRow.kernel_id.in_(select(KernelRow.id).where(*of_kernel)))
        return query.where(*of_measurement).order_by(*_ORDERS[self.sort], MeasurementRow.gpu)

    def _of_kernel(self) -> list[ColumnElement[bool]]:
        k = KernelRow
        words = re.sub(r"(?<=\d)\s*[xX×]\s*(?=\d)", "x", self.q).split()
        conditions = (
            (self.function, k.function_id == self.function),
            (self.dtype, or_(k.a_dtype == self.dtype, k.b_dtype == self.dtype)),
            (self.arch, k.arch == self.arch),
            (self.status in ("verified", "draft"), k.revoked_at.is_(None)),
            (self.status == "revoked", k.revoked_at.is_not(None)),
            (self.status == "stale", k.generator != generator_version()),
        )
        return [*map(_matching, words), *(condition for wanted, condition in conditions if wanted)]

    def _of_measurement(self) -> list[ColumnElement[bool]]:
        m = MeasurementRow
        conditions = (
            (self.gpu, m.gpu == self.gpu),
            (self.status == "best", exists().where(results.IS_BEST)),
            (self.status == "verified", m.gpu.is_not(None)),
            (self.status == "draft", m.gpu.is_(None)),
            (self.outcome == "win", m.speedup >= 1),
            (self.outcome == "loss", m.speedup < 1),
        )
        return [condition for wanted, condition in conditions if wanted]


def _matching(word: str) -> ColumnElement[bool]:
    """A word is part of a job's name, or else a shape, a size, a type, or the start of an id or an intrinsic."""
    k, lower = KernelRow, word.lower()
    named = select(JobRow.function_id).where(JobRow.name.icontains(word, autoescape=True))
    meanings: list[ColumnElement[bool]] = [k.function_id.in_(named)]
    if re.fullmatch(r"\d{1,10}(x\d{1,10}){1,2}", word):
        sizes = zip((k.k, k.n, k.m), reversed(word.split("x")), strict=False)
        meanings.append(and_(*(column == int(size) for column, size in sizes)))
    elif re.fullmatch(r"\d{1,7}", word):
        meanings += [column == int(word) for column in (k.m, k.n, k.k)]
    elif lower in TYPES:
        meanings += [k.a_dtype == lower, k.b_dtype == lower]
    else:
        meanings += [column.startswith(lower, autoescape=True) for column in (k.id, k.intrinsic)]
    return or_(*meanings)
