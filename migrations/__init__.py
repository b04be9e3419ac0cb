"""Alembic migrations. Revisions are numbered, so that code can tell an older schema from a newer one."""

from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.script import ScriptDirectory
from sqlalchemy import Connection, text
from sqlalchemy.exc import DBAPIError

from errands.errors import ErrandsError
from errands.store.database import Database


async def migrate(database: Database) -> None:
    """Create or upgrade the schema, in one transaction. Concurrent calls are safe."""
    try:
        async with database.begin_transaction() as connection:
            await connection.run_sync(_upgrade_schema)
    except DBAPIError as error:
        raise ErrandsError(f"Postgres refused the migration, and nothing has changed: {error.orig}") from None


def _upgrade_schema(connection: Connection) -> None:
    connection.execute(text("SELECT pg_advisory_xact_lock(hashtext('errands migrate'))"))
    # While ALTER TABLE waits for a lock, such as that of pg_dump, it blocks every other query on the table.
    connection.execute(text("SET LOCAL lock_timeout = '5s'"))
    # Even IF NOT EXISTS requires the CREATE privilege on the database, which the owner of a schema may lack.
    if not connection.scalar(text("SELECT true FROM pg_namespace WHERE nspname = 'errands'")):
        connection.execute(text("CREATE SCHEMA errands"))
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    known_revisions = {script.revision for script in ScriptDirectory.from_config(config).walk_revisions()}
    if connection.scalar(text("SELECT to_regclass('errands.alembic_version')::text")):
        current_revision = connection.scalar(text("SELECT version_num FROM errands.alembic_version"))
        if current_revision and current_revision not in known_revisions:
            return  # A later release has migrated it, as before a rollback.
    command.upgrade(config, "head")
