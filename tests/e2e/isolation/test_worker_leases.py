"""A worker holds runs only while its lease renewer process maintains its lease."""

import signal
import uuid
from pathlib import Path

import psutil
import pytest

from errands.testing.process import wait_until
from support.cluster import build_call

CONFIG = Path(__file__).with_name("errands.toml")
OPTIONS = {"workers": 0}


def find_renewer(worker):
    try:
        children = psutil.Process(worker.pid).children()
        return next((child for child in children if "errands.worker.lease_renewer" in child.cmdline()), None)
    except psutil.NoSuchProcess:
        return None


def list_claiming_pids(runner, run):
    return [int(claim["worker"].split(":")[1]) for claim in runner.list_events(run, "claim")]


def list_lease_errors(worker):
    return [line["error"] for line in worker.read_logs() if line["event"].startswith("cannot renew the lease")]


@pytest.fixture
def limited_role(deployment):
    """A role with one connection, which the worker's pool takes before the renewer starts."""
    role = f"limited_{uuid.uuid4().hex}"
    deployment.execute_sql(f"CREATE ROLE {role} LOGIN PASSWORD 'limited' CONNECTION LIMIT 1 IN ROLE errands")
    return role


@pytest.fixture
def worker_without_lease(deployment, cluster, limited_role):
    cluster.kill_workers()
    url = f"postgresql://{limited_role}:limited@{deployment.database_url.rpartition('@')[2]}"
    worker = deployment.start_worker(ERRANDS_DATABASE_URL=url)
    yield worker
    worker.kill()


def test_worker_without_a_lease_logs_the_cause(worker_without_lease):
    assert "too many connections" in wait_until(lambda: list_lease_errors(worker_without_lease))[0]


def test_worker_without_a_lease_claims_nothing(deployment, runner, cluster, worker_without_lease):
    runs = [runner.submit_calls(build_call("send_message", name)) for name in "abcde"]
    cluster.wait_for_lease_renewals(deployment.start_worker("--agent", "other"), seconds=2)

    assert [runner.list_events(run, "claim") for run in runs] == [[]] * len(runs)


def test_worker_claims_once_it_acquires_a_lease(deployment, runner, worker_without_lease, limited_role):
    run = runner.submit()
    wait_until(lambda: list_lease_errors(worker_without_lease))

    deployment.execute_sql(f"ALTER ROLE {limited_role} CONNECTION LIMIT -1")

    runner.assert_succeeds(run)


def test_runs_of_a_killed_worker_are_taken_over_before_its_lease_expires(deployment, runner, cluster):
    cluster.kill_workers()
    killed_worker = deployment.start_worker(LEASE_SECONDS="300")
    run = runner.submit_calls(build_call("read_record", "a", gated=True))
    runner.wait_until_calls_start("a")
    surviving_worker = deployment.start_worker(LEASE_SECONDS="300")

    killed_worker.send_signal(signal.SIGKILL)
    wait_until(lambda: runner.call_log.list_names() == ["a", "a"])

    assert list_claiming_pids(runner, run) == [killed_worker.pid, surviving_worker.pid]


def test_killed_renewer_is_restarted(runner, cluster):
    worker = cluster.ensure_single_worker("--concurrency", "10")
    killed_renewer = wait_until(lambda: find_renewer(worker))

    killed_renewer.kill()

    wait_until(lambda: find_renewer(worker) not in (None, killed_renewer))
    cluster.wait_for_lease_renewals(worker, seconds=3)
    runner.assert_succeeds(runner.submit())


def test_renewer_ignores_sigterm(cluster):
    worker = cluster.ensure_single_worker("--concurrency", "10")
    renewer = wait_until(lambda: find_renewer(worker))

    renewer.terminate()
    cluster.wait_for_lease_renewals(worker, seconds=3)

    assert find_renewer(worker) == renewer


def test_runs_in_calls_stay_parallel_after_two_crashes(deployment, runner, cluster):
    cluster.ensure_single_worker("--concurrency", "10")
    names = [*"abcdef"]
    runs = [runner.submit_calls(build_call("read_record", name, gated=True)) for name in names]
    runner.wait_until_calls_start(*names)

    for attempt_count in (2, 3):
        cluster.kill_workers()
        deployment.start_worker()
        expected_names = sorted(names * attempt_count)
        wait_until(lambda expected_names=expected_names: runner.call_log.list_names() == expected_names)
    runner.gate.open()

    assert set(runner.wait_for_outcomes(*runs)) == {"succeeded"}
    assert not any(claim.get("alone") for run in runs for claim in runner.list_events(run, "claim"))
