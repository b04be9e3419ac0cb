"""Retry delays, retry exhaustion and crash suspects."""

import random

import pytest

from errands.domain import events, retry_policy
from errands.domain.retry_policy import (
    compute_call_delay,
    compute_request_delay,
    compute_toolset_delay,
    find_exhaustion_reason,
    is_crash_suspect,
    should_requeue,
)
from errands.domain.run_state import RunState
from errands.domain.steps import StepRecord, build_event_step, build_observation

OUTAGE_SECONDS = 100
TAKEOVER = events.Takeover(worker="new", lost="old")


@pytest.fixture(autouse=True)
def seed_jitter(monkeypatch):
    monkeypatch.setattr(retry_policy, "random", random.Random(0))


def build_retry(cause, wait=0, seconds=None):
    return events.Retry(cause=cause, wait=wait, seconds=seconds, error="failed")


def build_state(*trail_events):
    return RunState(map(build_event_step, trail_events))


def build_state_in_call(crash_count):
    state = build_state(events.Reply(stop_reason="tool_use"))
    block = {"type": "tool_use", "id": "a", "name": "read", "input": {}}
    state.apply_step(StepRecord.from_data("action", block, "a", "read"))
    for _ in range(crash_count):
        state.apply_step(build_event_step(TAKEOVER))
    return state


@pytest.mark.parametrize(("retry_count", "expected_reason"), [(0, None), (1, None), (2, "invalid_output")])
def test_malformed_reply_is_retried_twice(retry_count, expected_reason):
    state = build_state(*[build_retry("malformed")] * retry_count)
    assert find_exhaustion_reason(state, "malformed", OUTAGE_SECONDS) == expected_reason


@pytest.mark.parametrize(("request_seconds", "expected_reason"), [(9, None), (10, "model_unavailable")])
def test_outage_sums_delays_and_request_durations_across_causes(request_seconds, expected_reason):
    retries = build_retry("overloaded", 30), build_retry("server", 30), build_retry("connection", 30, request_seconds)
    assert find_exhaustion_reason(build_state(*retries), "server", OUTAGE_SECONDS) == expected_reason


@pytest.mark.parametrize(("wait", "expected_reason"), [(86_399, None), (86_400, "model_unavailable")])
def test_rate_limit_is_retried_for_one_day(wait, expected_reason):
    state = build_state(build_retry("rate_limit", wait))
    assert find_exhaustion_reason(state, "rate_limit", OUTAGE_SECONDS) == expected_reason


def test_rate_limited_time_is_excluded_from_an_outage():
    assert find_exhaustion_reason(build_state(build_retry("rate_limit", 1000)), "server", OUTAGE_SECONDS) is None


@pytest.mark.parametrize("event", [events.Reply(stop_reason="end_turn"), events.Redrive(by="operator", limits={})])
def test_reply_or_redrive_resets_the_outage(event):
    assert find_exhaustion_reason(build_state(build_retry("server", 1000), event), "server", OUTAGE_SECONDS) is None


@pytest.mark.parametrize(
    ("cause", "retry_count", "max_delay"),
    [
        ("server", 0, 0.5),
        ("server", 1, 1),
        ("connection", 3, 4),
        ("overloaded", 0, 1),
        ("rate_limit", 2, 4),
        ("server", 6, 30),
        ("server", 2000, 30),
    ],
)
def test_request_delay_is_a_capped_exponential_backoff_with_jitter(cause, retry_count, max_delay):
    state = build_state(*[build_retry(cause)] * retry_count)
    delays = [compute_request_delay(state, cause, None) for _ in range(200)]
    assert 0.5 * max_delay <= min(delays) < 0.6 * max_delay < 0.9 * max_delay < max(delays) <= max_delay


@pytest.mark.parametrize("retry_after", [0, 7, 600])
def test_request_delay_slightly_exceeds_retry_after(retry_after):
    state = build_state(*[build_retry("rate_limit")] * 5)
    delays = [compute_request_delay(state, "rate_limit", retry_after) for _ in range(200)]
    assert retry_after < min(delays) < max(delays) <= retry_after + 0.2


@pytest.mark.parametrize(("retry_count", "min_delay", "max_delay"), [(0, 1, 2), (1, 2, 4), (50, 15, 30)])
def test_toolset_delay_grows_from_1_to_30_seconds(retry_count, min_delay, max_delay):
    state = build_state(*[build_retry("tools")] * retry_count)
    assert all(min_delay <= compute_toolset_delay(state) <= max_delay for _ in range(200))


def test_call_delay_doubles_up_to_10_seconds():
    assert list(map(compute_call_delay, [0, 1, 2, 6, 7, 2000])) == [0.1, 0.2, 0.4, 6.4, 10, 10]


@pytest.mark.parametrize(
    ("retry_count", "delay", "expected"), [(1, 5, False), (1, 5.1, True), (3, 0, False), (4, 0, True)]
)
def test_run_is_requeued_for_a_long_delay_or_a_fourth_retry(retry_count, delay, expected):
    assert should_requeue(build_state(*[build_retry("server")] * retry_count), "server", delay) is expected


@pytest.mark.parametrize(("crash_count", "expected"), [(2, False), (3, True)])
def test_run_in_a_call_is_a_suspect_after_three_crashes(crash_count, expected):
    assert is_crash_suspect(build_state_in_call(crash_count)) is expected


@pytest.mark.parametrize(("crash_count", "expected"), [(6, False), (7, True)])
def test_run_without_a_call_is_a_suspect_after_seven_crashes(crash_count, expected):
    assert is_crash_suspect(build_state(*[TAKEOVER] * crash_count)) is expected


def test_completed_turn_clears_a_suspect():
    state = build_state_in_call(10)
    state.apply_step(build_observation(state.calls["a"].action, "done"))
    assert not is_crash_suspect(state)
