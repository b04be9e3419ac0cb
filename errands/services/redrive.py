"""Redriving dead letters, and recording the outcome of unknown calls."""

import itertools
import time
from collections.abc import Mapping
from functools import partial
from typing import Literal

from errands.domain import events
from errands.domain.json_codec import to_text
from errands.domain.steps import StepRecord, build_event_step, build_observation
from errands.domain.transitions import can_apply
from errands.errors import Invalid
from errands.schemas.requests import BulkRedriveRequest, RedriveOptions, RedriveRequest, Resolution, ResolveRequest
from errands.schemas.responses import BulkResult, Run
from errands.services.authorization import Attribution, Caller, requires
from errands.services.run_actions import apply_action, apply_bulk_action, build_state_conflict
from errands.store.run_filters import HAS_NO_UNKNOWN_CALLS, match_states
from errands.store.snapshots import RunSnapshot
from errands.store.step_queries import list_event_steps
from errands.store.trail_writer import StateChange, TrailWriter

_MAX_LIMIT = 10**9


@requires("operate")
async def redrive_run(caller: Caller, run_id: str, request: RedriveRequest) -> Run:
    _check_model(caller, request)
    action = partial(redrive_snapshot, caller.context.writer, caller.get_attribution(request), request)
    return await apply_action(caller, run_id, action, request.expected_seq)


@requires("operate")
async def redrive_matching_runs(caller: Caller, request: BulkRedriveRequest) -> BulkResult:
    """Each run is stored with its start time, so `per_second` holds even if this process exits."""
    _check_model(caller, request)
    conditions = [match_states("dead")]
    if not (request.filter.reason == "unknown_outcome" and request.resolve):
        conditions.append(HAS_NO_UNKNOWN_CALLS)
    options = RedriveRequest(limits=request.limits, model=request.model, note=request.note)
    started_at, indexes = time.monotonic(), itertools.count()

    async def redrive_with_delay(snapshot: RunSnapshot) -> None:
        delay = max(started_at + next(indexes) / request.per_second - time.monotonic(), 0)
        run_request = options.model_copy(update={"resolve": {step.tool_use_id: "rerun" for step in snapshot.steps}})
        await redrive_snapshot(caller.context.writer, caller.get_attribution(request), run_request, snapshot, delay)

    return await apply_bulk_action(caller, request, conditions, redrive_with_delay)


@requires("operate")
async def resolve_calls(caller: Caller, run_id: str, request: ResolveRequest) -> Run:
    """The run stays dead or cancelled."""

    async def append_resolutions(snapshot: RunSnapshot) -> None:
        if snapshot.state not in ("dead", "cancelled") or not snapshot.pending:
            raise build_state_conflict(snapshot, "it has no unknown calls to resolve")
        unknown_ids = [action.tool_use_id for action in snapshot.steps]
        if extra_ids := sorted(request.resolve.keys() - {*unknown_ids}):
            message = f"{extra_ids[0][:100]!r} is not among the run's unknown calls, {unknown_ids}"
            raise Invalid.for_field("resolve", message)
        remaining_seqs = [action.seq for action in snapshot.steps if action.tool_use_id not in request.resolve]
        steps = _build_resolution_steps(snapshot, request.resolve, caller.get_attribution(request), request.note)
        await caller.context.writer.append(snapshot, steps, StateChange(pending=remaining_seqs))

    return await apply_action(caller, run_id, append_resolutions, request.expected_seq)


async def redrive_snapshot(
    writer: TrailWriter, attribution: Attribution, request: RedriveRequest, snapshot: RunSnapshot, delay: float = 0
) -> None:
    """The limit that the run reached is doubled, unless the request sets it."""
    if not can_apply("redrive", snapshot.state):
        raise build_state_conflict(snapshot, "only a dead letter can be redriven")
    # Read from the trail if possible, or this step would legitimize limits that were edited in the row.
    limits = dict(snapshot.limits)
    for step in await list_event_steps(writer.database, snapshot.id, [events.Submit, events.Redrive]):
        if isinstance(step.event, events.Submit | events.Redrive):
            limits = dict(step.event.limits)
    if snapshot.reason and snapshot.reason in limits:
        limits[snapshot.reason] = min(2 * limits[snapshot.reason], _MAX_LIMIT)
    limits |= request.limits.model_dump(exclude_none=True) if request.limits else {}
    unknown_ids = [action.tool_use_id for action in snapshot.steps]
    if request.resolve.keys() != {*unknown_ids}:
        expected = f'map each of {unknown_ids} to "rerun" or {{"result": ...}}' if unknown_ids else "be left out"
        raise Invalid.for_field("resolve", f"for this run it must {expected}")
    event = events.Redrive(**attribution, limits=limits, model=request.model, note=request.note)
    steps = [build_event_step(event), *_build_resolution_steps(snapshot, request.resolve, attribution)]
    await writer.append(snapshot, steps, StateChange("redrive", model=request.model, limits=limits, delay=delay))


def _build_resolution_steps(
    snapshot: RunSnapshot,
    resolutions: Mapping[str, Literal["rerun"] | Resolution],
    attribution: Attribution,
    note: str | None = None,
) -> list[StepRecord]:
    steps = []
    for action in snapshot.steps:
        match resolutions.get(action.tool_use_id or ""):
            case "rerun":
                steps.append(build_event_step(events.Rerun(**attribution), action))
            case Resolution(result=result, is_error=is_error):
                steps.append(build_event_step(events.Resolve(**attribution, note=note), action))
                steps.append(build_observation(action, to_text(result), is_error))
    return steps


def _check_model(caller: Caller, options: RedriveOptions) -> None:
    if options.model and options.model not in caller.context.config.models:
        raise Invalid.for_field("model", caller.context.config.describe_missing_price(options.model))
