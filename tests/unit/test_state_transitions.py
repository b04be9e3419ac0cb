"""The run state machine."""

from itertools import product
from typing import get_args

import pytest

from errands.domain.events import EVENT_CLASSES
from errands.domain.transitions import (
    INITIAL_STATE,
    TRANSITIONS,
    InvalidTransitionError,
    Trigger,
    can_apply,
    get_next_state,
)
from errands.domain.types import OPEN_STATES, State

STATES, TRIGGERS = get_args(State), get_args(Trigger)
EXPECTED_TARGETS = {
    "queued": {"claim": "running", "death": "dead", "cancel": "cancelled"},
    "running": {
        "handoff": "queued",
        "takeover": "queued",
        "approval_request": "waiting",
        "answer": "succeeded",
        "death": "dead",
        "cancel": "cancelled",
    },
    "waiting": {"approval": "queued", "death": "dead", "cancel": "cancelled"},
    "dead": {"redrive": "queued", "cancel": "cancelled"},
    "succeeded": {},
    "cancelled": {},
}
INVALID_PAIRS = [pair for pair in product(STATES, TRIGGERS) if pair[1] not in EXPECTED_TARGETS[pair[0]]]


def get_targets(state):
    return {trigger: get_next_state(trigger, state) for trigger in TRIGGERS if can_apply(trigger, state)}


def find_reachable_states(start_state):
    reachable_states = {start_state}
    for _ in STATES:
        reachable_states |= {*get_targets(state).values() for state in reachable_states}
    return reachable_states


def test_every_state_is_reachable_from_the_initial_state():
    assert find_reachable_states(INITIAL_STATE) == set(STATES)


def test_only_succeeded_and_cancelled_are_final():
    assert {state for state in STATES if not get_targets(state)} == {"succeeded", "cancelled"}


def test_exactly_the_open_states_can_reach_succeeded():
    states = {state for state in STATES if "succeeded" in find_reachable_states(state) - {state}}
    assert states == set(OPEN_STATES)


@pytest.mark.parametrize("state", STATES)
def test_state_has_exactly_the_expected_transitions(state):
    assert get_targets(state) == EXPECTED_TARGETS[state]


@pytest.mark.parametrize(("state", "trigger"), INVALID_PAIRS)
def test_invalid_transition_raises_with_its_trigger_and_state(state, trigger):
    with pytest.raises(InvalidTransitionError, match=f"^{trigger} .* not {state}$"):
        get_next_state(trigger, state)


def test_every_trigger_is_an_event_tag_or_the_answer():
    assert TRANSITIONS.keys() - EVENT_CLASSES.keys() == {"answer"}
