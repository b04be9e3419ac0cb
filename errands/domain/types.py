"""The enumerations and value types that every layer shares."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

State = Literal["queued", "running", "waiting", "succeeded", "dead", "cancelled"]
Reason = Literal[
    "max_turns",
    "max_cost_usd",
    "max_seconds",
    "max_repeats",
    "refusal",
    "truncated",
    "context_full",
    "empty_answer",
    "invalid_output",
    "model_rejected",
    "model_unavailable",
    "tools_unavailable",
    "unknown_outcome",
    "crash_loop",
    "restored",
    "internal_error",
]
StepKind = Literal["goal", "thought", "action", "observation", "answer", "event"]
Priority = Literal["high", "normal", "low"]
Role = Literal["viewer", "service", "approver", "operator"]
PauseCause = Literal["operator", "refused_key", "spend_cap", "model_not_found", "daily_budget"]
Dimension = Literal["state", "agent", "reason", "tenant", "day"]

ACTIVE_STATES: tuple[State, ...] = ("queued", "running")
"""A run in one of these states progresses without any action by a user."""
OPEN_STATES: tuple[State, ...] = ("queued", "running", "waiting", "dead")
"""A run in one of these states may still take a turn."""
FINISHED_STATES: tuple[State, ...] = ("succeeded", "dead", "cancelled")


class ResponseModel(BaseModel):
    """Unknown fields are ignored, so that an older client can read a newer API's responses."""

    model_config = ConfigDict(defer_build=True, use_attribute_docstrings=True)


class Limits(ResponseModel):
    max_turns: int
    max_cost_usd: float
    max_seconds: float
    max_repeats: int


class Usage(ResponseModel):
    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    cost_usd: float = 0
