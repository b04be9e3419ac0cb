"""Approving or denying a call of a waiting run."""

from errands.domain import events
from errands.domain.event_descriptions import describe_event
from errands.domain.steps import build_event_step
from errands.domain.transitions import can_apply
from errands.errors import ApiError, Conflict, NotFound
from errands.schemas.requests import ApprovalDecision
from errands.schemas.responses import Run
from errands.services.authorization import Caller, requires
from errands.services.run_actions import apply_action, build_state_conflict
from errands.store.database import Database
from errands.store.snapshots import RunSnapshot
from errands.store.step_queries import has_call, list_event_steps
from errands.store.trail_writer import StateChange


@requires("approve")
async def decide_approval(caller: Caller, run_id: str, tool_use_id: str, decision: ApprovalDecision) -> Run:
    """The last decision of a turn queues the run."""
    event = events.Approval(**caller.get_attribution(decision), approve=decision.approve, note=decision.note)

    async def append_decision(snapshot: RunSnapshot) -> None:
        action = next((step for step in snapshot.steps if step.tool_use_id == tool_use_id), None)
        if not (action and can_apply("approval", snapshot.state)):
            raise await _explain_rejection(caller.context.database, snapshot, tool_use_id)
        undecided_seqs = [step.seq for step in snapshot.steps if step is not action]
        change = StateChange(pending=undecided_seqs) if undecided_seqs else StateChange("approval")
        await caller.context.writer.append(snapshot, [build_event_step(event, action)], change)

    return await apply_action(caller, run_id, append_decision)


async def _explain_rejection(database: Database, snapshot: RunSnapshot, tool_use_id: str) -> ApiError:
    for step in await list_event_steps(database, snapshot.id, [events.Approval]):
        if step.tool_use_id == tool_use_id:
            decision = describe_event(step.data, step.tool)[:300]
            message = f"this decision was not recorded: {decision}. The run is {snapshot.state}"
            return Conflict(message, code="already_decided")
    if snapshot.state != "waiting":
        return build_state_conflict(snapshot, "it is not waiting for an approval")
    if await has_call(database, snapshot.id, tool_use_id):
        return Conflict(f"call {tool_use_id!r} is not waiting for an approval", code="invalid_state")
    pending_ids = [step.tool_use_id for step in snapshot.steps]
    return NotFound(f"run {snapshot.id} has no call {tool_use_id!r}; it is waiting for {pending_ids}")
