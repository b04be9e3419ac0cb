"""Erasing a run's content. A database trigger does the erasing when the `redact` event is appended."""

from errands.domain import events
from errands.domain.hash_chain import ChainIntegrityError, verify_chain
from errands.domain.row_check import find_row_mismatch, summarize_events
from errands.domain.steps import build_event_step
from errands.errors import Conflict
from errands.schemas.requests import WriteRequest
from errands.schemas.responses import Run
from errands.services.authorization import Caller, requires
from errands.services.run_actions import apply_action, build_state_conflict
from errands.store.snapshots import RunSnapshot, find_snapshot
from errands.store.step_queries import list_steps
from errands.store.trail_writer import StaleWriteError


@requires("operate")
async def redact_run(caller: Caller, run_id: str, request: WriteRequest) -> Run:
    async def append_redaction(snapshot: RunSnapshot) -> None:
        if snapshot.state not in ("succeeded", "cancelled"):
            raise build_state_conflict(snapshot, "only a succeeded or cancelled run can be redacted")
        if snapshot.pending:
            message = f"run {snapshot.id} has unknown calls, whose input redaction would erase; resolve them first"
            raise Conflict(message, code="has_unknown_calls")
        if snapshot.redacted:
            return
        steps = await list_steps(caller.context.database, snapshot.id)
        if (current := await find_snapshot(caller.context.database, snapshot.id)) and current.seq != snapshot.seq:
            raise StaleWriteError  # A concurrent redaction must not be reported as tampering.
        try:
            verify_chain(snapshot.id, steps, snapshot.seq, snapshot.hash)
            mismatch = find_row_mismatch(snapshot.get_row_fields(), steps)
        except ChainIntegrityError as error:
            mismatch = f"its trail is broken, at {error}"
        if mismatch:
            raise Conflict(f"redacting run {snapshot.id} would hide that {mismatch}", code="trail_modified")
        event = events.Redact(**caller.get_attribution(request), events=summarize_events(steps))
        await caller.context.writer.append(snapshot, [build_event_step(event)])

    return await apply_action(caller, run_id, append_redaction)
