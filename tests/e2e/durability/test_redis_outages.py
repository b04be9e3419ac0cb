"""Runs finish without Redis, and notifications and Celery messages arrive again once it recovers."""

import os
import signal
from contextlib import contextmanager

import pytest

from errands.testing import Reply
from errands.testing.process import wait_until
from support.cluster import CONFIG, build_call  # noqa: F401

OPTIONS = {"workers": 0}
SLOT_COUNT = 3


@contextmanager
def flush_redis(deployment, cluster):
    cluster.redis.flushall()
    yield


@contextmanager
def kill_redis(deployment, cluster):
    deployment.redis.kill()
    try:
        yield
    finally:
        deployment.redis.start()


@contextmanager
def freeze_redis(deployment, cluster):
    os.kill(deployment.redis.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(deployment.redis.pid, signal.SIGCONT)


@contextmanager
def exhaust_redis_memory(deployment, cluster):
    """Exhaust Redis's memory and disconnect its clients, which need writes to reconnect."""
    cluster.redis.flushall()
    cluster.redis.config_set("maxmemory", 1)
    cluster.redis.client_kill_filter(_type="normal")
    try:
        yield
    finally:
        cluster.redis.config_set("maxmemory", 0)


@contextmanager
def publish_malformed_message(deployment, cluster):
    cluster.redis.lpush("errands.default", "this is no message")
    yield


@pytest.mark.parametrize(
    "outage", [flush_redis, kill_redis, freeze_redis, exhaust_redis_memory, publish_malformed_message]
)
def test_runs_are_accepted_and_finish_during_a_redis_outage(deployment, runner, cluster, outage):
    worker = cluster.ensure_single_worker("--concurrency", str(SLOT_COUNT))
    earlier_runs = [
        runner.submit(Reply(build_call("send_message", f"run-{n}", gated=True))) for n in range(2 * SLOT_COUNT)
    ]
    wait_until(lambda: len(runner.call_log.list_names()) == SLOT_COUNT)

    with outage(deployment, cluster):
        outage_runs = [
            runner.submit(Reply(build_call("send_message", f"run-{n}"))) for n in range(2 * SLOT_COUNT, 3 * SLOT_COUNT)
        ]
        runner.gate.open()
        assert set(runner.wait_for_outcomes(*earlier_runs, *outage_runs)) == {"succeeded"}

    assert runner.call_log.list_names() == [f"run-{n}" for n in range(3 * SLOT_COUNT)]
    cluster.wait_until_worker_uses_redis()
    cluster.wait_until_notification_is_published()
    cluster.fill_slots(SLOT_COUNT)
    assert worker.poll() is None


def test_backlog_is_claimed_exactly_once_after_redis_is_flushed(deployment, runner, cluster):
    cluster.ensure_single_worker("--concurrency", str(SLOT_COUNT))
    blocking_runs = cluster.fill_slots(SLOT_COUNT)
    backlog = deployment.client.submit_many([runner.build_submission() for _ in range(10)], priority="low")

    cluster.redis.flushall()
    for run in blocking_runs:
        deployment.client.cancel(run)

    assert set(runner.wait_for_outcomes(*backlog)) == {"succeeded"}
    assert [len(runner.list_events(run, "claim")) for run in backlog] == [1] * 10
