"""The run state machine. Every change of state is an entry of this table, recorded by a step."""

from typing import Literal, NamedTuple

from errands.domain.types import State

Trigger = Literal[
    "claim", "handoff", "takeover", "approval_request", "approval", "answer", "death", "redrive", "cancel"
]
"""The tag of the event that records the transition, or `answer` for a step of that kind."""


class Transition(NamedTuple):
    sources: tuple[State, ...]
    target: State


INITIAL_STATE: State = "queued"
TRANSITIONS: dict[Trigger, Transition] = {
    "claim": Transition(("queued",), "running"),
    "handoff": Transition(("running",), "queued"),
    "takeover": Transition(("running",), "queued"),
    "approval_request": Transition(("running",), "waiting"),
    "approval": Transition(("waiting",), "queued"),  # Only the last decision of a turn.
    "answer": Transition(("running",), "succeeded"),
    "death": Transition(("queued", "running", "waiting"), "dead"),
    "redrive": Transition(("dead",), "queued"),
    "cancel": Transition(("queued", "running", "waiting", "dead"), "cancelled"),
}


class InvalidTransitionError(Exception):
    """A programming error: services check `can_apply` first, and answer 409."""


def can_apply(trigger: Trigger, state: State) -> bool:
    return state in TRANSITIONS[trigger].sources


def get_next_state(trigger: Trigger, state: State) -> State:
    if not can_apply(trigger, state):
        raise InvalidTransitionError(f"{trigger} requires a state in {TRANSITIONS[trigger].sources}, not {state}")
    return TRANSITIONS[trigger].target
