"""The diagnosis that is derived from a dead letter's trail."""

import pytest

from errands.domain.diagnosis import diagnose_dead_letter
from errands.domain.events import Death, Redrive
from errands.domain.steps import StepRecord, build_event_step, build_observation


def build_call_steps(tool, input, error=None):
    action = StepRecord.from_data(
        "action", {"type": "tool_use", "id": "toolu_1", "name": tool, "input": input}, "toolu_1", tool
    )
    return [action, build_observation(action, error or "fine", bool(error))]


def build_search_steps(*queries):
    return [step for query in queries for step in build_call_steps("search", {"for": query})]


@pytest.mark.parametrize(
    ("steps", "expected_finding"),
    [
        (build_search_steps("a") * 27, "called `search` with the same input 27 times"),
        (build_search_steps("a", "b", "a", "b", "a"), "called `search` with the same input 3 times"),
        (
            (build_call_steps("add", {"a": 1, "b": 2}) + build_call_steps("add", {"b": 2, "a": 1})) * 2,
            "called `add` with the same input 4 times",
        ),
        (
            build_call_steps("orders", {"n": 1}, "slow")
            + build_call_steps("orders", {"n": 2})
            + build_call_steps("orders", {"n": 3}, "down"),
            "`orders` failed in 2 of 3 calls, last with: down",
        ),
        (
            build_call_steps("orders", {}, "x" * 5000) * 3,
            f"called `orders` with the same input 3 times; `orders` failed in 3 of 3 calls, last with: {'x' * 200}",
        ),
        (
            build_search_steps("a", "b") + build_call_steps("search", {}, "down") + build_call_steps("add", {}),
            "3 of its 4 calls went to `search`, with no sign of a loop",
        ),
    ],
    ids=["a loop", "a longer loop", "keys in any order", "a failing tool", "both", "progress"],
)
def test_diagnosis_gives_the_death_detail_and_the_call_pattern(steps, expected_finding):
    assert (
        diagnose_dead_letter([*steps, build_event_step(Death(reason="max_turns", detail="no answer"))])
        == f"no answer; {expected_finding}"
    )


def test_diagnosis_uses_only_the_last_death():
    first_death = build_event_step(Death(reason="max_turns", detail="no answer"))
    last_death = build_event_step(Death(reason="refusal", detail="the model refused"))
    assert (
        diagnose_dead_letter(
            [
                *build_search_steps("a", "b"),
                first_death,
                build_event_step(Redrive(by="operator", limits={})),
                last_death,
            ]
        )
        == "the model refused"
    )
