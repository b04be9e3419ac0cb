"""A tool that blocks its thread, the users' event loop or the interpreter harms no other run."""

from pathlib import Path

import pytest

from errands.testing import call
from errands.testing.process import wait_until
from support.call_log import Gate
from support.cluster import build_call

CONFIG = Path(__file__).with_name("errands.toml")
OPTIONS = {"workers": 0}


@pytest.mark.parametrize(
    ("tool_name", "block_seconds", "stuck_seconds"),
    [("hold_gil", 5, 30), ("hold_gil", 8, 3), ("block_user_loop", 5, 3)],
)
def test_block_longer_than_the_lease_interrupts_no_run(
    deployment, runner, cluster, tmp_path, tool_name, block_seconds, stuck_seconds
):
    cluster.kill_workers()
    deployment.start_worker(STUCK_SECONDS=str(stuck_seconds))
    names = [f"other-{index}" for index in range(5)]
    other_runs = [runner.submit_calls(build_call("send_message", name, gated=True)) for name in names]
    blocking_run = runner.submit_calls(build_call(tool_name, "blocking", seconds=block_seconds))
    runner.wait_until_calls_start("blocking", *names)
    cluster.wait_for_lease_renewals(deployment.start_worker(), seconds=2)

    Gate(tmp_path, "block_start").open()
    runner.wait_until_settled(blocking_run)
    runner.gate.open()

    runs = [blocking_run, *other_runs]
    assert runner.wait_for_outcomes(*runs) == ["succeeded"] * len(runs)
    assert [len(runner.list_events(run, "claim")) for run in runs] == [1] * len(runs)


def test_blocking_coroutine_is_logged_with_its_tool_and_stack(runner, cluster, tmp_path):
    worker = cluster.ensure_single_worker("--concurrency", "10")
    Gate(tmp_path, "block_start").open()
    runner.run_calls(build_call("block_user_loop", "blocking"))

    [warning] = wait_until(lambda: [line for line in worker.read_logs() if "is blocking" in line["event"]])
    assert warning["tool"] == "block_user_loop"
    assert "isolation_tools.py" in warning["stack"]
    assert "time.sleep(seconds)" in warning["stack"]


def test_blocking_coroutine_does_not_time_out_another_call(runner, cluster):
    cluster.ensure_single_worker("--concurrency", "10")
    runner.submit_calls(build_call("block_user_loop", "blocking"))
    runner.wait_until_calls_start("blocking")

    assert runner.call_tool("await_end_of_block", {"name": "other"}) == ("completed", False)


def test_toolset_and_its_tools_share_one_event_loop(runner, cluster):
    cluster.ensure_single_worker("--concurrency", "10")
    assert runner.call_tool("compare_loops") == ("same", False)


def test_held_gil_does_not_time_out_another_call(runner, cluster):
    cluster.ensure_single_worker("--concurrency", "10")
    runner.submit_calls(build_call("hold_gil", "blocking", seconds=5))
    runner.wait_until_calls_start("blocking")

    assert runner.call_tool("await_end_of_gil_hold", {"name": "other"}) == ("completed", False)


def test_blocking_approval_rule_requires_an_approval_and_does_not_stop_the_worker(deployment, runner, cluster):
    cluster.kill_workers()
    worker = deployment.start_worker(STUCK_SECONDS="3")

    assert runner.wait_for_outcomes(runner.submit_calls(call("pay_after_slow_rule"))) == ["waiting"]
    assert worker.poll() is None
