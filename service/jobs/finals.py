"""The final race of a search, in which its fastest few trials are timed again."""

from collections.abc import Mapping

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from gemmsmith.service.store.tables import TrialRow


def save(session: Session, job_id: str, m: int, times_us: Mapping[int, float]) -> None:
    """Takes a time for each finalist's number."""
    for number, time_us in times_us.items():
        session.execute(update(TrialRow).filter_by(job_id=job_id, m=m, number=number).values(final_us=time_us))


def times(session: Session, job_id: str, m: int) -> dict[int, float]:
    query = select(TrialRow.number, TrialRow.final_us).filter_by(job_id=job_id, m=m)
    return {number: time_us for number, time_us in session.execute(query) if time_us}
