"""The body of each step of kind `event`. Tags and field names are hashed into trails, so they never change.

To add an event, define its class here and list it in `Event`. If it affects the next turn, handle it in
`RunState._apply_event`. If it changes the run's state, add it to `transitions.TRANSITIONS`.
"""

from typing import Any, ClassVar, get_args

import msgspec

type Number = int | float
type LimitValues = dict[str, Number]


class BaseEvent(msgspec.Struct, tag_field="type", frozen=True, kw_only=True):
    template: ClassVar[str]
    """Its description, as a format string over its fields, `user`, `tool` and `decision`."""
    is_routine: ClassVar[bool] = False
    """Whether the transcript and the console hide it by default."""


class UserEvent(BaseEvent, frozen=True, kw_only=True):
    by: str
    """The name of the API key."""
    actor: str | None = None
    note: str | None = None


class TimedEvent(BaseEvent, frozen=True, kw_only=True):
    seconds_worked: Number | None = None
    """The run's total so far, which counts towards `max_seconds`."""


class RequestEvent(TimedEvent, frozen=True, kw_only=True):
    """The result of one model request."""

    request_id: str | None = None
    usage: dict[str, Number] | None = None
    seconds: Number | None = None


class Submit(UserEvent, tag="submit", frozen=True, kw_only=True):
    """The run's row is verified against these fields. Format version 1 omits `priority`, `webhook` and `metadata`."""

    template, is_routine = "Submitted by {user}", True
    agent: str | None = None
    tenant: str | None = None
    priority: str | None = None
    limits: LimitValues
    webhook: str | None = None
    metadata: dict[str, Any] | None = None
    output_schema: dict[str, Any] | None = None


class GoalAttachment(BaseEvent, tag="attachment", frozen=True, kw_only=True):
    template = "Attached a file ({block[type]})"
    block: dict[str, Any]


class Claim(BaseEvent, tag="claim", frozen=True, kw_only=True):
    template, is_routine = "Claimed by {worker}", True
    worker: str
    alone: bool | None = None
    """True if the run is the only crash suspect on this worker."""


class Version(BaseEvent, tag="version", frozen=True, kw_only=True):
    template, is_routine = "Began with {model}", True
    model: str
    digest: str


class Reply(RequestEvent, tag="reply", frozen=True, kw_only=True):
    template, is_routine = "The model stopped with {stop_reason}", True
    stop_reason: str | None
    empty: bool | None = None
    container: dict[str, Any] | None = None


class Retry(RequestEvent, tag="retry", frozen=True, kw_only=True):
    template = "Attempt failed ({cause}): {error}"
    cause: str
    wait: Number
    error: str


class Failure(RequestEvent, tag="failure", frozen=True, kw_only=True):
    template = "Attempt failed: {error}"
    error: str


class Interrupted(RequestEvent, tag="interrupted", frozen=True, kw_only=True):
    template = "A reply was interrupted"


class Omission(RequestEvent, tag="omission", frozen=True, kw_only=True):
    template = "Omitted {cause} from later requests: {error}"
    cause: str
    paths: list[str] | None = None
    error: str


class Notice(BaseEvent, tag="notice", frozen=True, kw_only=True):
    template = "Told the model: {text}"
    cause: str
    text: str


class Handoff(TimedEvent, tag="handoff", frozen=True, kw_only=True):
    template = "Requeued ({cause})"
    cause: str


class Takeover(BaseEvent, tag="takeover", frozen=True, kw_only=True):
    template = "Taken over from {lost}, which had stopped executing it"
    worker: str
    lost: str
    """The id of the previous holder."""


class CallStart(BaseEvent, tag="start", frozen=True, kw_only=True):
    template, is_routine = "Started {tool}", True
    idempotent: bool | None = None


class ToolRetry(BaseEvent, tag="tool_retry", frozen=True, kw_only=True):
    template = "An attempt at {tool} failed: {error}"
    error: Any


class ToolFailure(BaseEvent, tag="tool_error", frozen=True, kw_only=True):
    template, is_routine = "{tool} failed unexpectedly, so an identical call gets the same idempotency key", True


class UnknownCall(BaseEvent, tag="unknown", frozen=True, kw_only=True):
    template = "The outcome of {tool} is unknown: {error}"
    error: Any


class ApprovalRequest(TimedEvent, tag="approval_request", frozen=True, kw_only=True):
    template = "{tool} needs an approval"


class Approval(UserEvent, tag="approval", frozen=True, kw_only=True):
    template = "{tool} was {decision} by {user}"
    approve: bool


class Death(TimedEvent, tag="death", frozen=True, kw_only=True):
    template = "Dead letter ({reason}): {detail}"
    reason: str
    detail: str


class Redrive(UserEvent, tag="redrive", frozen=True, kw_only=True):
    template = "Redriven by {user}"
    limits: LimitValues
    model: str | None = None


class Rerun(UserEvent, tag="rerun", frozen=True, kw_only=True):
    template = "{user} ordered one more attempt at {tool}"


class Resolve(UserEvent, tag="resolve", frozen=True, kw_only=True):
    template = "{user} recorded the outcome of {tool}"


class Cancel(UserEvent, tag="cancel", frozen=True, kw_only=True):
    template = "Cancelled by {user}"
    unknown_seqs: list[int] | None = None
    dismissed_calls: list[str] | None = None


class EventSummary(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The fields of any event that redaction keeps: who did what, and what the run's row is verified against."""

    seq: int
    type: str
    by: str | None = None
    actor: str | None = None
    approve: bool | None = None
    usage: dict[str, Number] | None = None
    model: str | None = None
    digest: str | None = None
    reason: str | None = None
    agent: str | None = None
    tenant: str | None = None
    priority: str | None = None
    webhook: str | None = None
    limits: LimitValues | None = None


class Redact(UserEvent, tag="redact", frozen=True, kw_only=True):
    template = "Redacted by {user}"
    events: list[EventSummary]


Event = (
    Submit
    | GoalAttachment
    | Claim
    | Version
    | Reply
    | Retry
    | Failure
    | Interrupted
    | Omission
    | Notice
    | Handoff
    | Takeover
    | CallStart
    | ToolRetry
    | ToolFailure
    | UnknownCall
    | ApprovalRequest
    | Approval
    | Death
    | Redrive
    | Rerun
    | Resolve
    | Cancel
    | Redact
)


def get_tag(event_class: type[BaseEvent]) -> str:
    """The value of `type` in the stored body."""
    return str(event_class.__struct_config__.tag)


EVENT_CLASSES: dict[str, type[Event]] = {get_tag(event_class): event_class for event_class in get_args(Event)}


def encode_event(event: Event) -> dict[str, Any]:
    """Omits the fields that are None."""
    return {name: value for name, value in msgspec.to_builtins(event).items() if value is not None}


def decode_event(data: dict[str, Any]) -> Event | None:
    """None if the type is unknown to this release, or a field is missing or malformed."""
    try:
        return msgspec.convert(data, EVENT_CLASSES[data["type"]])
    except KeyError, TypeError, msgspec.ValidationError:
        return None
