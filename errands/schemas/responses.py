"""The API's response bodies, which the client also returns."""

from datetime import datetime
from typing import Any, Literal

from pydantic import Field

from errands.domain.types import Limits, PauseCause, Priority, Reason, ResponseModel, State, StepKind, Usage

CREATED_COUNT_HEADER = "errands-created-count"
"""The number of runs that a batch created. It is a header so that a repeated request gets the same body."""


class PendingCall(ResponseModel):
    tool_use_id: str
    tool: str
    input: Any


class Run(ResponseModel):
    id: str
    state: State
    reason: Reason | None
    """The reason code of a dead run."""
    detail: str | None
    """A description of why the run is dead or delayed."""
    goal: str | None
    """Null once redacted."""
    agent: str
    model: str
    tenant: str | None
    priority: Priority
    answer: str | None
    output: Any
    """The answer as validated JSON, if the run has an output schema."""
    turns: int
    limits: Limits
    usage: Usage
    pending_approvals: list[PendingCall]
    unknown_calls: list[PendingCall]
    """Non-idempotent calls of a dead or cancelled run that may have taken effect, until an operator resolves them."""
    metadata: dict[str, Any]
    created_at: datetime
    finished_at: datetime | None
    redacted: bool
    seq: int
    """The sequence number of the run's last step."""
    head_hash: str


class Step(ResponseModel):
    seq: int
    turn: int
    kind: StepKind
    at: datetime
    content: Any
    """Null once redacted."""
    hash: str
    tool_use_id: str | None
    tool: str | None
    is_error: bool | None


class RunList(ResponseModel):
    runs: list[Run]


class RunPage(RunList):
    next_cursor: str | None


class StepPage(ResponseModel):
    steps: list[Step]
    more: bool


class SummaryGroup(ResponseModel):
    """The runs with equal values in the requested dimensions. The other dimensions are null."""

    state: State | None = None
    agent: str | None = None
    reason: Reason | None = None
    tenant: str | None = None
    day: str | None = None
    count: int
    usage: Usage


class Summary(ResponseModel):
    groups: list[SummaryGroup]


class DeadLetterGroup(ResponseModel):
    agent: str
    reason: Reason
    count: int
    last_died_at: datetime
    example: str
    """The id of the newest run in the group."""
    diagnosis: str
    """The cause of the failure, from that run's trail."""


class DeadLetterGroupList(ResponseModel):
    groups: list[DeadLetterGroup]


class BulkResult(ResponseModel):
    count: int
    as_of: datetime
    """Send a dry run's value with the actual request, to exclude runs that the dry run did not count."""


class Pause(ResponseModel):
    cause: PauseCause
    detail: str
    since: datetime


class AgentStatus(ResponseModel):
    name: str
    pauses: list[Pause]
    workers: int
    queued: int = 0
    running: int = 0
    waiting: int = 0
    dead: int = 0
    unknown_calls: int = 0
    oldest_queued_seconds: float = 0
    cost_usd_today: float = 0
    """Billed since midnight UTC. For a tenant's key, the cost of that tenant's runs created since then."""


class WorkerStatus(ResponseModel):
    id: str
    agents: list[str]
    slots: int
    started_at: datetime


class HourlyTotals(ResponseModel):
    hour: datetime
    succeeded: int
    dead: int
    cancelled: int
    cost_usd: float


class Intervention(ResponseModel):
    at: datetime
    action: Literal["pause", "resume", "retry"]
    subject: str
    """The agent that was paused or resumed, or the webhook that was retried."""
    by: str
    """The name of the API key."""
    actor: str | None
    note: str | None


class Status(ResponseModel):
    agents: list[AgentStatus]
    workers: list[WorkerStatus] = Field(default_factory=list)
    hours: list[HourlyTotals] = Field(default_factory=list)
    """The last 24 hours, oldest first."""
    interventions: list[Intervention] = Field(default_factory=list)
    """The last 20 interventions, newest first."""


class Delivery(ResponseModel):
    """A webhook delivery that has failed or is five minutes overdue, and has not succeeded since."""

    id: str
    webhook: str
    run_id: str
    type: str
    attempts: int
    error: str
    next_attempt_at: datetime | None
    """Null once the retries are exhausted."""


class DeliveryList(ResponseModel):
    deliveries: list[Delivery]
