"""Runs on the connection that `Database.migrate` passes in."""

from alembic import context

from gemmsmith.service.tables import Base

context.configure(
    connection=context.config.attributes["connection"], target_metadata=Base.metadata, render_as_batch=True
)
with context.begin_transaction():
    context.run_migrations()
