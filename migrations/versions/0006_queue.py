"""The table `jobs` becomes the queue, with who asked for each job. Tokens get limits, and workers can drain.

Open jobs keep their order. Who asked a server for one was not recorded, so its request has no requester.
"""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"

_TURNS = """
UPDATE jobs SET turn = numbered.turn
FROM (
    SELECT id, row_number() OVER (ORDER BY created_at) AS turn FROM jobs WHERE state = 'queued' AND started_at IS NULL
) numbered
WHERE numbered.id = jobs.id
"""
_REQUESTS = """
INSERT INTO requests (job_id, requester, command, priority, turn, created_at)
SELECT id, CASE WHEN command IS NULL THEN '' ELSE 'local' END, coalesce(command, ''), priority, turn, created_at
FROM jobs LEFT JOIN waiters ON job_id = id
WHERE state IN ('queued', 'running')
"""
# Those of DBOS, which delivered jobs until this schema. One that refers to another comes before it.
_DBOS_TABLES = (
    *("notifications", "operation_outputs", "streams", "workflow_events", "workflow_events_history", "workflow_input"),
    *("workflow_output", "workflow_schedules", "durable_object_state", "external_objects", "workflow_status"),
    *("application_versions", "queues", "dbos_migrations"),
)


def upgrade() -> None:
    op.add_column("jobs", sa.Column("requester", sa.String(), nullable=True))
    op.add_column("jobs", sa.Column("turn", sa.BigInteger(), nullable=False, server_default="0"))
    op.add_column("jobs", sa.Column("expected_seconds", sa.Double(), nullable=False, server_default="0"))
    op.add_column("jobs", sa.Column("gpu_seconds", sa.Double(), nullable=False, server_default="0"))
    op.add_column("tokens", sa.Column("expires_at", sa.DateTime(timezone=True), nullable=True))
    op.add_column("tokens", sa.Column("max_priority", sa.BigInteger(), nullable=False, server_default="100"))
    op.add_column("tokens", sa.Column("gpu_hours", sa.Double(), nullable=True))
    op.add_column("workers", sa.Column("draining", sa.Boolean(), nullable=False, server_default=sa.false()))
    op.create_table(
        "requests",
        sa.Column("job_id", sa.String(), nullable=False),
        sa.Column("requester", sa.String(), nullable=False),
        sa.Column("command", sa.String(), nullable=False),
        sa.Column("priority", sa.BigInteger(), nullable=False),
        sa.Column("turn", sa.BigInteger(), nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.ForeignKeyConstraint(["job_id"], ["jobs.id"], name=op.f("fk_requests_job_id")),
        sa.PrimaryKeyConstraint("job_id", "requester", "command", name=op.f("pk_requests")),
    )
    op.execute(_TURNS)
    op.execute(_REQUESTS)
    op.drop_table("waiters")
    op.create_index("ix_requests_requester_priority_turn", "requests", ["requester", "priority", "turn"])
    op.create_index(
        "ix_jobs_queue", "jobs", ["state", "draft", sa.desc("priority"), "turn", "created_at", "arch", "gpu"]
    )
    op.create_index("ix_jobs_requester_finished_at", "jobs", ["requester", "finished_at"])
    op.create_index("ix_jobs_turn", "jobs", ["turn"])
    _drop_dbos_tables(op.get_bind())


def _drop_dbos_tables(connection: sa.Connection) -> None:
    """Only from a SQLite file with no other application's workflows. In PostgreSQL, the admin drops their schema."""
    if connection.dialect.name != "sqlite" or not sa.inspect(connection).has_table("workflow_status"):
        return
    if not connection.scalar(sa.text("SELECT count(*) FROM workflow_status WHERE name != 'run_job'")):
        for name in _DBOS_TABLES:
            op.drop_table(name, if_exists=True)
