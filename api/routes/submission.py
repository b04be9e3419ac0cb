"""Routes that create runs."""

from typing import Annotated

from fastapi import Header, Response

from errands.api.routes.router import CurrentCaller, route
from errands.errors import Invalid
from errands.schemas.requests import BatchSubmission, Name, Submission
from errands.schemas.responses import CREATED_COUNT_HEADER, Run, RunList
from errands.services import submission

IdempotencyKey = Annotated[Name | None, Header()]


@route("POST", "/runs", submission.submit_run, status_code=202)
async def submit_run(caller: CurrentCaller, body: Submission, idempotency_key: IdempotencyKey = None) -> Run:
    """Submit a goal. The run is committed before the response is sent."""
    if idempotency_key:
        if body.idempotency_key not in (None, idempotency_key):
            raise Invalid.for_field("idempotency_key", "the field and the header differ")
        body.idempotency_key = idempotency_key
    return await submission.submit_run(caller, body)


@route("POST", "/runs/batch", submission.submit_batch, status_code=202)
async def submit_batch(
    caller: CurrentCaller, body: BatchSubmission, response: Response, idempotency_key: IdempotencyKey = None
) -> RunList:
    """Submit up to 1,000 goals, all or none. A run that has no key gets one derived from the `Idempotency-Key`."""
    result = await submission.submit_batch(caller, body, idempotency_key)
    response.headers[CREATED_COUNT_HEADER] = str(result.created_count)
    return RunList(runs=result.runs)
