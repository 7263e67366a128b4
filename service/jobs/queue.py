"""The DBOS queues, which deliver a job's id to a worker. The job itself lives in our own tables."""

from dbos import DBOSClient, DBOSPortableJSONSerializer
from sqlalchemy.orm import Session

from gemmsmith.service.database import Database
from gemmsmith.service.tables import JobRow

WORKFLOW = "run_job"
APPLICATION_VERSION = "1"  # changing it would strand the jobs that are running
DRAFTS = "drafts"


def name(arch: str, gpu: str | None) -> str:
    return f"{arch}/{gpu}" if gpu else arch


class Queue:
    def __init__(self, database: Database) -> None:
        self._client = DBOSClient(
            system_database_url=database.settings.database_url, serializer=DBOSPortableJSONSerializer()
        )

    def enqueue(self, session: Session, job: JobRow) -> None:
        """In the transaction that stores the job, so that there is never one without the other."""
        self._client.enqueue_in_transaction(
            session,
            {
                "workflow_name": WORKFLOW,
                "queue_name": DRAFTS if job.draft else name(job.arch, job.gpu),
                "workflow_id": job.id,
                "app_version": APPLICATION_VERSION,
                "priority": 101 - job.priority,  # DBOS takes the lowest first, from 1
            },
            job.id,
        )
