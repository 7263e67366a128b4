"""The first schema."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "blobs",
        sa.Column("sha256", sa.String(), nullable=False),
        sa.Column("data", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("sha256", name=op.f("pk_blobs")),
    )
    op.create_table(
        "jobs",
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("open_key", sa.String(), nullable=True),
        sa.Column("name", sa.String(), nullable=False),
        sa.Column("function_id", sa.String(), nullable=False),
        sa.Column("request", sa.JSON(), nullable=False),
        sa.Column("arch", sa.String(), nullable=False),
        sa.Column("gpu", sa.String(), nullable=True),
        sa.Column("draft", sa.Boolean(), nullable=False),
        sa.Column("priority", sa.BigInteger(), nullable=False),
        sa.Column("state", sa.String(), nullable=False),
        sa.Column("worker_id", sa.String(), nullable=True),
        sa.Column("attempt", sa.BigInteger(), nullable=False),
        sa.Column("deaths", sa.BigInteger(), nullable=False),
        sa.Column("trials_done", sa.BigInteger(), nullable=False),
        sa.Column("kernel_ids", sa.JSON(), nullable=False),
        sa.Column("dispatch", sa.JSON(), nullable=False),
        sa.Column("error", sa.String(), nullable=True),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("started_at", sa.DateTime(timezone=True), nullable=True),
        sa.Column("finished_at", sa.DateTime(timezone=True), nullable=True),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_jobs")),
        sa.UniqueConstraint("open_key", name=op.f("uq_jobs_open_key")),
    )
    op.create_index(op.f("ix_jobs_created_at_id"), "jobs", ["created_at", "id"], unique=False)
    op.create_index(op.f("ix_jobs_function_id"), "jobs", ["function_id"], unique=False)
    op.create_index(op.f("ix_jobs_state"), "jobs", ["state"], unique=False)
    op.create_table(
        "tokens",
        sa.Column("name", sa.String(), nullable=False),
        sa.Column("sha256", sa.String(), nullable=False),
        sa.Column("scope", sa.String(), nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("revoked_at", sa.DateTime(timezone=True), nullable=True),
        sa.PrimaryKeyConstraint("name", name=op.f("pk_tokens")),
        sa.UniqueConstraint("sha256", name=op.f("uq_tokens_sha256")),
    )
    op.create_table(
        "workers",
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("host", sa.String(), nullable=False),
        sa.Column("gpu", sa.String(), nullable=True),
        sa.Column("arch", sa.String(), nullable=True),
        sa.Column("heartbeat_at", sa.DateTime(timezone=True), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_workers")),
    )
    op.create_table(
        "kernels",
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("workload_id", sa.String(), nullable=False),
        sa.Column("function_id", sa.String(), nullable=False),
        sa.Column("arch", sa.String(), nullable=False),
        sa.Column("m", sa.BigInteger(), nullable=False),
        sa.Column("n", sa.BigInteger(), nullable=False),
        sa.Column("k", sa.BigInteger(), nullable=False),
        sa.Column("a_dtype", sa.String(), nullable=False),
        sa.Column("b_dtype", sa.String(), nullable=False),
        sa.Column("intrinsic", sa.String(), nullable=False),
        sa.Column("generator", sa.String(), nullable=False),
        sa.Column("manifest", sa.JSON(), nullable=False),
        sa.Column("cubin_sha256", sa.String(), nullable=False),
        sa.Column("source_sha256", sa.String(), nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("served", sa.Boolean(), nullable=False),
        sa.Column("bundled_figures", sa.JSON(), nullable=True),
        sa.Column("revoked_at", sa.DateTime(timezone=True), nullable=True),
        sa.Column("revoked_by", sa.String(), nullable=True),
        sa.Column("revoked_reason", sa.String(), nullable=True),
        sa.ForeignKeyConstraint(["cubin_sha256"], ["blobs.sha256"], name=op.f("fk_kernels_cubin_sha256")),
        sa.ForeignKeyConstraint(["source_sha256"], ["blobs.sha256"], name=op.f("fk_kernels_source_sha256")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_kernels")),
    )
    op.create_index(op.f("ix_kernels_a_dtype_created_at_id"), "kernels", ["a_dtype", "created_at", "id"], unique=False)
    op.create_index(op.f("ix_kernels_arch_created_at_id"), "kernels", ["arch", "created_at", "id"], unique=False)
    op.create_index(op.f("ix_kernels_b_dtype_created_at_id"), "kernels", ["b_dtype", "created_at", "id"], unique=False)
    op.create_index(op.f("ix_kernels_created_at_id"), "kernels", ["created_at", "id"], unique=False)
    op.create_index(op.f("ix_kernels_cubin_sha256"), "kernels", ["cubin_sha256"], unique=False)
    op.create_index(op.f("ix_kernels_function_id"), "kernels", ["function_id"], unique=False)
    op.create_index(
        "ix_kernels_search",
        "kernels",
        [
            "created_at",
            "id",
            "function_id",
            "m",
            "n",
            "k",
            "a_dtype",
            "b_dtype",
            "arch",
            "intrinsic",
            "generator",
            "revoked_at",
        ],
        unique=False,
    )
    op.create_index(op.f("ix_kernels_source_sha256"), "kernels", ["source_sha256"], unique=False)
    op.create_index(op.f("ix_kernels_workload_id_arch"), "kernels", ["workload_id", "arch"], unique=False)
    op.create_table(
        "trials",
        sa.Column("job_id", sa.String(), nullable=False),
        sa.Column("m", sa.BigInteger(), nullable=False),
        sa.Column("number", sa.BigInteger(), nullable=False),
        sa.Column("schedule", sa.JSON(), nullable=False),
        sa.Column("outcome", sa.String(), nullable=False),
        sa.Column("time_us", sa.Double(), nullable=True),
        sa.Column("detail", sa.String(), nullable=False),
        sa.Column("elapsed_s", sa.Double(), nullable=False),
        sa.ForeignKeyConstraint(["job_id"], ["jobs.id"], name=op.f("fk_trials_job_id")),
        sa.PrimaryKeyConstraint("job_id", "m", "number", name=op.f("pk_trials")),
    )
    op.create_table(
        "best",
        sa.Column("workload_id", sa.String(), nullable=False),
        sa.Column("arch", sa.String(), nullable=False),
        sa.Column("gpu", sa.String(), nullable=False),
        sa.Column("kernel_id", sa.String(), nullable=False),
        sa.Column("open_search", sa.Boolean(), nullable=False),
        sa.ForeignKeyConstraint(["kernel_id"], ["kernels.id"], name=op.f("fk_best_kernel_id")),
        sa.PrimaryKeyConstraint("workload_id", "arch", "gpu", name=op.f("pk_best")),
    )
    op.create_index(op.f("ix_best_kernel_id"), "best", ["kernel_id"], unique=False)
    op.create_index(op.f("ix_best_kernel_id_gpu"), "best", ["kernel_id", "gpu"], unique=False)
    op.create_table(
        "measurements",
        sa.Column("kernel_id", sa.String(), nullable=False),
        sa.Column("gpu", sa.String(), nullable=False),
        sa.Column("time_us", sa.Double(), nullable=False),
        sa.Column("baseline_us", sa.Double(), nullable=True),
        sa.Column("speedup", sa.Double(), nullable=True),
        sa.Column("details", sa.JSON(), nullable=False),
        sa.Column("measured_at", sa.DateTime(timezone=True), nullable=False),
        sa.ForeignKeyConstraint(
            ["kernel_id"], ["kernels.id"], name=op.f("fk_measurements_kernel_id"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("kernel_id", "gpu", name=op.f("pk_measurements")),
    )
    op.create_index(
        op.f("ix_measurements_kernel_id_gpu_speedup"), "measurements", ["kernel_id", "gpu", "speedup"], unique=False
    )
    op.create_index(op.f("ix_measurements_speedup_kernel_id"), "measurements", ["speedup", "kernel_id"], unique=False)
    op.create_index(op.f("ix_measurements_time_us_kernel_id"), "measurements", ["time_us", "kernel_id"], unique=False)
    op.create_table(
        "switches",
        sa.Column("low_id", sa.String(), nullable=False),
        sa.Column("high_id", sa.String(), nullable=False),
        sa.Column("max_m", sa.BigInteger(), nullable=False),
        sa.ForeignKeyConstraint(["high_id"], ["kernels.id"], name=op.f("fk_switches_high_id")),
        sa.ForeignKeyConstraint(["low_id"], ["kernels.id"], name=op.f("fk_switches_low_id")),
        sa.PrimaryKeyConstraint("low_id", "high_id", name=op.f("pk_switches")),
    )
    op.create_index(op.f("ix_switches_high_id"), "switches", ["high_id"], unique=False)
