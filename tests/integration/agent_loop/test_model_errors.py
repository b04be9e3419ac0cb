"""How a run handles each kind of failed model request."""

import pytest
from agent_loop_setup import ECHO_REPLY

from errands.testing.process import wait_until
from errands.testing.script import Error, Reply, call
from support.sample_replies import build_usage

REQUEST_ID_HEADER = {"request-id": "req_failed"}
TRANSIENT_ERRORS = {
    **{str(status): (Error(status, headers=REQUEST_ID_HEADER), "server") for status in (408, 409, 500, 502, 503, 504)},
    "529": (Error(529, headers=REQUEST_ID_HEADER), "overloaded"),
    "529 as a 500": (Error(500, "overloaded_error", headers=REQUEST_ID_HEADER), "overloaded"),
    "400 to retry": (Error(400, headers=REQUEST_ID_HEADER | {"x-should-retry": "true"}), "server"),
    "429": (Error(429, headers=REQUEST_ID_HEADER), "rate_limit"),
    "429 ramp": (Error(429, code="ramp_limit_exceeded", retry_after=0, headers=REQUEST_ID_HEADER), "rate_limit"),
    "429 schemas": (Error(429, code="schema_compilation_rate_limit_exceeded", headers=REQUEST_ID_HEADER), "rate_limit"),
    "429 until a date": (
        Error(429, headers=REQUEST_ID_HEADER | {"retry-after": "Wed, 21 Oct 2015 07:28:00 GMT"}),
        "rate_limit",
    ),
    "429 infinite": (Error(429, headers=REQUEST_ID_HEADER | {"retry-after": "inf"}), "rate_limit"),
}
STREAM_FAULT_CAUSES = {
    "eof": "connection",
    "drop": "connection",
    "stall": "connection",
    "error": "overloaded",
    None: "connection",
}


@pytest.fixture(scope="module")
def retrying_runs(module_deployment, shared_runner):
    """Runs that back off, by case name. They are submitted together so that their delays overlap."""
    stall_worker = module_deployment[0].start_process("worker", "--agent=short_stall_timeout", STALL_SECONDS="4")
    runs = {name: shared_runner.submit_sequence(error, "Done.") for name, (error, _) in TRANSIENT_ERRORS.items()}
    for fault in STREAM_FAULT_CAUSES:
        usage, final_delta = {"input_tokens": 1000, "output_tokens": 40}, {} if fault else {"stop_reason": None}
        broken_reply = Reply(
            "Half of it.", call("read_counter"), call("read_counter"), fault=fault, usage=usage, delta=final_delta
        )
        complete_reply = Reply("Done.", usage={"input_tokens": 1000, "output_tokens": 5})
        runs[fault] = shared_runner.submit_sequence(
            broken_reply, complete_reply, agent="short_stall_timeout" if fault == "stall" else "default"
        )
    pings = Reply("Half of it.", fault="pings", usage=build_usage(1))
    yield runs | {
        "pings": shared_runner.submit_sequence(pings, agent="short_stall_timeout", limits={"max_seconds": 6}),
        "seconds": shared_runner.submit_sequence(Error(429, retry_after=5), "Done.", limits={"max_seconds": 4}),
        "milliseconds": shared_runner.submit_sequence(
            Error(429, retry_after=900, headers={"retry-after-ms": "1500"}), "Done."
        ),
        "repeated_rate_limits": shared_runner.submit_sequence(*[Error(429, retry_after=0)] * 12, Error(500), "Done."),
        "repeated_errors": shared_runner.submit_sequence(Error(500), Error(500), ECHO_REPLY, Error(500), "Done."),
    }
    stall_worker.kill()


@pytest.mark.parametrize("name", TRANSIENT_ERRORS)
def test_transient_error_is_recorded_and_retried(runner, retrying_runs, name):
    run, (error, cause) = retrying_runs[name], TRANSIENT_ERRORS[name]
    assert runner.assert_succeeds(run).turns == 1
    [retry] = runner.list_events(run, "retry")
    assert (retry["cause"], retry["request_id"]) == (cause, "req_failed")
    assert retry["error"] == f"{error.status} {error.body['error']['type']}: A scripted error"
    assert runner.get_requests(run)[0].body == runner.get_requests(run)[1].body


@pytest.mark.parametrize("fault", STREAM_FAULT_CAUSES)
def test_broken_stream_is_discarded_retried_and_billed(runner, retrying_runs, fault):
    run = retrying_runs[fault]
    run = runner.assert_succeeds(run)
    assert (run.turns, runner.get_transcript(run)) == (1, [("answer", "Done.")])
    [retry] = runner.list_events(run, "retry")
    assert retry["cause"] == STREAM_FAULT_CAUSES[fault] and retry["request_id"].startswith("req_")
    reported_tokens = 40 if fault in ("eof", None) else 1  # Only these two reach `message_delta`.
    assert (run.usage.input_tokens, run.usage.output_tokens) == (2000, 5 + reported_tokens)


def test_max_seconds_interrupts_a_stream_of_only_pings(runner, retrying_runs):
    run = retrying_runs["pings"]
    run = runner.assert_dies(run, "max_seconds")
    [interruption] = runner.list_events(run, "interrupted")
    assert interruption["request_id"].startswith("req_")
    assert (len(runner.get_requests(run)), runner.get_transcript(run), run.usage.input_tokens) == (1, [], 500_000)


@pytest.mark.parametrize(("name", "seconds"), [("seconds", 5), ("milliseconds", 1.5)])
def test_retry_after_is_respected_and_excluded_from_max_seconds(runner, retrying_runs, name, seconds):
    runner.assert_succeeds(retrying_runs[name])
    first, second = runner.get_requests(retrying_runs[name])
    assert second.at - first.at >= seconds


def test_backoff_grows_with_each_failure_of_a_turn(runner, retrying_runs):
    runner.assert_succeeds(retrying_runs["repeated_errors"])
    first, second, next_turn = (
        retry["wait"] for retry in runner.list_events(retrying_runs["repeated_errors"], "retry")
    )
    assert 0.25 <= first <= 0.5 <= second <= 1 and next_turn <= 0.5


def test_rate_limits_do_not_increase_backoff(runner, retrying_runs):
    runner.assert_succeeds(retrying_runs["repeated_rate_limits"])
    assert runner.list_events(retrying_runs["repeated_rate_limits"], "retry")[12]["wait"] <= 0.5


def test_backoff_has_jitter(runner, retrying_runs):
    names = "408", "409", "500", "502", "503"
    for name in names:
        runner.assert_succeeds(retrying_runs[name])
    assert len({runner.list_events(retrying_runs[name], "retry")[0]["wait"] for name in names}) > 1


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        *((Error(status, headers=REQUEST_ID_HEADER), "model_rejected") for status in (400, 413, 422)),
        (
            Error(400, message="The block is bound to a different conversation", headers=REQUEST_ID_HEADER),
            "model_rejected",
        ),
        (Error(500, headers=REQUEST_ID_HEADER | {"x-should-retry": "false"}), "model_rejected"),
        (
            Error(400, message="prompt is too long: 1000001 tokens > 1000000 maximum", headers=REQUEST_ID_HEADER),
            "context_full",
        ),
    ],
)
def test_permanent_error_ends_the_run_with_its_message_and_request_id(runner, error, reason):
    run = runner.submit_sequence(error, "Done.")
    detail = runner.assert_dies(run, reason).detail
    assert detail == f"{error.status} {error.body['error']['type']}: {error.message} (request req_failed)"
    assert [event["request_id"] for event in runner.list_events(run, "retry", "failure")] == ["req_failed"]


def test_api_key_in_an_error_message_is_masked(deployment, runner):
    key = deployment.env["ANTHROPIC_API_KEY"]
    run = runner.submit_sequence(Error(400, message=f"{key} may not \0 \ud800"))
    assert key not in runner.assert_dies(run, "model_rejected").detail + str(
        runner.list_events(run, "failure", "death")
    )


def test_long_backoff_requeues_the_run_until_the_retry_deadline(runner):
    cases = [
        (runner.submit_sequence(Error(529, retry_after=600), Error(500, retry_after=0), "Done."), 600, True),
        (runner.submit_sequence(Error(529, retry_after=3600), Error(500)), 3600, False),
        (
            runner.submit_sequence(Error(529, retry_after=3600), ECHO_REPLY, Error(500, retry_after=0), "Done."),
            3600,
            True,
        ),
        (
            runner.submit_sequence(Error(429, retry_after=80_000), Error(429, retry_after=0), Error(500), "Done."),
            80_000,
            True,
        ),
        (runner.submit_sequence(Error(429, retry_after=86_400), Error(429)), 86_400, False),
    ]
    for run, seconds, _ in cases:
        run, remaining_seconds = runner.skip_backoff(run)
        assert run.state == "queued" and "A scripted error" in run.detail
        assert seconds - 60 < remaining_seconds < seconds + 1
    for run, _, should_succeed in cases:
        runner.assert_succeeds(run) if should_succeed else runner.assert_dies(run, "model_unavailable")


def test_runs_survive_an_unreachable_model(deployment, module_deployment, runner, retrying_runs):
    for run in retrying_runs.values():
        runner.wait_until_settled(run)
    module_deployment[1].stop()
    try:
        runs = runner.submit_sequences(5, "Done.")
        wait_until(lambda: all(runner.list_events(run, "retry") for run in runs))
    finally:
        module_deployment[1].start()
    for run in runs:
        runner.assert_succeeds(run)
        assert {retry["cause"] for retry in runner.list_events(run, "retry")} == {"connection"}
    assert deployment.workers[-1].get_metric("errands_model_errors_total", type="connection") >= 5
