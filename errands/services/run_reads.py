"""Reading runs and their trails."""

import asyncio
import base64
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime

from errands.domain.diagnosis import diagnose_dead_letter
from errands.domain.json_codec import encode_json, parse_json
from errands.domain.steps import StepRecord
from errands.domain.types import ACTIVE_STATES, FINISHED_STATES, Dimension
from errands.errors import Invalid, Unauthorized, Unavailable
from errands.schemas.requests import RunFilter
from errands.schemas.responses import DeadLetterGroup, DeadLetterGroupList, Run, RunPage, Step, StepPage, Summary
from errands.services.authorization import Caller, normalize_run_id, requires
from errands.services.context import KEY_CACHE_SECONDS
from errands.store import run_queries, step_queries
from errands.store.database import Row
from errands.store.run_filters import PagePosition

_MAX_STEP_PAGE_BYTES = 4 * 2**20


@requires("read")
async def get_run(caller: Caller, run_id: str) -> Run:
    return caller.check_run_access(run_id, await caller.context.get_run(normalize_run_id(run_id)))


@requires("read")
async def wait_for_run(caller: Caller, run_id: str, timeout: float) -> Run:
    """Return the run once it is neither queued nor running, or after `timeout` seconds."""
    deadline, watcher = time.monotonic() + timeout, caller.context.watcher
    with watcher.subscribe(normalize_run_id(run_id), every_step=False) as subscription:
        run = await get_run(caller, run_id)
        while run.state in ACTIVE_STATES and not watcher.is_closed and (remaining := deadline - time.monotonic()) > 0:
            has_changed = await subscription.wait_for_change(min(remaining + 0.002, KEY_CACHE_SECONDS))
            await caller.reauthenticate()
            if has_changed or time.monotonic() >= deadline:
                run = await get_run(caller, run_id)
    return run


@requires("read")
async def list_runs(caller: Caller, run_filter: RunFilter, limit: int, cursor: str | None) -> RunPage:
    database, before = caller.context.database, _decode_cursor(cursor) if cursor else None
    runs, next_position = await run_queries.list_run_page(database, caller.build_conditions(run_filter), limit, before)
    return RunPage(runs=runs, next_cursor=_encode_cursor(next_position) if next_position else None)


@requires("read")
async def list_steps(caller: Caller, run_id: str, after: int, limit: int) -> StepPage:
    run = await get_run(caller, run_id)
    steps = await step_queries.list_step_page(caller.context.database, run.id, after, limit, _MAX_STEP_PAGE_BYTES)
    return StepPage(steps=list(map(convert_step, steps)), more=bool(steps) and steps[-1].seq < run.seq)


@requires("read")
async def follow_steps(caller: Caller, run_id: str, after: int) -> AsyncIterator[list[Step]]:
    """Chunks of the steps after that seq, until the run finishes or the key is revoked. Access is checked at once."""
    return _iterate_step_chunks(caller, (await get_run(caller, run_id)).id, after)


@requires("read")
async def summarize_runs(caller: Caller, run_filter: RunFilter, by: Sequence[Dimension]) -> Summary:
    conditions = caller.build_conditions(run_filter)
    return Summary(groups=await run_queries.summarize_runs(caller.context.database, conditions, by))


@requires("read")
async def list_dead_letter_groups(caller: Caller, run_filter: RunFilter) -> DeadLetterGroupList:
    database = caller.context.database

    async def build_group(row: Row) -> DeadLetterGroup:
        diagnosis = diagnose_dead_letter(await step_queries.list_steps(database, row.example))
        return DeadLetterGroup(**row._asdict(), count=row.run_count, diagnosis=diagnosis)

    rows = await run_queries.list_dead_letter_groups(database, caller.build_conditions(run_filter))
    return DeadLetterGroupList(groups=await asyncio.gather(*map(build_group, rows)))


def convert_step(step: StepRecord) -> Step:
    return Step(
        seq=step.seq,
        turn=step.turn,
        kind=step.kind,
        at=step.at,
        content=step.content,
        hash=step.hash.hex(),
        tool_use_id=step.tool_use_id,
        tool=step.tool,
        is_error=step.is_error,
    )


async def _iterate_step_chunks(caller: Caller, run_id: str, after: int) -> AsyncIterator[list[Step]]:
    watcher, has_changed = caller.context.watcher, True
    with watcher.subscribe(run_id, every_step=True) as subscription, suppress(Unauthorized):
        while not watcher.is_closed:
            with suppress(Unavailable):
                await caller.reauthenticate()
                if has_changed:
                    position = await watcher.get_position(run_id)
                    if position and position.seq > after and (steps := await watcher.read_steps(run_id, after)):
                        yield list(map(convert_step, steps))
                        after = steps[-1].seq
                        if after < position.seq:
                            continue
                    if not position or position.state in FINISHED_STATES:
                        return
                has_changed = False
            has_changed |= await subscription.wait_for_change(KEY_CACHE_SECONDS)


def _encode_cursor(position: PagePosition) -> str:
    return base64.urlsafe_b64encode(encode_json([position.created_at.isoformat(), position.id])).decode().rstrip("=")


def _decode_cursor(cursor: str) -> PagePosition:
    try:
        created_at, run_id = parse_json(base64.urlsafe_b64decode(cursor + "=="))
        return PagePosition(datetime.fromisoformat(created_at).astimezone(UTC), str(uuid.UUID(run_id)))
    except ValueError, TypeError, AttributeError, OverflowError:
        raise Invalid.for_field("cursor", "it must be a next_cursor that this API returned") from None
