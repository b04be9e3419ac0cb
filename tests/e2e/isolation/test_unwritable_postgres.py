"""The API reports a Postgres that can be read but not written."""

from pathlib import Path

import pytest

from errands.testing.deployment import run_with_database
from errands.testing.process import wait_until
from support.api_helpers import create_http_client

CONFIG = Path(__file__).with_name("errands.toml")


@pytest.fixture
def deployment(deploy):
    return deploy(CONFIG, workers=0)


@pytest.fixture
def api(deployment):
    with create_http_client(deployment) as api:
        yield api


def get_health(deployment, api):
    """The status of /readyz, and the gauges errands_postgres_up and errands_postgres_writable."""
    gauges = [deployment.api.get_metric(f"errands_postgres_{name}") for name in ("up", "writable")]
    return api.get("/readyz").status_code, *gauges


def alter_database(deployment, clause):
    name = deployment.database_url.rpartition("/")[2]
    run_with_database(deployment.postgres.url, lambda database: database.fetch_rows(f"ALTER DATABASE {name} {clause}"))


def make_read_only(deployment):
    alter_database(deployment, "SET default_transaction_read_only = on")
    deployment.execute_sql("""
        SELECT pg_terminate_backend(pid, 30000) FROM pg_stat_activity
        WHERE datname = current_database() AND pid <> pg_backend_pid()""")


def test_writable_postgres_is_ready(deployment, api):
    assert get_health(deployment, api) == (200, 1, 1)


def test_read_only_postgres_is_not_ready(deployment, api):
    make_read_only(deployment)
    assert get_health(deployment, api) == (503, 1, 0)


def test_api_is_ready_again_once_postgres_is_writable(deployment, api):
    make_read_only(deployment)
    assert api.get("/readyz").status_code == 503

    alter_database(deployment, "RESET ALL")

    wait_until(lambda: get_health(deployment, api) == (200, 1, 1))


def test_postgres_is_not_ready_after_a_disk_full_error(deployment, api):
    deployment.execute_sql("""
        CREATE FUNCTION raise_disk_full() RETURNS trigger LANGUAGE plpgsql
        AS $$ BEGIN RAISE 'could not extend file' USING ERRCODE = '53100'; END $$""")
    deployment.execute_sql("CREATE TRIGGER disk_full BEFORE INSERT ON errands.steps EXECUTE FUNCTION raise_disk_full()")

    assert api.post("/v1/runs", json={"goal": "Go"}).status_code == 503
    assert get_health(deployment, api) == (503, 1, 0)
