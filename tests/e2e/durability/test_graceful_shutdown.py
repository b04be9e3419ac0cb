"""A graceful shutdown loses no work."""

from errands.testing import Reply
from errands.testing.process import wait_until
from support.cluster import CONFIG, build_call  # noqa: F401
from support.scripted_runner import ENDLESS_REPLY, GatedReply

OPTIONS = {"workers": 0, "env": {"LEASE_SECONDS": "30"}}


def begin_shutdown(worker):
    worker.terminate()
    wait_until(lambda: any(line["event"] == "worker stopping" for line in worker.read_logs()))


def test_work_finished_within_the_grace_period_is_kept_and_nothing_new_starts(model, runner, cluster):
    worker = cluster.ensure_single_worker("--grace", "600")
    requesting_run = runner.submit(GatedReply(Reply(build_call("send_message", "a"))))
    calling_run = runner.submit(
        Reply(build_call("read_record", "b", gated=True), build_call("send_message", "c", gated=True))
    )
    wait_until(lambda: runner.get_requests(requesting_run))
    runner.wait_until_calls_start("b", "c")

    begin_shutdown(worker)
    late_run = runner.submit()
    runner.gate.open()

    assert worker.wait(60) == 0
    assert list(map(runner.get_state, [requesting_run, calling_run, late_run])) == ["queued"] * 3
    assert (runner.call_log.list_names(), len(model.requests)) == (["b", "c"], 2)

    cluster.ensure_single_worker("--grace", "0")
    assert set(runner.wait_for_outcomes(requesting_run, calling_run, late_run)) == {"succeeded"}
    assert (runner.call_log.list_names(), len(model.requests)) == (["a", "b", "c"], 5)


def test_after_the_grace_period_only_unsafe_calls_are_awaited_and_no_retry_is_used(runner, cluster):
    worker = cluster.ensure_single_worker("--grace", "0")
    streaming_run = runner.submit(ENDLESS_REPLY)
    reading_run = runner.submit(Reply(build_call("read_record", "a", gated=True)))
    sending_run = runner.submit(Reply(build_call("send_message", "b", gated=True)))
    runs = streaming_run, reading_run, sending_run
    wait_until(lambda: runner.get_requests(streaming_run))
    runner.wait_until_calls_start("a", "b")

    begin_shutdown(worker)
    wait_until(lambda: list(map(runner.get_state, runs)) == ["queued", "queued", "running"])
    assert worker.poll() is None
    runner.gate.open()
    assert worker.wait(60) == 0
    assert runner.list_observed_contents(sending_run) == ["sent b"]

    cluster.ensure_single_worker("--grace", "0")
    assert set(runner.wait_for_outcomes(*runs)) == {"succeeded"}
    assert runner.call_log.list_names() == ["a", "a", "b"]
    for run in runs:
        assert [event["cause"] for event in runner.list_events(run, "handoff")] == ["shutdown"]
        assert not {"retry", "tool_retry", "takeover"} & {event["type"] for event in runner.list_events(run)}


def test_hung_tool_does_not_prevent_exit(deployment, runner, cluster):
    worker = cluster.ensure_single_worker("--grace", "0")
    run = runner.submit(Reply(build_call("hang", "a", in_thread=True), build_call("hang", "b", in_thread=False)))
    runner.wait_until_calls_start("a", "b")

    worker.terminate()

    assert worker.wait(60) == 0
    assert runner.get_state(run) == "queued"
    assert deployment.execute_sql("SELECT id FROM errands.workers") == []
