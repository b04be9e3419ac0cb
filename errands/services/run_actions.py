"""Applying a user's action to one run or to many. The action appends to a run that no worker holds."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from errands.domain import events
from errands.domain.event_descriptions import describe_event
from errands.errors import Conflict
from errands.schemas.requests import BulkRequest
from errands.schemas.responses import BulkResult, Run
from errands.services.authorization import Caller, normalize_run_id
from errands.services.run_reads import get_run
from errands.store.database import Database
from errands.store.row_locks import RunLockedError
from errands.store.run_filters import Conditions, match_as_of
from errands.store.run_queries import count_runs
from errands.store.snapshots import RunSnapshot, find_snapshot, iterate_snapshot_pages
from errands.store.step_queries import list_event_steps
from errands.store.trail_writer import StaleWriteError

RunAction = Callable[[RunSnapshot], Awaitable[None]]
"""It is called again with a new snapshot if it raises StaleWriteError."""
_USER_EVENT_CLASSES = [each for each in events.EVENT_CLASSES.values() if issubclass(each, events.UserEvent)]


async def apply_action(caller: Caller, run_id: str, action: RunAction, expected_seq: int | None = None) -> Run:
    database = caller.context.database
    while True:
        snapshot = caller.check_run_access(run_id, await find_snapshot(database, normalize_run_id(run_id)))
        await _check_expected_seq(database, snapshot, expected_seq)
        with suppress(StaleWriteError):
            await action(snapshot)
            return await get_run(caller, run_id)


async def apply_bulk_action(
    caller: Caller, request: BulkRequest, conditions: Conditions, action: RunAction
) -> BulkResult:
    """For the caller's runs that match both the request's filter and `conditions`."""
    database = caller.context.database
    as_of = request.as_of or await database.get_time()
    conditions = [*conditions, *caller.build_conditions(request.filter)]
    if request.as_of or request.dry_run:
        conditions.append(match_as_of(request.filter, as_of))
    if request.dry_run:
        return BulkResult(count=await count_runs(database, conditions), as_of=as_of)
    return BulkResult(count=await apply_to_matching_runs(database, conditions, action), as_of=as_of)


async def apply_to_matching_runs(database: Database, conditions: Conditions, action: RunAction) -> int:
    """Return the number of runs for which `action` did not raise Conflict. Each page of runs shares a commit.

    If any run stays locked, RunLockedError is raised after the action has been applied to all the others.
    """
    locked_ids = []

    async def try_action(snapshot: RunSnapshot | None) -> bool:
        while snapshot:
            try:
                await action(snapshot)
                return True
            except Conflict:
                break
            except RunLockedError:
                locked_ids.append(snapshot.id)
                break
            except StaleWriteError:
                snapshot = await find_snapshot(database, snapshot.id, conditions)
        return False

    applied_count = 0
    async for snapshots in iterate_snapshot_pages(database, conditions):
        applied_count += sum(await asyncio.gather(*map(try_action, snapshots)))
    if locked_ids:
        raise RunLockedError(
            f"the action was applied to {applied_count:,} runs, but not to {len(locked_ids):,} that are locked by "
            f"another transaction, such as {locked_ids[0]}"
        )
    return applied_count


def build_state_conflict(snapshot: RunSnapshot, requirement: str) -> Conflict:
    return Conflict(f"run {snapshot.id} is {snapshot.state}; {requirement}", code="invalid_state")


async def _check_expected_seq(database: Database, snapshot: RunSnapshot, expected_seq: int | None) -> None:
    if expected_seq in (None, snapshot.seq):
        return
    user_steps = await list_event_steps(database, snapshot.id, _USER_EVENT_CLASSES, after=expected_seq or 0)
    history = "".join(f" {describe_event(step.data, step.tool)[:300]}." for step in user_steps[-5:])
    raise Conflict(
        f"this action was not recorded, because run {snapshot.id} has changed: expected_seq is {expected_seq}, "
        f"but its seq is {snapshot.seq}.{history} It is now {snapshot.state}",
        code="stale_seq",
    )
