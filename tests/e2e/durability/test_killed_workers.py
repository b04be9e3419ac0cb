"""After `kill -9`, only unfinished work is repeated or becomes unknown."""

from errands.testing import Reply
from errands.testing.process import wait_until
from support.cluster import CONFIG, build_call  # noqa: F401
from support.scripted_runner import ENDLESS_REPLY, GatedReply


def test_takeover_keeps_observations_and_reruns_only_idempotent_calls(deployment, runner, cluster):
    worker = cluster.ensure_single_worker()
    safe_run = runner.submit(
        Reply(
            build_call("send_message", "a"), build_call("read_record", "b"), build_call("read_record", "c", gated=True)
        )
    )
    unsafe_run = runner.submit(
        Reply(
            build_call("send_message", "x"), build_call("read_record", "y"), build_call("send_message", "z", gated=True)
        )
    )
    streaming_run = runner.submit(Reply(build_call("send_message", "m")), ENDLESS_REPLY)
    runner.wait_until_calls_start("c", "z")
    wait_until(
        lambda: (
            len(runner.list_observed_contents(safe_run) + runner.list_observed_contents(unsafe_run)) == 4
            and runner.get_requests(streaming_run)[1:]
        )
    )

    worker.kill()
    runner.gate.open()
    replacement_worker = cluster.ensure_single_worker()

    assert runner.wait_for_outcomes(safe_run, unsafe_run, streaming_run) == [
        "succeeded",
        "unknown_outcome",
        "succeeded",
    ]
    assert runner.call_log.list_names() == ["a", "b", "c", "c", "m", "x", "y", "z"]
    assert runner.list_observed_contents(safe_run) == ["read b", "read c", "sent a"]
    assert [call.tool_use_id for call in deployment.client.get(unsafe_run).unknown_calls] == ["z"]
    assert [request.turn for request in runner.get_requests(safe_run)] == [0, 1]
    assert [request.turn for request in runner.get_requests(streaming_run)] == [0, 1, 1]
    assert replacement_worker.get_metric("errands_takeovers_total") == 3


def test_redrive_resolves_interrupted_calls_and_a_rerun_reuses_the_key(deployment, runner, cluster):
    worker = cluster.ensure_single_worker()
    run = runner.submit(
        Reply(
            build_call("send_message", "a", gated=True),
            build_call("send_message", "b", gated=True),
            build_call("read_record", "c", gated=True),
        )
    )
    runner.wait_until_calls_start("a", "b", "c")
    worker.kill()
    runner.gate.open()
    cluster.ensure_single_worker()
    assert runner.wait_for_outcomes(run) == ["unknown_outcome"]

    deployment.client.redrive(run, resolve={"a": "rerun", "b": {"result": "already sent"}})

    assert runner.wait_for_outcomes(run) == ["succeeded"]
    assert runner.call_log.list_names() == ["a", "a", "b", "c", "c"]
    assert [result["content"] for result in runner.get_requests(run)[1].results] == ["sent a", "already sent", "read c"]
    assert [len(set(runner.call_log.list_keys(name))) for name in "abc"] == [1, 1, 1]
    assert len({key for _, key in runner.call_log.read_entries()}) == 3


def test_run_cancelled_while_its_worker_is_dead_starts_no_call(deployment, runner, cluster):
    worker = cluster.ensure_single_worker()
    run = runner.submit(Reply(build_call("read_record", "a", gated=True), build_call("send_message", "b", gated=True)))
    runner.wait_until_calls_start("a", "b")
    worker.kill()

    deployment.client.cancel(run)
    cluster.ensure_single_worker()

    assert runner.wait_for_outcomes(run) == ["cancelled"]
    assert runner.call_log.list_names() == ["a", "b"]


def test_taken_over_run_is_scheduled_before_the_backlog(deployment, model, runner, cluster):
    worker = cluster.ensure_single_worker()
    started_run = runner.submit(Reply(build_call("read_record", "started", gated=True)), priority="low")
    runner.wait_until_calls_start("started")
    worker.kill()
    dead_worker_id = runner.list_events(started_run, "claim")[0]["worker"]
    wait_until(lambda: not deployment.execute_sql("SELECT id FROM errands.workers WHERE id = :id", id=dead_worker_id))
    # Restore the released lease, to delay the takeover until the only slot is in use.
    insert_lease_query = """
        INSERT INTO errands.workers (id, agents, slots, expires_at) VALUES (:id, '{}', 1, now() + interval '1 hour')"""
    deployment.execute_sql(insert_lease_query, id=dead_worker_id)
    blocking_run = runner.submit(GatedReply("Done."), priority="high")
    cluster.ensure_single_worker("--concurrency", "1")
    wait_until(lambda: runner.get_requests(blocking_run))
    deployment.execute_sql("DELETE FROM errands.workers WHERE id = :id", id=dead_worker_id)
    backlog = [runner.submit(priority="high") for _ in range(10)]
    wait_until(lambda: runner.get_state(started_run) == "queued")

    runner.gate.open()

    assert set(runner.wait_for_outcomes(started_run, *backlog)) == {"succeeded"}
    request_order = [request.goal for request in model.requests[2:]]
    assert request_order.index(started_run.goal) == 0
