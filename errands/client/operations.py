"""The operations of the API as coroutines. The synchronous client wraps these same methods."""

import time
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from contextlib import aclosing
from datetime import datetime
from typing import Any, Literal, Self, Unpack

from pydantic import BaseModel

from errands.client.arguments import (
    ActorOptions,
    ConditionalOptions,
    FilterOptions,
    NoteOptions,
    RedriveOptions,
    SubmitOptions,
    build_filter_query,
    build_run_path,
    build_submission,
    build_submissions,
    omit_none,
    quote_segment,
    split_batches,
)
from errands.client.transport import Transport
from errands.domain.types import ACTIVE_STATES, FINISHED_STATES, Dimension
from errands.errors import ApiError, FieldError, NoAnswer, format_errors
from errands.schemas.responses import (
    CREATED_COUNT_HEADER,
    AgentStatus,
    BulkResult,
    DeadLetterGroup,
    DeadLetterGroupList,
    Delivery,
    DeliveryList,
    Run,
    RunList,
    RunPage,
    Status,
    Step,
    StepPage,
    Summary,
    SummaryGroup,
)

_MAX_POLL_SECONDS = 50


class SubmittedRuns(list[Run]):
    created_count = 0
    """The number of new runs. The others already existed under their idempotency keys."""


class AsyncClient:
    """The asynchronous client. `url` and `api_key` default to ERRANDS_URL and ERRANDS_API_KEY, then to `errands dev`.

    While the API is unavailable, idempotent requests are retried for `retry_seconds`.
    """

    _transport_class = Transport

    def __init__(self, url: str | None = None, api_key: str | None = None, *, retry_seconds: float = 60) -> None:
        self._transport = self._transport_class(url, api_key, retry_seconds)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._transport.close()

    async def submit(self, goal: str, **options: Unpack[SubmitOptions]) -> Run:
        return await self._call_api(Run, "/runs", build_submission({"goal": goal, **options}))

    async def submit_many(
        self, goals: Iterable[str | Mapping[str, Any]], *, dry_run: bool = False, **options: Unpack[SubmitOptions]
    ) -> SubmittedRuns:
        """Submit goals, each a string or a dict of `goal` and its own options, in atomic requests of up to 1,000.

        If a request fails, the error's `accepted` holds the runs of the earlier requests.
        With an `idempotency_key`, a resubmitted list is deduplicated. `dry_run` only validates it.
        """
        runs, sent_count = SubmittedRuns(), 0
        for batch in split_batches(build_submissions(goals, options)):
            try:
                response = await self._transport.request("/runs/batch", {"runs": batch, "dry_run": dry_run})
            except ApiError as error:
                _annotate_batch_error(error, sent_count, runs)
                raise
            runs.extend(RunList.model_validate_json(response.content).runs)
            runs.created_count += int(response.headers.get(CREATED_COUNT_HEADER, 0))
            sent_count += len(batch)
        return runs

    async def get(self, run: Run | str, *, wait: float | None = None) -> Run:
        """Return the run. If it is queued or running, first wait up to `wait` seconds (maximum 60) for that to end."""
        return await self._call_api(Run, build_run_path(run), wait=wait)

    async def wait(self, run: Run | str, timeout: float | None = None) -> Run:
        """Return the succeeded run. Raise NoAnswer if it is dead, cancelled, waiting, or unfinished at `timeout`."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while True:
            poll_seconds = round(min(max(deadline - time.monotonic(), 0), _MAX_POLL_SECONDS), 3)
            current = await self._call_api(Run, build_run_path(run), wait=poll_seconds, deadline=deadline)
            if current.state == "succeeded":
                return current
            if current.state not in ACTIVE_STATES or time.monotonic() >= deadline:
                raise NoAnswer(current)

    async def steps(self, run: Run | str, after: int = 0) -> list[Step]:
        """Return all committed steps with a `seq` greater than `after`."""
        steps: list[Step] = []
        while True:
            page = await self._call_api(StepPage, f"{build_run_path(run)}/steps", after=after + len(steps))
            steps += page.steps
            if not page.more:
                return steps

    async def stream(self, run: Run | str, after: int = 0) -> AsyncGenerator[Step]:
        """Yield each step once, as it is committed, until the run has finished. Reconnects after a lost connection."""
        while True:
            async with aclosing(self._transport.stream_events(f"{build_run_path(run)}/stream", after=after)) as events:
                async for event in events:
                    if event.data:
                        yield (step := Step.model_validate_json(event.data))
                        after = step.seq
            if (current := await self.get(run)).state in FINISHED_STATES and current.seq <= after:
                return
            await self._transport.sleep(0.1)

    async def page(self, *, limit: int = 100, cursor: str | None = None, **filters: Unpack[FilterOptions]) -> RunPage:
        return await self._call_api(RunPage, "/runs", limit=limit, cursor=cursor, **build_filter_query(filters))

    async def runs(self, **filters: Unpack[FilterOptions]) -> AsyncGenerator[Run]:
        """Yield every matching run, newest first."""
        cursor = None
        while True:
            page = await self.page(limit=500, cursor=cursor, **filters)
            for run in page.runs:
                yield run
            if not (cursor := page.next_cursor):
                return

    async def summary(
        self, by: Sequence[Dimension] | Dimension = "state", **filters: Unpack[FilterOptions]
    ) -> list[SummaryGroup]:
        names = by if isinstance(by, str) else ",".join(by)
        return (await self._call_api(Summary, "/summary", by=names, **build_filter_query(filters))).groups

    async def dead_letters(self, **filters: Unpack[FilterOptions]) -> list[DeadLetterGroup]:
        return (await self._call_api(DeadLetterGroupList, "/dead-letters", **build_filter_query(filters))).groups

    async def export(self, *, results: bool = False, **filters: Unpack[FilterOptions]) -> AsyncGenerator[str]:
        """Yield the export's JSON lines. It is not retried: a lost connection raises Unavailable."""
        async with aclosing(
            self._transport.stream_lines("/export", results=results, **build_filter_query(filters))
        ) as lines:
            async for line in lines:
                yield line.decode()

    async def cancel(self, run: Run | str, **options: Unpack[ConditionalOptions]) -> Run:
        """With `expected_seq`, this raises Conflict if the run has changed since it had that `seq`."""
        is_idempotent = options.get("expected_seq") is None  # A retry would conflict with the first attempt.
        return await self._call_api(Run, f"{build_run_path(run)}/cancel", options, idempotent=is_idempotent)

    async def approve(self, run: Run | str, tool_use_id: str, **options: Unpack[NoteOptions]) -> Run:
        return await self._decide_approval(run, tool_use_id, {"approve": True, **options})

    async def deny(self, run: Run | str, tool_use_id: str, **options: Unpack[NoteOptions]) -> Run:
        return await self._decide_approval(run, tool_use_id, {"approve": False, **options})

    async def redrive(
        self,
        run: Run | str,
        *,
        resolve: Mapping[str, Any] | None = None,
        expected_seq: int | None = None,
        **changes: Unpack[RedriveOptions],
    ) -> Run:
        """`resolve` maps the id of each unknown call to "rerun", or to {"result": ..., "is_error": ...}."""
        body = omit_none({"resolve": resolve, "expected_seq": expected_seq, **changes})
        return await self._call_api(Run, f"{build_run_path(run)}/redrive", body, idempotent=False)

    async def resolve_calls(
        self, run: Run | str, resolve: Mapping[str, Any], **options: Unpack[ConditionalOptions]
    ) -> Run:
        """Record outcomes without a redrive. `resolve` maps each tool_use_id to {"result": ..., "is_error": ...}."""
        body = {"resolve": resolve, **options}
        return await self._call_api(Run, f"{build_run_path(run)}/resolve", body, idempotent=False)

    async def redact(self, run: Run | str, **options: Unpack[ActorOptions]) -> Run:
        return await self._call_api(Run, f"{build_run_path(run)}/redact", options)

    async def cancel_all(
        self,
        filter: FilterOptions,
        *,
        dry_run: bool = False,
        as_of: datetime | None = None,
        **options: Unpack[NoteOptions],
    ) -> BulkResult:
        body = omit_none({"filter": filter, "dry_run": dry_run, "as_of": as_of, **options})
        return await self._call_api(BulkResult, "/bulk/cancel", body, idempotent=bool(dry_run or as_of))

    async def redrive_all(
        self,
        filter: FilterOptions,
        *,
        dry_run: bool = False,
        as_of: datetime | None = None,
        per_second: float | None = None,
        resolve: Literal["rerun"] | None = None,
        **changes: Unpack[RedriveOptions],
    ) -> BulkResult:
        """Pass the `as_of` of a dry run to skip the runs that became dead letters after it."""
        options = {"dry_run": dry_run, "as_of": as_of, "per_second": per_second, "resolve": resolve}
        body = omit_none({"filter": filter, **options, **changes})
        return await self._call_api(BulkResult, "/bulk/redrive", body, idempotent=bool(dry_run or as_of))

    async def status(self) -> Status:
        return await self._call_api(Status, "/status")

    async def pause(self, agent: str, **options: Unpack[NoteOptions]) -> AgentStatus:
        return await self._call_api(AgentStatus, f"/agents/{quote_segment(agent)}/pause", options)

    async def resume(self, agent: str, **options: Unpack[ActorOptions]) -> AgentStatus:
        return await self._call_api(AgentStatus, f"/agents/{quote_segment(agent)}/resume", options)

    async def failing_webhooks(self) -> list[Delivery]:
        return (await self._call_api(DeliveryList, "/webhooks/failing")).deliveries

    async def retry_webhooks(self, name: str, **options: Unpack[ActorOptions]) -> BulkResult:
        return await self._call_api(BulkResult, f"/webhooks/{quote_segment(name)}/retry", options)

    async def _call_api[M: BaseModel](self, response_model: type[M], path: str, body: Any = None, **options: Any) -> M:
        return response_model.model_validate_json((await self._transport.request(path, body, **options)).content)

    async def _decide_approval(self, run: Run | str, tool_use_id: str, body: dict[str, Any]) -> Run:
        path = f"{build_run_path(run)}/approvals/{quote_segment(tool_use_id)}"
        return await self._call_api(Run, path, body, idempotent=False)


def _annotate_batch_error(error: ApiError, first_index: int, accepted: Sequence[Run]) -> None:
    """Make the run indexes in `error` relative to the caller's list; the API's are relative to one request."""
    field_errors = [_offset_run_index(field_error, first_index) for field_error in error.errors]
    detail = str(error) if field_errors == list(error.errors) else format_errors(field_errors)
    if accepted:
        detail += f". The {len(accepted):,} runs before this request were accepted"
    error.args, error.errors, error.accepted = (detail,), field_errors, accepted


def _offset_run_index(error: FieldError, offset: int) -> FieldError:
    match error.loc:
        case ("runs", int(index), *path):
            return error._replace(loc=("runs", index + offset, *path))
    return error
