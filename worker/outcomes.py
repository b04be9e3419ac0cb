"""The ways in which a worker releases a run. The agent loop returns one, and `RunExecutor` commits it."""

from collections.abc import Sequence
from dataclasses import dataclass

from errands.domain import events
from errands.domain.steps import StepRecord, build_event_step
from errands.domain.types import Reason
from errands.observability.secrets import mask_secrets
from errands.store.trail_writer import StateChange
from errands.worker.active_run import ActiveRun


@dataclass(frozen=True, slots=True)
class Outcome:
    change: StateChange
    final_steps: Sequence[StepRecord]
    """The steps that record the change."""
    preceding_steps: Sequence[StepRecord] = ()
    """These share the commit, and are written even if a cancel replaces the final steps."""


def build_success(reply_steps: Sequence[StepRecord], answer: StepRecord, model: str) -> Outcome:
    return Outcome(StateChange("answer", model=model), [answer], reply_steps)


def build_dead_letter(run: ActiveRun, reason: Reason, detail: str = "") -> Outcome:
    """An unknown call takes precedence over any other reason, since a redrive must resolve it."""
    if unknown_actions := run.state.unknown_actions:
        tool_names = ", ".join(dict.fromkeys(f"`{action.tool}`" for action in unknown_actions))
        other_cause = f"; also {reason}: {detail}" if detail else ""
        reason, detail = "unknown_outcome", f"it is unknown whether a call to {tool_names} took effect{other_cause}"
    detail = mask_secrets(detail)[:2000]
    step = build_event_step(events.Death(reason=reason, detail=detail, seconds_worked=run.seconds_worked))
    return Outcome(StateChange("death", reason, detail, pending=[action.seq for action in unknown_actions]), [step])


def build_approval_request(run: ActiveRun, actions: Sequence[StepRecord]) -> Outcome:
    steps = [build_event_step(events.ApprovalRequest(seconds_worked=run.seconds_worked), action) for action in actions]
    return Outcome(StateChange("approval_request", pending=[action.seq for action in actions]), steps)


def build_handoff(run: ActiveRun, cause: str, detail: str | None = None, delay: float = 0) -> Outcome:
    step = build_event_step(events.Handoff(cause=cause, seconds_worked=run.seconds_worked))
    return Outcome(StateChange("handoff", detail=detail, delay=delay), [step])
