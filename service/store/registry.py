"""Which workers are alive, and what they can do."""

from datetime import datetime, timedelta

from sqlalchemy import ColumnElement, exists, func, select, type_coerce
from sqlalchemy.orm import Session

from gemmsmith.intrins.arch import Arch
from gemmsmith.service.catalogue import DEFAULT_ARCH, checked_arch
from gemmsmith.service.schemas import Worker
from gemmsmith.service.store.tables import JobRow, UtcDateTime, WorkerRow
from gemmsmith.tuner.errors import InvalidInput

HEARTBEAT_S = 2
SILENT_FOR = timedelta(seconds=10)  # and a worker counts as dead
FAULT_SHOWN_FOR = timedelta(seconds=60)  # longer than a restart takes, so that a fault that repeats never flickers


def clock(session: Session) -> datetime:
    """The database's, since those of hosts may disagree."""
    return session.scalars(select(type_coerce(func.now(), UtcDateTime))).one()


def heard_from(session: Session) -> ColumnElement[bool]:
    now, beat = clock(session), WorkerRow.heartbeat_at
    return (beat > now - SILENT_FOR) | (WorkerRow.fault.is_not(None) & (beat > now - FAULT_SHOWN_FOR))


def any_beating(session: Session) -> bool:
    """Works on every schema. A beat from the future was copied from a host with another clock."""
    now = clock(session)
    return session.scalars(
        select(exists().where(WorkerRow.heartbeat_at.between(now - SILENT_FOR, now + SILENT_FOR)))
    ).one()


def alive(session: Session) -> list[Worker]:
    """Includes those with a `fault`. Read once in a session, however many jobs it presents."""
    if "workers" not in session.info:
        running = dict(session.execute(select(JobRow.worker_id, JobRow.id).filter_by(state="running")).all())
        query = select(WorkerRow).where(heard_from(session)).order_by(WorkerRow.id)
        session.info["workers"] = [
            Worker.model_validate(vars(row) | {"job_id": running.get(row.id)}) for row in session.scalars(query)
        ]
    return list(session.info["workers"])


def serves(worker: Worker | WorkerRow, job: JobRow) -> bool:
    return not worker.gpu if job.draft else worker.arch == job.arch and job.gpu in (None, worker.gpu)


def serving(session: Session, job: JobRow) -> list[Worker]:
    return [worker for worker in alive(session) if serves(worker, job) and not (worker.fault or worker.draining)]


def resolve_arch(session: Session, arch: str | None, gpu: str | None, *, default: bool) -> Arch:
    """The architecture that a request means. With `default`, one that no worker settles is DEFAULT_ARCH."""
    if arch and not gpu:
        return checked_arch(arch)
    known = {worker.arch for worker in alive(session) if worker.arch and gpu in (None, worker.gpu)}
    if arch and known and checked_arch(arch).name not in known:
        raise InvalidInput("arch", f"{gpu} is {known.pop()}, not {arch}; leave one of the two out")
    if arch or len(known) == 1:
        return checked_arch(arch or known.pop())
    if known:
        raise InvalidInput("arch", f"is required, since the workers have {', '.join(sorted(known))}")
    if default:
        return checked_arch(DEFAULT_ARCH)
    absent = f"no worker has a {gpu}" if gpu else "no worker has a GPU"
    raise InvalidInput("arch", f"is required, since {absent}; name one such as sm_90, or ask for a draft")
