"""Workers' faults, what each bundle holds, the commands that wait for a job, and successors to revoked best kernels."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

_RUNNERS_UP = """
SELECT k.workload_id, k.arch, m.gpu, k.id AS kernel_id, m.time_us, m.details
FROM kernels k JOIN measurements m ON m.kernel_id = k.id
WHERE k.revoked_at IS NULL
AND EXISTS (SELECT 1 FROM kernels r JOIN measurements n ON n.kernel_id = r.id
    WHERE r.revoked_at IS NOT NULL AND r.workload_id = k.workload_id AND r.arch = k.arch AND n.gpu = m.gpu)
AND NOT EXISTS (SELECT 1 FROM best b WHERE b.workload_id = k.workload_id AND b.arch = k.arch AND b.gpu = m.gpu)
"""
_BEST = """
INSERT INTO best (workload_id, arch, gpu, kernel_id, open_search) VALUES (:workload_id, :arch, :gpu, :kernel_id, false)
ON CONFLICT DO NOTHING
"""


def upgrade() -> None:
    op.add_column("workers", sa.Column("fault", sa.String(), nullable=True))
    op.create_table(
        "bundles",
        sa.Column("sha256", sa.String(), nullable=False),
        sa.Column("contents", sa.JSON(), nullable=False),
        sa.Column("borrowed_at", sa.DateTime(timezone=True), nullable=True),
        sa.ForeignKeyConstraint(["sha256"], ["blobs.sha256"], name=op.f("fk_bundles_sha256"), ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("sha256", name=op.f("pk_bundles")),
    )
    op.create_index(op.f("ix_bundles_borrowed_at"), "bundles", ["borrowed_at"], unique=False)
    op.create_table(
        "waiters",
        sa.Column("job_id", sa.String(), nullable=False),
        sa.Column("command", sa.String(), nullable=False),
        sa.ForeignKeyConstraint(["job_id"], ["jobs.id"], name=op.f("fk_waiters_job_id")),
        sa.PrimaryKeyConstraint("job_id", "command", name=op.f("pk_waiters")),
    )
    rows = op.get_bind().execute(sa.text(_RUNNERS_UP).columns(details=sa.JSON)).all()
    for row in sorted(rows, key=lambda row: (row.details["contended"], row.time_us)):
        op.get_bind().execute(sa.text(_BEST), row._asdict())
