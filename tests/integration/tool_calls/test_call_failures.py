"""Timeouts, concurrency limits, retries and unknown outcomes."""

import pytest

from errands.errors import Invalid
from errands.testing.script import call
from support.sample_replies import build_calls

LOOKUP_CALL = call("lookup", {"key": "k", "size": 2}, "other")


@pytest.mark.parametrize("name", ["hang", "hang_async"])
def test_hanging_idempotent_calls_time_out_without_exhausting_the_worker(runner, name):
    results = runner.wait_for_results(runner.submit_calls(*(call(name) for _ in range(64))))
    assert list(results.values()) == [("The call timed out after 0.2 s.", True)] * 64
    assert runner.call_tool("echo_truncated", {"text": "still here"}) == ("still here", False)


@pytest.mark.parametrize(
    ("name", "input", "expected_message"),
    [
        ("hang_unsafe", {}, "The call timed out after 0.2 s."),
        ("hang_unsafe_async", {}, "The call timed out after 0.2 s."),
        ("raise_error", {"mode": "timeout"}, "TimeoutError"),
        ("charge", {}, "The bank did not answer."),
        ("charge", {"in_group": True}, "The bank did not answer."),
    ],
)
def test_unsafe_call_without_a_result_ends_the_run_after_the_other_calls(runner, name, input, expected_message):
    run = runner.run_calls(call(name, input, "lost"), LOOKUP_CALL)
    assert (run.state, run.reason) == ("dead", "unknown_outcome")
    assert [tool_call.model_dump() for tool_call in run.unknown_calls] == [
        {"tool_use_id": "lost", "tool": name, "input": input}
    ]
    assert [step.content["error"] for step in runner.list_event_steps(run, "unknown")] == [expected_message]
    assert runner.get_observations(run) == {"other": ("kk", False)}


def test_result_that_arrives_while_the_event_loop_is_blocked_is_not_a_timeout(runner):
    assert runner.call_tool("block_event_loop") == ("in time", False)


def test_redrive_must_resolve_every_unknown_call(deployment, runner):
    run = runner.run_calls(*build_calls("charge", repeated={}, completed={}, failed={}))
    with pytest.raises(Invalid, match="resolve"):
        deployment.client.redrive(run, resolve={"repeated": "rerun"})


def test_redrive_applies_each_resolution_and_a_rerun_reuses_the_key(deployment, runner):
    run = runner.run_calls(*build_calls("charge", repeated={}, completed={}, failed={}))
    first_keys = runner.call_log.list_keys()
    resolve = {
        "repeated": "rerun",
        "completed": {"result": {"id": 7}},
        "failed": {"result": "declined", "is_error": True},
    }
    results = runner.wait_for_results(deployment.client.redrive(run, resolve=resolve))
    assert results == {"repeated": ("charged", False), "completed": ('{"id":7}', False), "failed": ("declined", True)}
    assert (
        len(runner.call_log.list_keys()) == 4
        and len(set(first_keys)) == 3
        and runner.call_log.list_keys()[-1] in first_keys
    )


@pytest.mark.parametrize(
    ("input", "result", "retry_count"),
    [
        ({"failures": 2}, ("succeeded", False), 2),
        ({"failures": 9}, ("ConnectionError: attempt 3", True), 2),
        ({"failures": 9, "is_permanent": True}, ("attempt 1", True), 0),
    ],
)
def test_failed_attempts_are_recorded_and_share_an_idempotency_key(runner, input, result, retry_count):
    run = runner.submit_calls(call("fail_then_succeed", input, "only"))
    assert runner.wait_for_results(run) == {"only": result}
    attempts = [(step.tool_use_id, step.content["error"]) for step in runner.list_event_steps(run, "tool_retry")]
    assert attempts == [("only", f"ConnectionError: attempt {n + 1}") for n in range(retry_count)]
    assert runner.call_log.list_keys() == runner.call_log.list_keys()[:1] * (retry_count + 1)


def test_concurrency_limit_spans_runs_and_its_wait_is_excluded_from_the_timeout(deployment, runner):
    # At concurrency=2, these calls take twice the tool's timeout in total.
    runs = [runner.submit_calls(*(call("count_concurrent_calls") for _ in range(10))) for _ in range(4)]
    results = [
        result for run in runs for result in runner.get_observations(deployment.wait_until_settled(run)).values()
    ]
    assert len(results) == 40
    assert set(results) - {("1", False)} == {("2", False)}
