"""Which kernels a search and its filters select, and in what order."""

import operator
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import BaseModel
from sqlalchemy import ColumnElement, Select, asc, desc, exists, func, or_, select, true, tuple_
from sqlalchemy.orm import Mapped, Session

from gemmsmith.service.errors import NotFound
from gemmsmith.service.kernels import results, search_terms
from gemmsmith.service.schemas import Filter
from gemmsmith.service.store.tables import KernelRow, MeasurementRow
from gemmsmith.tuner.codegen.fingerprint import codegen_fingerprint

# Empty for a draft. A test of the bare column would make SQLite start from the measurements, and sort them all.
_gpu = func.coalesce(MeasurementRow.gpu, "")
# Found first, in one pass over the table: reading each row's details through an index is several times as slow.
_CONTENDED = select(MeasurementRow.kernel_id, MeasurementRow.gpu).where(results.IS_CONTENDED).correlate(None)
_FEW = 2000


class Selection(BaseModel):
    """The query of the kernels page. An empty value selects everything."""

    q: Filter = ""
    function: Filter = ""
    dtype: Filter = ""
    arch: Filter = ""
    gpu: Filter = ""
    status: Literal["", "best", "unpinned", "pinned", "verified", "draft", "stale", "contended", "revoked"] = ""
    show: Literal["newest", "wins", "losses"] = "newest"  # wins and losses come largest first
    after: Filter = ""  # with `after_gpu`, the last row of the page before
    after_gpu: Filter = ""

    def keys(self, session: Session, limit: int | None = None) -> Sequence[Sequence[Any]]:
        """For `results.load`. Each order walks an index, so a page costs the same however deep it lies."""
        k, m, of_kernel, of_measurement = KernelRow, MeasurementRow, self._of_kernel(), self._of_measurement()
        order: tuple[Any, Any]
        if self.show == "newest":
            query, order = results.keys().where(*of_kernel), (k.created_at, k.id)
            if of_measurement:
                query = query.where(_among(session, k.id, results.keys().where(*of_measurement).order_by(k.id)))
        else:
            query, order = select(m.kernel_id, m.gpu), (m.speedup, m.kernel_id)
            query = query.where(m.speedup < 1 if self.show == "losses" else m.speedup >= 1)
            if of_kernel:
                query = query.where(_among(session, m.kernel_id, select(k.id).where(*of_kernel)))
                query = query.where(exists(k.id).where(k.id == m.kernel_id, *of_kernel))
        direction, beyond = (asc, operator.gt) if self.show == "losses" else (desc, operator.lt)
        if self.after:
            last = results.keys().add_columns(order[0]).where(k.id == self.after, _gpu == self.after_gpu)
            if not (row := session.execute(last.where(order[0].is_not(None))).first()):
                raise NotFound("the kernel that this page follows is gone or has been measured; start the search again")
            query = query.where(beyond(tuple_(*order, _gpu), (row[-1], self.after, self.after_gpu)))
            query = query.where(order[0] >= row[-1] if self.show == "losses" else order[0] <= row[-1])
        query = query.where(*of_measurement).order_by(*map(direction, (*order, m.gpu)))
        return session.execute(query.limit(limit)).all()

    def _of_kernel(self) -> list[ColumnElement[bool]]:
        k = KernelRow
        conditions = (
            (self.function, k.function_id == self.function),
            (self.dtype, or_(k.a_dtype == self.dtype, k.b_dtype == self.dtype)),
            (self.arch, k.arch == self.arch),
            (self.status in ("verified", "draft"), k.revoked_at.is_(None)),
            (self.status == "revoked", k.revoked_at.is_not(None)),
            (self.status == "stale", k.generator != codegen_fingerprint()),
        )
        return [
            *map(search_terms.of_kernel, search_terms.split(self.q)),
            *(condition for wanted, condition in conditions if wanted),
        ]

    def _of_measurement(self) -> list[ColumnElement[bool]]:
        conditions = (
            (self.gpu, _gpu == self.gpu),
            (self.status == "best", results.IS_BEST),
            (self.status == "unpinned", results.IS_UNPINNED),
            (self.status == "pinned", results.IS_PINNED),
            (self.status == "contended", tuple_(MeasurementRow.kernel_id, MeasurementRow.gpu).in_(_CONTENDED)),
            (self.status == "verified", _gpu != ""),
            (self.status == "draft", _gpu == ""),
        )
        return [condition for wanted, condition in conditions if wanted]


def _among(session: Session, column: Mapped[str], ids: Select[*tuple[str, ...]]) -> ColumnElement[bool]:
    """Names the kernels if they are few, which spares a walk past all the others. Many are soon met along the way."""
    found = session.scalars(ids.limit(_FEW)).all()
    return column.in_(found) if len(found) < _FEW else true()
