"""`errands migrate`, and the schema that it creates."""

import os
import subprocess
import sys
import uuid
from urllib.parse import urlsplit

import pytest
from sqlalchemy import MetaData
from sqlalchemy.dialects import postgresql

from errands.errors import ConfigError
from errands.migrations import migrate
from errands.store import tables
from errands.store.database import Database
from errands.testing.deployment import run_with_database
from errands.testing.process import wait_until


def execute_sql(url, statement):
    return run_with_database(url, lambda database: database.fetch_rows(statement))


def start_migrate(url):
    command, env = [sys.executable, "-Pm", "errands", "migrate"], os.environ | {"ERRANDS_DATABASE_URL": url}
    return subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True)


def wait_for_exit(process):
    stderr = process.communicate()[1]
    return process.returncode, stderr


@pytest.fixture
def database_name(errands_postgres):
    """The name of a new empty database, and of a role that may only connect to it."""
    database_name = f"test_{uuid.uuid4().hex}"
    execute_sql(errands_postgres.url, f"CREATE DATABASE {database_name}")
    execute_sql(errands_postgres.url, f"CREATE ROLE {database_name} LOGIN PASSWORD 'plain'")
    return database_name


@pytest.fixture
def admin_url(errands_postgres, database_name):
    return f"{errands_postgres.url.rpartition('/')[0]}/{database_name}"


@pytest.fixture
def unprivileged_url(errands_postgres, database_name):
    return f"postgresql://{database_name}:plain@127.0.0.1:{urlsplit(errands_postgres.url).port}/{database_name}"


def test_table_definitions_match_the_migrated_schema(admin_url):
    async def migrate_and_reflect(database):
        await migrate(database)
        reflected = MetaData(schema="errands")
        async with database.begin_transaction() as connection:
            await connection.run_sync(reflected.reflect, only=lambda table_name, _: table_name != "alembic_version")
        return reflected, await database.get_revision()

    def describe_columns(metadata):
        return {
            str(column): (column.type.compile(postgresql.dialect()), getattr(column.type, "enums", None))
            for table in metadata.tables.values()
            for column in table.columns
        }

    reflected, revision = run_with_database(admin_url, migrate_and_reflect)
    assert describe_columns(reflected) == describe_columns(tables.metadata)
    assert revision == tables.REVISION


def test_concurrent_migrations_are_serialized(admin_url):
    def are_both_blocked():
        return (
            execute_sql(admin_url, "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND NOT granted")[0][0]
            == 2
        )

    async def start_blocked_migrations(database):
        async with database.begin_transaction() as connection:
            await connection.exec_driver_sql("SELECT pg_advisory_xact_lock(hashtext('errands migrate'))")
            processes = [start_migrate(admin_url) for _ in range(2)]
            wait_until(are_both_blocked)
        return processes

    assert (
        list(map(wait_for_exit, run_with_database(admin_url, start_blocked_migrations)))
        == [(0, "The schema is up to date.\n")] * 2
    )
    assert execute_sql(admin_url, "SELECT * FROM errands.compatibility") == [(1,)]


@pytest.mark.parametrize("grant", ["GRANT CREATE ON DATABASE {0} TO {0}", "CREATE SCHEMA errands AUTHORIZATION {0}"])
def test_non_superuser_can_migrate_its_own_schema(admin_url, unprivileged_url, database_name, grant):
    execute_sql(admin_url, grant.format(database_name))
    run_with_database(unprivileged_url, migrate)
    assert run_with_database(unprivileged_url, Database.get_revision) == tables.REVISION


def test_missing_create_privilege_is_reported(unprivileged_url):
    exit_code, stderr = wait_for_exit(start_migrate(unprivileged_url))
    assert (exit_code, stderr.count("\n")) == (1, 1)
    assert "permission denied" in stderr


def test_newer_compatible_schema_is_accepted_unchanged(admin_url):
    run_with_database(admin_url, migrate)
    execute_sql(admin_url, "UPDATE errands.alembic_version SET version_num = '9999'")
    run_with_database(admin_url, migrate)
    run_with_database(admin_url, Database.check_schema)
    assert run_with_database(admin_url, Database.get_revision) == 9999


def test_newer_incompatible_schema_is_a_config_error(admin_url):
    run_with_database(admin_url, migrate)
    execute_sql(admin_url, "UPDATE errands.alembic_version SET version_num = '9999'")
    execute_sql(admin_url, "UPDATE errands.compatibility SET oldest_code = 9999")
    with pytest.raises(ConfigError, match="needs a later release"):
        run_with_database(admin_url, Database.check_schema)
