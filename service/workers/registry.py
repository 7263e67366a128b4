"""Which workers are alive."""

from datetime import timedelta

from sqlalchemy import select
from sqlalchemy.orm import Session

from gemmsmith.intrins.arch import Arch
from gemmsmith.service.catalogue import DEFAULT_ARCH, checked_arch
from gemmsmith.service.schemas import Worker
from gemmsmith.service.tables import JobRow, WorkerRow, now
from gemmsmith.tuner.errors import InvalidInput

HEARTBEAT_S = 2
SILENT_FOR = timedelta(seconds=10)  # and a worker counts as dead


def alive(session: Session) -> list[Worker]:
    running = dict(session.execute(select(JobRow.worker_id, JobRow.id).filter_by(state="running")).all())
    rows = session.scalars(select(WorkerRow).where(WorkerRow.heartbeat_at > now() - SILENT_FOR).order_by(WorkerRow.id))
    return [
        Worker(id=r.id, host=r.host, gpu=r.gpu, arch=r.arch, job_id=running.get(r.id), heartbeat_at=r.heartbeat_at)
        for r in rows
    ]


def serving(session: Session, arch: str, gpu: str | None, *, draft: bool) -> list[Worker]:
    """The workers that could take such a job."""
    if draft:
        return [worker for worker in alive(session) if not worker.gpu]
    return [worker for worker in alive(session) if worker.arch == arch and gpu in (None, worker.gpu)]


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
