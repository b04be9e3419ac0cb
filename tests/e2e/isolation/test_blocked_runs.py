"""Runs that wait for a tool, a rate limit or a row lock do not delay other runs."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
import pytest

from errands.testing import Error, Reply
from errands.testing.process import wait_until
from support.cluster import build_call
from support.row_locks import lock_run_rows
from support.scripted_runner import ENDLESS_REPLY

CONFIG = Path(__file__).with_name("errands.toml")
OPTIONS = {"workers": 0, "env": {"LEASE_SECONDS": "5"}}
SLOT_COUNT = 4


@pytest.fixture(autouse=True)
def worker(cluster):
    return cluster.ensure_single_worker("--concurrency", str(SLOT_COUNT))


@pytest.mark.parametrize("agent", ["other", "default"])
def test_high_priority_run_starts_while_all_slots_wait_for_a_tool(runner, agent):
    backlog = runner.submit_sequences(3 * SLOT_COUNT, Reply(build_call("read_serially", "a")), "Done.")
    wait_until(lambda: all(runner.list_events(run, "reply") for run in backlog[:SLOT_COUNT]))

    runner.assert_succeeds(runner.submit(agent=agent, priority="high"))

    assert runner.call_log.list_names() == ["a"]


def test_locked_running_run_delays_only_itself(deployment, runner):
    locked_run, *other_runs = [runner.submit_calls(build_call("send_message", name, gated=True)) for name in "abc"]
    runner.wait_until_calls_start(*"abc")

    with lock_run_rows(deployment.database_url, locked_run.id):
        runner.gate.open()
        assert runner.wait_for_outcomes(*other_runs) == ["succeeded", "succeeded"]
        runner.assert_succeeds(runner.submit())
        assert runner.get_state(locked_run) == "running"

    assert runner.wait_for_results(locked_run) == {"a": ("sent a", False)}


def test_locked_queued_run_delays_only_itself(deployment, runner):
    runner.client.pause("default")
    locked_run, other_run = runner.submit(), runner.submit()

    with lock_run_rows(deployment.database_url, locked_run.id):
        runner.client.resume("default")
        runner.assert_succeeds(other_run)
        assert runner.get_state(locked_run) == "queued"

    runner.assert_succeeds(locked_run)


def test_other_agent_starts_while_all_slots_wait_for_a_rate_limit(runner):
    backlog = runner.submit_sequences(3 * SLOT_COUNT, Error(429, retry_after=4.5))
    wait_until(lambda: all(map(runner.get_requests, backlog[:SLOT_COUNT])))

    run = runner.assert_succeeds(runner.submit(agent="other", priority="high"))

    # A rate-limited run is requeued at its fourth retry, which would also free a slot.
    [claim] = runner.list_event_steps(run, "claim")
    handoffs = [*runner.list_event_steps(limited_run, "handoff") for limited_run in backlog]
    assert [handoff for handoff in handoffs if handoff.at < claim.at] == []


def test_cancels_of_a_locked_run_do_not_exhaust_the_api_connections(deployment, runner):
    locked_run = runner.submit(ENDLESS_REPLY)
    wait_until(lambda: runner.get_requests(locked_run))

    with ThreadPoolExecutor(15) as threads, lock_run_rows(deployment.database_url, locked_run.id):
        cancels = [threads.submit(runner.client.cancel, locked_run) for _ in range(15)]
        for _ in range(3):
            runner.assert_succeeds(runner.submit())
        assert not deployment.execute_sql(
            "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
        )
        assert not any(cancel.done() for cancel in cancels)

    assert runner.wait_for_outcomes(locked_run) == ["cancelled"]


def test_bulk_action_applies_to_every_run_except_a_locked_one(deployment, runner):
    submission = {"goal": "Later", "not_before": "2999-01-01T00:00:00Z", "tenant": "bulk"}
    locked_run = runner.client.submit_many([submission] * 600)[-1]
    headers = {"authorization": f"Bearer {deployment.env['ERRANDS_API_KEY']}"}

    with lock_run_rows(deployment.database_url, locked_run.id), httpx2.Client(timeout=60, trust_env=False) as http:
        response = http.post(f"{deployment.url}/v1/bulk/cancel", json={"filter": {"tenant": "bulk"}}, headers=headers)

    assert (response.status_code, response.json()["code"]) == (503, "run_locked")
    assert [run.id for run in runner.client.runs(tenant="bulk", state="queued")] == [locked_run.id]
    runner.client.cancel(locked_run)
