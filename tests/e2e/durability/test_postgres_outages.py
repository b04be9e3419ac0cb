"""While Postgres is unavailable, workers keep their results and none is considered dead."""

import asyncio
import signal
from contextlib import contextmanager

import httpx2
import psutil
import pytest

from errands.local.servers import Postgres
from errands.store.database import Database
from errands.testing import Reply
from errands.testing.process import wait_until
from support.cluster import CONFIG, build_call  # noqa: F401
from support.scripted_runner import ENDLESS_REPLY, GatedReply

LEASE_SECONDS = 3
OPTIONS = {"workers": 2, "env": {"LEASE_SECONDS": str(LEASE_SECONDS)}}


@pytest.fixture(scope="module")
def errands_postgres(tmp_path_factory):
    with Postgres(tmp_path_factory.mktemp("postgres")) as postgres:
        yield postgres


def get_status_code(deployment, path):
    headers = {"authorization": f"Bearer {deployment.env['ERRANDS_API_KEY']}"}
    return httpx2.get(deployment.url + path, headers=headers, trust_env=False, verify=False, timeout=60).status_code


def count_postgres_retries(deployment):
    return sum(line["event"] == "waiting for Postgres" for worker in deployment.workers for line in worker.read_logs())


@contextmanager
def stop_postgres(deployment, stop):
    """Stop Postgres for longer than a lease, measured in commit retries: each worker retries twice a second."""
    initial_retry_count = count_postgres_retries(deployment)
    stop()
    try:
        yield
        wait_until(lambda: count_postgres_retries(deployment) > initial_retry_count + 4 * LEASE_SECONDS)
    finally:
        deployment.postgres.start()


@contextmanager
def freeze_postgres(deployment):
    postmaster = psutil.Process(deployment.postgres.pid)
    postmaster.send_signal(signal.SIGSTOP)
    children = postmaster.children()
    for child in children:
        child.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        for process in [*children, postmaster]:
            process.send_signal(signal.SIGCONT)


@pytest.mark.parametrize(
    "outage",
    [
        pytest.param(lambda deployment: stop_postgres(deployment, deployment.postgres.stop), id="restarted"),
        pytest.param(lambda deployment: stop_postgres(deployment, deployment.postgres.kill), id="killed"),
        pytest.param(freeze_postgres, id="frozen"),
    ],
)
def test_outage_loses_no_result_and_causes_no_takeover(runner, deployment, outage):
    sending_runs = [runner.submit(Reply(build_call("send_message", name, gated=True))) for name in "abcd"]
    requesting_run, streaming_run = runner.submit(GatedReply("Done.")), runner.submit(ENDLESS_REPLY)
    runner.wait_until_calls_start(*"abcd")
    wait_until(lambda: runner.get_requests(requesting_run) and runner.get_requests(streaming_run))

    with outage(deployment):
        runner.gate.open()
        assert (get_status_code(deployment, "/readyz"), get_status_code(deployment, "/healthz")) == (503, 200)
        assert outage is freeze_postgres or get_status_code(deployment, "/v1/runs") == 503

    assert set(runner.wait_for_outcomes(*sending_runs, requesting_run)) == {"succeeded"}
    assert [runner.list_observed_contents(run) for run in sending_runs] == [[f"sent {name}"] for name in "abcd"]
    assert (runner.call_log.list_names(), len(runner.get_requests(requesting_run))) == ([*"abcd"], 1)
    assert runner.get_state(streaming_run) == "running"
    assert [worker.get_metric("errands_takeovers_total") for worker in deployment.workers] == [0, 0]


def test_outage_time_is_excluded_from_seconds_worked(runner, deployment):
    run = runner.submit(Reply(build_call("send_message", "a", gated=True)))
    runner.wait_until_calls_start("a")

    with stop_postgres(deployment, deployment.postgres.stop):
        runner.gate.open()

    assert runner.wait_for_outcomes(run) == ["succeeded"]
    goal, *_, answer = deployment.client.steps(run)
    assert (
        runner.list_events(run, "reply")[-1]["seconds_worked"] < (answer.at - goal.at).total_seconds() - LEASE_SECONDS
    )


@pytest.mark.parametrize(
    ("restriction", "restoration", "sqlstate"),
    [
        pytest.param("SET default_transaction_read_only = on", "RESET ALL", "25006", id="read-only"),
        pytest.param("ALLOW_CONNECTIONS false", "ALLOW_CONNECTIONS true", "55000", id="closed"),
    ],
)
def test_workers_wait_while_postgres_rejects_writes_or_connections(
    runner, deployment, restriction, restoration, sqlstate
):
    async def execute_as_admin(*statements):
        async with Database(deployment.postgres.url) as database:
            for statement in statements:
                await database.fetch_rows(statement)

    name = deployment.database_url.rpartition("/")[2]
    disconnect = f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = '{name}'"
    run = runner.submit(Reply(build_call("send_message", "a", gated=True)))
    runner.wait_until_calls_start("a")

    asyncio.run(execute_as_admin(f"ALTER DATABASE {name} {restriction}", disconnect))
    runner.gate.open()
    wait_until(
        lambda: any(sqlstate in line.get("error", "") for worker in deployment.workers for line in worker.read_logs())
    )
    asyncio.run(execute_as_admin(f"ALTER DATABASE {name} {restoration}"))

    assert runner.wait_for_outcomes(run, runner.submit()) == ["succeeded", "succeeded"]
    assert runner.list_observed_contents(run) == ["sent a"]
