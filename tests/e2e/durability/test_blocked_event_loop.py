"""A tool may block the users' event loop, but only for 4 times `stuck_seconds`."""

from errands.testing import Reply
from errands.testing.process import wait_until
from support.cluster import CONFIG, build_call  # noqa: F401
from support.scripted_runner import GatedReply

OPTIONS = {"workers": 0, "env": {"LEASE_SECONDS": "3"}}


def test_event_loop_blocked_beyond_the_lease_causes_no_takeover(deployment, runner, cluster):
    deployment.start_worker(STUCK_SECONDS="300")
    other_runs = runner.submit(GatedReply("Done.")), runner.submit(Reply(build_call("send_message", "a", gated=True)))
    wait_until(lambda: runner.get_requests(other_runs[0]) and runner.call_log.list_names())
    run = runner.submit(Reply(build_call("block_event_loop", "b")))
    runner.wait_until_calls_start("b")

    cluster.wait_for_lease_renewals(deployment.start_worker(), seconds=4)
    runner.gate.open()

    assert set(runner.wait_for_outcomes(run, *other_runs)) == {"succeeded"}
    assert [len(runner.list_events(checked_run, "claim")) for checked_run in (run, *other_runs)] == [1, 1, 1]


def test_stuck_event_loop_exits_the_worker_and_logs_the_location(deployment, runner, cluster):
    cluster.kill_workers()
    worker = deployment.start_worker(STUCK_SECONDS="3")
    runner.submit(Reply(build_call("block_event_loop", "a")))

    assert worker.wait(60) == 1
    assert worker.read_logs()[-1]["event"] == "the event loop is stuck; exiting"
    assert "durability_tools.py" in worker.read_logs()[-1]["at"]
