"""The page of a run, and the page of one of its steps."""

from typing import Any
from zlib import crc32

from fastapi import Response
from pydantic import BaseModel, Field

from errands.api.console.approvals import list_approval_items
from errands.api.console.rendering import build_url
from errands.api.console.request import ConsoleRequest, parse_fields
from errands.api.console.routing import route
from errands.api.console.turns import load_turns
from errands.domain.diagnosis import diagnose_dead_letter
from errands.domain.types import ACTIVE_STATES
from errands.errors import NotFound
from errands.schemas.responses import Run
from errands.services import run_reads
from errands.services.authorization import normalize_run_id
from errands.store.step_queries import list_steps

_MAX_PAGE_TURNS = 25
_TARGET_PAGE_STEPS = 500  # A page has fewer turns if, at the run's average, they would exceed this many steps.


class _RunQuery(BaseModel):
    turn: int | None = Field(None, ge=0)
    """The first turn to show. By default, the page ends with the run's last turn."""
    version: str | None = None
    """In a poll: the version of the run that the page shows."""
    approvals_from: int | None = Field(None, ge=1, lt=2**31)
    """In a poll: the turn of the first approval request that the page shows."""


class _StepPath(BaseModel):
    seq: int = Field(ge=1, lt=2**31)


@route("GET", "/runs/{run_id}", run_reads.get_run)
async def show_run(request: ConsoleRequest, run_id: str, **_: str) -> Response:
    query, database = parse_fields(_RunQuery, request.query), request.context.database
    run = await run_reads.get_run(request.caller, run_id)
    if query.version == _compute_version(run, run.seq):
        return Response(status_code=204)
    page_size = max(2, min(_MAX_PAGE_TURNS, _TARGET_PAGE_STEPS * run.turns // run.seq))
    first_turn = min(run.turns - page_size + 1 if query.turn is None else query.turn, run.turns)
    last_turn = min(max(first_turn, 1) + page_size - 1, run.turns)
    turns = await load_turns(database, run, first_turn if first_turn > 1 else 0, last_turn)
    approvals = await list_approval_items(database, run, query.approvals_from)
    path, poll_url = f"/console/runs/{run.id}", None
    should_poll = bool(query.version) if last_turn < run.turns else run.state not in ("succeeded", "cancelled")
    if should_poll:
        version = _compute_version(run, turns[-1].last_seq)
        approvals_from = approvals[0].action.turn if approvals else None
        poll_url = build_url(path, turn=last_turn, version=version, approvals_from=approvals_from)
    variables = {
        "approvals": approvals,
        "run": run,
        "path": path,
        "turns": turns,
        "previous_page_turn": max(first_turn - page_size, 1) if first_turn > 1 else None,
        "next_page_turn": last_turn + 1 if last_turn < run.turns and not query.version else None,
        "poll_url": poll_url,
        "diagnosis": diagnose_dead_letter(await list_steps(database, run.id)) if run.state == "dead" else None,
    }
    if query.version and run.state in ACTIVE_STATES:  # These polls are too frequent to query the navigation's counts.
        return request.render("run.html", **variables)
    return await request.render_page("run.html", **variables)


@route("GET", "/runs/{run_id}/steps/{seq}", run_reads.list_steps)
async def show_step(request: ConsoleRequest, run_id: str, seq: str) -> Response:
    after = parse_fields(_StepPath, {"seq": seq}).seq - 1
    page = await run_reads.list_steps(request.caller, run_id, after=after, limit=1)
    if not page.steps:
        raise NotFound(f"the run has no step {seq}")
    step, run_id = page.steps[0], normalize_run_id(run_id)
    image_urls = _extract_image_urls(step.content)
    return await request.render_page("step.html", run_id=run_id, step=step, has_next=page.more, image_urls=image_urls)


def _extract_image_urls(content: Any) -> list[str]:
    """Data URLs of the base64 images in `content`. An image with a URL source is not fetched."""
    match content:
        case {"type": "image", "source": {"type": "base64", "media_type": media_type, "data": data}}:
            return [f"data:{media_type};base64,{data}"]
        case {"type": "attachment", "block": block}:
            return _extract_image_urls(block)
        case list():
            return [*_extract_image_urls(block) for block in content]
    return []


def _compute_version(run: Run, seq: int) -> str:
    """Includes `detail`, which a pause or a cancel request changes without appending a step."""
    return f"{seq}-{crc32((run.detail or '').encode())}"
