"""Cancelling runs."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from errands.domain import events
from errands.domain.json_codec import sanitize_text
from errands.domain.steps import StepRecord, build_event_step
from errands.domain.transitions import TRANSITIONS, can_apply
from errands.schemas.requests import BulkRequest, ConditionalRequest, NoteRequest
from errands.schemas.responses import BulkResult, Run
from errands.services.authorization import Caller, requires
from errands.services.run_actions import apply_action, apply_bulk_action, build_state_conflict
from errands.services.run_reads import get_run, wait_for_run
from errands.store.leases import request_cancel
from errands.store.run_filters import match_states
from errands.store.snapshots import RunSnapshot
from errands.store.trail_writer import StaleWriteError, StateChange, TrailWriter

_HOLDER_TIMEOUT_SECONDS = 1.5


@requires("cancel")
async def cancel_run(caller: Caller, run_id: str, request: ConditionalRequest, *, may_dismiss: bool = True) -> Run:
    """An operator's cancel of a dead letter dismisses its unknown calls, if `may_dismiss` is set."""
    reviewed_seq = None
    if may_dismiss and caller.has_permission("operate"):
        reviewed_seq = request.expected_seq or (await get_run(caller, run_id)).seq
    action = partial(cancel_snapshot, caller.context.writer, _get_event_fields(caller, request), reviewed_seq)
    await apply_action(caller, run_id, action, request.expected_seq)
    return await wait_for_run(caller, run_id, _HOLDER_TIMEOUT_SECONDS)


@requires("cancel")
async def cancel_matching_runs(caller: Caller, request: BulkRequest) -> BulkResult:
    action = partial(cancel_snapshot, caller.context.writer, _get_event_fields(caller, request), None)
    return await apply_bulk_action(caller, request, [match_states(*TRANSITIONS["cancel"].sources)], action)


async def cancel_snapshot(
    writer: TrailWriter, event_fields: dict[str, str], reviewed_seq: int | None, snapshot: RunSnapshot
) -> None:
    """`reviewed_seq` is the seq at which an operator saw the dead letter and its unknown calls."""
    if snapshot.state == "cancelled":
        return
    if not can_apply("cancel", snapshot.state):
        raise build_state_conflict(snapshot, "it has already succeeded, so it cannot be cancelled")
    if snapshot.state != "running":
        is_reviewed = snapshot.state == "dead" and snapshot.seq == reviewed_seq
        await append_cancel(writer, snapshot, event_fields, dismissed_actions=snapshot.steps if is_reviewed else ())
    elif not await request_cancel(writer.database, snapshot.id, event_fields):  # Only its holder may append.
        raise StaleWriteError


async def append_cancel(
    writer: TrailWriter,
    snapshot: RunSnapshot,
    event_fields: Mapping[str, Any],
    *,
    preceding_steps: Sequence[StepRecord] = (),
    dismissed_actions: Sequence[StepRecord] = (),
) -> None:
    """The only transition to `cancelled`, so that no caller can lose the run's unknown calls."""
    started_seqs = await writer.find_unknown_calls(snapshot.id) if snapshot.turns else []
    unknown_seqs = sorted({*started_seqs} - {action.seq for action in dismissed_actions})
    dismissed_ids = [action.tool_use_id or "" for action in dismissed_actions]
    event = events.Cancel(**event_fields, unknown_seqs=unknown_seqs or None, dismissed_calls=dismissed_ids or None)
    steps = [*preceding_steps, build_event_step(event)]
    await writer.append(snapshot, steps, StateChange("cancel", pending=unknown_seqs))


def _get_event_fields(caller: Caller, request: NoteRequest) -> dict[str, str]:
    """These may be stored as jsonb, which cannot hold a NUL."""
    fields = {"by": caller.key.name, "actor": request.actor, "note": request.note}
    return {name: sanitize_text(value) for name, value in fields.items() if value}
