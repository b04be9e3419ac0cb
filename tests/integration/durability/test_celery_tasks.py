"""Runs execute as Celery tasks, bounded by the slot count, and duplicate messages have no effect."""

import json
import re
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

import pytest

from errands.errors import Conflict
from errands.testing import Reply
from errands.testing.process import wait_until
from support.cluster import CONFIG, build_call  # noqa: F401

OPTIONS = {"workers": 0, "env": {"LEASE_SECONDS": "30"}}
SLOT_COUNT = 4


@pytest.fixture
def worker(cluster):
    return cluster.ensure_single_worker("--concurrency", str(SLOT_COUNT))


def run_inspect_command(deployment, subcommand):
    """Return the only worker's reply to `celery inspect`, or None on a timeout."""
    command = [sys.executable, "-m", "celery", "-b", deployment.redis.url, "inspect", subcommand, "--json"]
    process = subprocess.run(command, capture_output=True, text=True)
    return None if process.returncode else next(iter(json.loads(process.stdout).values()))


def test_celery_inspect_shows_the_worker_and_its_runs(deployment, cluster, worker):
    runs = cluster.fill_slots(SLOT_COUNT)

    assert wait_until(lambda: run_inspect_command(deployment, "ping")) == {"ok": "pong"}
    tasks = wait_until(lambda: run_inspect_command(deployment, "active"))
    assert sorted((task["name"], *task["args"]) for task in tasks) == sorted(("errands.work", run.id) for run in runs)


def test_redis_keeps_no_unacknowledged_copy_of_a_message(cluster, worker):
    cluster.deliver_messages(str(uuid.uuid4()))
    cluster.fill_slots(SLOT_COUNT)

    unexpected_keys = [key for key in cluster.redis.scan_iter() if not re.search(rb"pidbox|^_kombu.binding", key)]
    assert unexpected_keys == []


def test_worker_does_not_retain_delivery_tags(runner, cluster, worker):
    cluster.deliver_messages(*(str(uuid.uuid4()) for _ in range(100)))

    run = runner.submit(Reply(build_call("count_delivery_tags", "a")))
    assert runner.wait_for_outcomes(run) == ["succeeded"]
    assert int(*runner.list_observed_contents(run)) <= 2 * SLOT_COUNT


def test_message_for_a_running_settled_or_unknown_run_has_no_effect(deployment, runner, cluster, worker):
    running_run = runner.submit(Reply(build_call("send_message", "a", gated=True)))
    waiting_run = runner.submit(Reply(build_call("send_with_approval", "b")))
    dead_run = runner.submit(Reply(build_call("send_unconfirmed", "c")))
    succeeded_run = runner.submit()
    assert runner.wait_for_outcomes(waiting_run, dead_run, succeeded_run) == ["waiting", "unknown_outcome", "succeeded"]
    runner.wait_until_calls_start("a")
    runs = running_run, waiting_run, dead_run, succeeded_run
    trails_before = list(map(deployment.client.steps, runs))

    cluster.deliver_messages(*[run.id for run in runs] * 2, str(uuid.uuid4()), "no id at all")
    wait_until(lambda: set(cluster.list_active_run_ids()) <= {running_run.id})

    assert list(map(deployment.client.steps, runs)) == trails_before
    runner.gate.open()
    assert runner.wait_for_outcomes(running_run) == ["succeeded"]
    assert runner.call_log.list_names() == ["a", "c"]


def test_worker_never_exceeds_its_concurrency(deployment, runner, cluster, worker):
    runs = deployment.client.submit_many(
        [runner.build_submission(Reply(build_call("read_record", "a"), delay=0.1)) for _ in range(60)]
    )
    wait_until(lambda: runner.call_log.list_names())
    cluster.redis.flushall()

    assert set(runner.wait_for_outcomes(*runs)) == {"succeeded"}
    trails = list(map(deployment.client.steps, runs))
    changes = sorted([(steps[2].at, 1) for steps in trails] + [(steps[-1].at, -1) for steps in trails])
    assert max(accumulate(change for _, change in changes)) == SLOT_COUNT


def test_only_one_concurrent_redrive_takes_effect(deployment, runner, worker):
    run = runner.submit(Reply(build_call("send_unconfirmed", "a")), Reply(build_call("read_record", "b", gated=True)))
    assert runner.wait_for_outcomes(run) == ["unknown_outcome"]

    with ThreadPoolExecutor(8) as executor:
        futures = [executor.submit(deployment.client.redrive, run, resolve={"a": {"result": "sent"}}) for _ in range(8)]

    assert sum(isinstance(future.exception(), Conflict) for future in futures) == 7
    assert (len(runner.list_events(run, "redrive")), runner.list_observed_contents(run)) == (1, ["sent"])


def test_concurrent_submissions_with_one_idempotency_key_create_one_run(deployment, runner, worker):
    submission = runner.build_submission(Reply(build_call("send_message", "a")))

    with ThreadPoolExecutor(8) as executor:
        runs = list(executor.map(lambda _: deployment.client.submit(**submission, idempotency_key="order-1"), range(8)))

    assert {run.id for run in runs} == {run.id for run in deployment.client.runs(metadata=submission["metadata"])}
    assert runner.wait_for_outcomes(*deployment.client.runs(metadata=submission["metadata"])) == ["succeeded"]
    assert runner.call_log.list_names() == ["a"]
