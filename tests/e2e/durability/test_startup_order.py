"""Workers and the API wait for Postgres and Redis at startup, and check the schema version."""

import httpx2
import pytest

from errands.local.servers import Postgres
from errands.testing.process import allocate_port, wait_until
from support.cluster import CONFIG  # noqa: F401

OPTIONS = {"workers": 0}


@pytest.fixture(scope="module")
def errands_postgres(tmp_path_factory):
    with Postgres(tmp_path_factory.mktemp("postgres")) as postgres:
        yield postgres


@pytest.fixture
def set_schema_version(deployment):
    """Overrides the recorded schema version until the test ends."""
    [(revision, oldest_code)] = deployment.execute_sql("SELECT * FROM errands.alembic_version, errands.compatibility")

    def set_version(revision, oldest_code):
        deployment.execute_sql("UPDATE errands.alembic_version SET version_num = :revision", revision=revision)
        deployment.execute_sql("UPDATE errands.compatibility SET oldest_code = :oldest_code", oldest_code=oldest_code)

    yield set_version
    set_version(revision, oldest_code)


def test_processes_wait_for_their_servers_and_accept_a_newer_schema(runner, cluster, deployment, set_schema_version):
    set_schema_version("9999", 1)
    deployment.api.kill()
    deployment.redis.stop()
    deployment.postgres.stop()
    worker = deployment.start_process("worker")
    deployment.start_api()
    wait_until(lambda: any(line["event"] == "waiting for Postgres" for line in worker.read_logs()))
    assert httpx2.get(f"{deployment.url}/readyz", trust_env=False, timeout=60).status_code == 503

    deployment.postgres.start()
    assert runner.wait_for_outcomes(runner.submit()) == ["succeeded"]

    deployment.redis.start()
    cluster.wait_until_worker_uses_redis()
    cluster.wait_until_notification_is_published()
    cluster.fill_slots(1)
    worker.kill()


@pytest.mark.parametrize(
    ("revision", "oldest_code", "expected_message"),
    [("0000", 1, "run `errands migrate`"), ("9999", 9999, "needs a later release of Errands")],
)
def test_processes_exit_on_an_incompatible_schema(
    deployment, set_schema_version, revision, oldest_code, expected_message
):
    set_schema_version(revision, oldest_code)

    for process in [
        deployment.start_process("worker"),
        deployment.start_process("api", "--port", str(allocate_port())),
    ]:
        assert process.wait(60) == 1
        assert expected_message in process.read_logs()[-1]["error"]
