"""The spans of M between a function's tuned kernels."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "stretches",
        sa.Column("low_id", sa.String(), nullable=False),
        sa.Column("high_id", sa.String(), nullable=False),
        sa.Column("gpu", sa.String(), nullable=False),
        sa.Column("spans", sa.JSON(), nullable=False),
        sa.Column("raced_at", sa.DateTime(timezone=True), nullable=False),
        sa.ForeignKeyConstraint(["high_id"], ["kernels.id"], name=op.f("fk_stretches_high_id")),
        sa.ForeignKeyConstraint(["low_id"], ["kernels.id"], name=op.f("fk_stretches_low_id")),
        sa.PrimaryKeyConstraint("low_id", "high_id", "gpu", name=op.f("pk_stretches")),
    )
    op.create_index(op.f("ix_stretches_high_id"), "stretches", ["high_id"], unique=False)
