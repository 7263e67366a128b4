"""Runs on the connection that `migration.upgrade` passes in."""

from alembic import context

from gemmsmith.service.store.migration import VERSION_TABLE
from gemmsmith.service.store.tables import Base

context.configure(
    connection=context.config.attributes["connection"],
    target_metadata=Base.metadata,
    render_as_batch=True,
    version_table=VERSION_TABLE,
)
with context.begin_transaction():
    context.run_migrations()
