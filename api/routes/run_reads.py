"""Routes that read runs and their trails."""

from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi import Header, Query
from fastapi.responses import StreamingResponse
from pydantic import Field, field_validator
from sse_starlette import EventSourceResponse

from errands.api.routes.router import CurrentCaller, route
from errands.domain.types import Dimension
from errands.schemas.requests import RunFilter
from errands.schemas.responses import DeadLetterGroupList, Run, RunPage, Step, StepPage, Summary
from errands.services import audit, run_reads

_MAX_SEQ = 2**31 - 1
Seq = Annotated[int, Query(ge=0, le=_MAX_SEQ)]
_STEP_SCHEMA = {"contentMediaType": "application/json", "contentSchema": {"$ref": "#/components/schemas/Step"}}
_EVENT_SCHEMA = {"type": "object", "properties": {"id": {"type": "string"}, "data": {"type": "string", **_STEP_SCHEMA}}}
_STREAM_RESPONSES = {200: {"content": {"text/event-stream": {"schema": _EVENT_SCHEMA}}}}


class ListQuery(RunFilter):
    limit: int = Field(100, ge=1, le=1000)
    cursor: str | None = None


class SummaryQuery(RunFilter):
    by: list[Dimension] = Field(default=["state"])
    """Repeated, or separated by commas."""

    @field_validator("by", mode="before")
    @classmethod
    def _split_commas(cls, by: Any) -> Any:
        return [name for names in by for name in names.split(",") if name]


class ExportQuery(RunFilter):
    results: bool = False
    """Only the runs, one per line, without trails."""


class _JsonLinesResponse(StreamingResponse):
    media_type = "application/x-ndjson"


@route("GET", "/runs", run_reads.list_runs)
async def list_runs(caller: CurrentCaller, query: Annotated[ListQuery, Query()]) -> RunPage:
    """Newest first. Filter by metadata with `metadata.KEY=VALUE`. A page of large runs ends before `limit`."""
    return await run_reads.list_runs(caller, query, query.limit, query.cursor)


@route("GET", "/runs/{run_id}", run_reads.wait_for_run)
async def get_run(caller: CurrentCaller, run_id: str, wait: Annotated[float, Query(ge=0, le=60)] = 0) -> Run:
    """`wait` delays the response for up to that many seconds while the run is queued or running."""
    return await run_reads.wait_for_run(caller, run_id, wait)


@route("GET", "/runs/{run_id}/steps", run_reads.list_steps)
async def list_steps(
    caller: CurrentCaller, run_id: str, after: Seq = 0, limit: Annotated[int, Query(ge=1, le=1000)] = 1000
) -> StepPage:
    """The trail, from the step after the given `seq`. A page of large steps ends before `limit`."""
    return await run_reads.list_steps(caller, run_id, after, limit)


@route(
    "GET",
    "/runs/{run_id}/stream",
    run_reads.follow_steps,
    response_class=EventSourceResponse,
    responses=_STREAM_RESPONSES,
)
async def stream_steps(
    caller: CurrentCaller, run_id: str, after: Seq = 0, last_event_id: Annotated[int, Header(ge=0, le=_MAX_SEQ)] = 0
) -> EventSourceResponse:
    """Server-sent events, one for each step, until the run is succeeded, dead or cancelled."""
    chunks = await run_reads.follow_steps(caller, run_id, max(after, last_event_id))
    return EventSourceResponse("".join(map(_format_event, steps)).encode() async for steps in chunks)


@route("GET", "/summary", run_reads.summarize_runs)
async def summarize_runs(caller: CurrentCaller, query: Annotated[SummaryQuery, Query()]) -> Summary:
    """Run counts and usage. A day is the UTC date on which a run was created."""
    return await run_reads.summarize_runs(caller, query, query.by)


@route("GET", "/dead-letters", run_reads.list_dead_letter_groups)
async def list_dead_letter_groups(caller: CurrentCaller, query: Annotated[RunFilter, Query()]) -> DeadLetterGroupList:
    """By agent and reason, largest group first, each with a diagnosis of its newest run."""
    return await run_reads.list_dead_letter_groups(caller, query)


@route("GET", "/export", audit.export_runs, response_class=_JsonLinesResponse)
async def export_runs(caller: CurrentCaller, query: Annotated[ExportQuery, Query()]) -> _JsonLinesResponse:
    """Runs with their trails, prompts and tools, as JSON Lines that `errands verify --file` can check."""
    chunks = audit.export_runs(caller, query, include_trails=not query.results)
    first_chunk = await anext(chunks, b"")  # An error here can still set the response's status.

    async def iterate_chunks() -> AsyncIterator[bytes]:
        yield first_chunk
        async for chunk in chunks:
            yield chunk

    return _JsonLinesResponse(iterate_chunks())


def _format_event(step: Step) -> str:
    """In ASCII, since some clients also end a line at U+0085 and U+2028."""
    return f"id: {step.seq}\ndata: {step.model_dump_json(ensure_ascii=True)}\n\n"
