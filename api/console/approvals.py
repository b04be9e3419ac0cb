"""The approval requests that a page lists. A decided one keeps its position, so no button moves under the pointer."""

from dataclasses import dataclass

from errands.domain.event_descriptions import describe_event
from errands.domain.events import Approval
from errands.domain.steps import StepRecord
from errands.schemas.responses import Run
from errands.store.database import Database
from errands.store.step_queries import list_approval_steps


@dataclass(frozen=True, slots=True)
class ApprovalItem:
    action: StepRecord
    is_pending: bool
    decision: str | None
    """Who decided, and how, as a sentence."""


async def list_approval_items(database: Database, run: Run, first_turn: int | None = None) -> list[ApprovalItem]:
    """From `first_turn` on. By default, those of the turn that the run is waiting in."""
    if run.redacted or (first_turn is None and run.state != "waiting"):
        return []
    entries = await list_approval_steps(database, run.id, first_turn or run.turns, run.seq)
    decisions = {
        (e.turn, e.tool_use_id): describe_event(e.data, e.tool) for e in entries if isinstance(e.event, Approval)
    }
    pending = {(run.turns, call.tool_use_id) for call in run.pending_approvals}
    actions = {(entry.turn, entry.tool_use_id): entry for entry in entries if entry.kind == "action"}
    return [ApprovalItem(action, key in pending, decisions.get(key)) for key, action in actions.items()]
