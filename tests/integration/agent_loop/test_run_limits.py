"""Limits, prices, the daily budget and pauses."""

from threading import Event

import pytest
from agent_loop_setup import ECHO_REPLY, SLOT_COUNT

from errands.errors import Invalid
from errands.testing.process import wait_until
from errands.testing.script import Error, Reply, call
from support.sample_replies import build_usage
from support.scripted_runner import GatedReply
from support.trail_queries import count_states, get_pause_causes

MILLION = 1_000_000


@pytest.mark.parametrize(("max_cost_usd", "expected_turns"), [(0.3, 3), (0.31, 4)])
def test_no_turn_starts_after_max_cost_is_reached(runner, max_cost_usd, expected_turns):
    run = runner.submit_sequence(
        Reply(call("read_counter"), usage=build_usage(0.1)), limits={"max_cost_usd": max_cost_usd}
    )
    run = runner.assert_dies(run, "max_cost_usd")
    assert (run.turns, len(runner.get_requests(run)), run.usage.cost_usd) == (
        expected_turns,
        expected_turns,
        pytest.approx(expected_turns / 10),
    )


def test_failed_attempts_count_towards_max_cost(runner):
    run = runner.submit_sequence(Reply("Half", fault="eof", usage=build_usage(1)), limits={"max_cost_usd": 1})
    runner.assert_dies(run, "max_cost_usd")
    assert len(runner.get_requests(run)) == 1


def test_answer_that_exceeds_max_cost_is_kept(runner):
    run = runner.submit_sequence(Reply("Done.", usage=build_usage(2)), limits={"max_cost_usd": 1, "max_turns": 1})
    assert runner.assert_succeeds(run).usage.cost_usd == 2


def test_max_seconds_accumulates_over_turns_and_claims(runner):
    run = runner.submit_sequence(Reply(call("read_counter"), delay=0.1), limits={"max_seconds": 0.5})
    assert runner.assert_dies(run, "max_seconds").turns < 5
    runner.assert_dies(runner.redrive(run, limits={"max_seconds": 0.4}), "max_seconds")
    assert [event["type"] for event in runner.list_events(run, "reply", "redrive", "death")][-3:] == [
        "death",
        "redrive",
        "death",
    ]


def test_redrive_doubles_an_exhausted_max_seconds(runner):
    run = runner.submit_sequence(Reply(call("read_counter"), delay=0.1), limits={"max_seconds": 0.4})
    run = runner.assert_dies(run, "max_seconds")
    assert runner.assert_dies(runner.redrive(run), "max_seconds").limits.max_seconds == 2 * run.limits.max_seconds


def test_repeated_turns_get_a_notice_at_the_third_and_stop_at_max_repeats(runner):
    first_reply = Reply(call("echo", {"text": "a", "times": 2}), call("echo", {"text": "b"}))
    reordered_reply = Reply("Once more.", call("echo", {"text": "b"}), call("echo", {"times": 2, "text": "a"}))
    run = runner.submit_sequence(first_reply, reordered_reply, first_reply, limits={"max_repeats": 5})
    assert runner.assert_dies(run, "max_repeats").turns == 5
    assert ["repeated the same calls" in request.text for request in runner.get_requests(run)] == [False] * 3 + [
        True,
        False,
    ]


def test_repeat_notice_is_sent_once_across_retries_and_redrives(runner):
    run = runner.submit_sequence(ECHO_REPLY, ECHO_REPLY, ECHO_REPLY, Error(500, retry_after=0), Error(400))
    runner.assert_dies(run, "model_rejected")
    runner.assert_succeeds(runner.redrive(run, "Done."))
    assert [request.text.count("repeated the same calls") for request in runner.get_requests(run)[3:]] == [1, 1, 1]


def test_changing_results_or_calls_do_not_count_as_repeats(runner):
    other_reply = Reply(call("echo", {"text": "hello", "times": 1}))
    polling_run = runner.submit_sequence(*[Reply(call("read_counter"))] * 6, "Done.", limits={"max_repeats": 1})
    varied_run = runner.submit_sequence(
        ECHO_REPLY, ECHO_REPLY, other_reply, ECHO_REPLY, ECHO_REPLY, other_reply, "Done.", limits={"max_repeats": 3}
    )
    for run in (polling_run, varied_run):
        assert runner.assert_succeeds(run).turns == 7
        assert not runner.list_events(run, "notice")


@pytest.mark.parametrize(
    ("agent", "usage", "expected_cost"),
    [
        ("no_tools", {"cache_creation_input_tokens": MILLION, "cache_read_input_tokens": MILLION}, 2.5 + 0.1),
        (
            "no_tools",
            {"cache_creation_input_tokens": MILLION, "cache_creation": {"ephemeral_1h_input_tokens": MILLION}},
            4,
        ),
        ("no_tools", {"server_tool_use": {"web_search_requests": 3}}, 0.03),
        ("no_tools", {"output_tokens": MILLION, "cache_read_input_tokens": None, "server_tool_use": None}, 10),
        ("haiku", {"input_tokens": 100_000, "output_tokens": MILLION}, 0.01 + 0.5),
        ("haiku", {"input_tokens": 100_000, "cache_read_input_tokens": 1, "output_tokens": MILLION}, 5 * 0.51),
        ("discounted", {"input_tokens": MILLION, "output_tokens": MILLION}, 4 + 1),
        ("custom", {"input_tokens": MILLION, "output_tokens": MILLION, "cache_read_input_tokens": MILLION}, 3 + 7 + 3),
    ],
)
def test_cost_uses_built_in_or_configured_prices(runner, agent, usage, expected_cost):
    run = runner.submit_sequence(Reply("Done.", usage=build_usage(0) | usage), agent=agent)
    assert runner.assert_succeeds(run).usage.cost_usd == pytest.approx(expected_cost)


def test_redrive_to_a_model_without_a_price_is_rejected(runner):
    run = runner.submit_sequence(Error(400))
    runner.assert_dies(run, "model_rejected")
    with pytest.raises(Invalid, match="has no price"):
        runner.redrive(run, model="unpriced-model")


def test_daily_budget_is_exceeded_only_by_in_flight_turns_and_resets_the_next_day(deployment, runner):
    is_recovered = Event()
    runs = runner.submit_sequences(
        90,
        lambda _: "Done." if is_recovered.is_set() else Reply(call("read_counter"), usage=build_usage(1)),
        agent="budgeted",
    )
    since = runner.get_run(runs[0]).created_at
    wait_until(
        lambda: (
            get_pause_causes(deployment) == {"budgeted": ["daily_budget"]}
            and "running" not in count_states(deployment, agent="budgeted", since=since)
        )
    )
    spent_usd = sum(len(runner.get_requests(run)) for run in runs)
    assert 30 <= spent_usd < 30 + SLOT_COUNT
    assert deployment.client.summary("agent", agent="budgeted")[0].usage.cost_usd == spent_usd
    assert "daily budget" in runner.get_run(runs[-1]).detail
    runner.assert_succeeds(runner.submit_sequence("Done."))
    assert sum(len(runner.get_requests(run)) for run in runs) == spent_usd
    is_recovered.set()
    deployment.execute_sql("UPDATE errands.activity SET hour = hour - interval '1 day' WHERE agent = 'budgeted'")
    wait_until(lambda: count_states(deployment, agent="budgeted", since=since) == {"succeeded": 90})


def test_paused_agent_finishes_current_turns_and_keeps_runs_queued_until_resumed(deployment, runner):
    started_run = runner.submit_sequence(GatedReply(ECHO_REPLY), "Done.")
    wait_until(lambda: runner.get_requests(started_run))
    deployment.client.pause("default")
    queued_run = runner.submit_sequence("Done.")
    runner.gate.open()
    wait_until(lambda: runner.get_run(started_run).state == "queued")
    assert [kind for kind, _ in runner.get_transcript(started_run)] == ["action", "observation"]
    runner.assert_succeeds(runner.submit_sequence("Done.", agent="no_tools"))
    assert (len(runner.get_requests(started_run)), len(runner.get_requests(queued_run))) == (1, 0)
    assert "paused" in runner.get_run(started_run).detail and "paused" in runner.get_run(queued_run).detail
    deployment.client.resume("default")
    runner.assert_succeeds(started_run)
    runner.assert_succeeds(queued_run)


ACCOUNT_ERRORS = {
    "default": (Error(401, message="invalid x-api-key"), "refused_key"),
    "no_tools": (Error(402, message="Payment is due"), "spend_cap"),
    "haiku": (Error(400, message="You have reached your specified API usage limits."), "spend_cap"),
    "discounted": (Error(429, message="Capped", code="enforced_spend_limit_reached"), "spend_cap"),
    "custom": (Error(429, message="Spent", code="contract_spend_limit_reached", retry_after=1), "spend_cap"),
}


def test_account_errors_keep_runs_queued_until_the_account_recovers(deployment, runner):
    is_recovered, earlier_run = Event(), runner.assert_succeeds(runner.submit_sequence("Done."))
    runs = {
        agent: runner.submit_sequences(
            200, lambda _, error=error: "Done." if is_recovered.is_set() else error, agent=agent
        )
        for agent, (error, _) in ACCOUNT_ERRORS.items()
    }
    since = earlier_run.finished_at
    wait_until(lambda: get_pause_causes(deployment) == {agent: [cause] for agent, (_, cause) in ACCOUNT_ERRORS.items()})
    for agent, (error, cause) in ACCOUNT_ERRORS.items():
        wait_until(lambda agent=agent: count_states(deployment, agent=agent, since=since) == {"queued": 200})
        wait_until(
            lambda agent=agent, cause=cause: deployment.api.get_metric("errands_paused", agent=agent, cause=cause)
        )
        attempted_runs = [run for run in runs[agent] if runner.get_requests(run)]
        assert len(attempted_runs) < 100
        assert runner.list_events(attempted_runs[0], "retry")[0]["request_id"].startswith("req_")
        assert (
            error.message
            in runner.get_run(next(run for run in reversed(runs[agent]) if not runner.get_requests(run))).detail
        )
    is_recovered.set()
    wait_until(
        lambda: all(
            count_states(deployment, agent=agent, since=since) == {"succeeded": 200} for agent in ACCOUNT_ERRORS
        )
    )
    assert not get_pause_causes(deployment)
