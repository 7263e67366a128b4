"""A model records the engine that its functions were chosen for. An index lists a function's kernels."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.add_column("models", sa.Column("engine", sa.JSON(), nullable=True))
    op.create_index("ix_kernels_inventory", "kernels", ["function_id", "arch", "m", "id", "a_dtype", "revoked_at"])
    op.drop_index("ix_kernels_function_id", "kernels")
