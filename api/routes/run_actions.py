"""Routes that cancel, approve, redrive, resolve and redact runs."""

from errands.api.routes.router import CurrentCaller, route
from errands.schemas.requests import (
    ApprovalDecision,
    BulkRedriveRequest,
    BulkRequest,
    ConditionalRequest,
    RedriveRequest,
    ResolveRequest,
    WriteRequest,
)
from errands.schemas.responses import BulkResult, Run
from errands.services import cancellation, decisions, redaction, redrive


@route("POST", "/runs/{run_id}/cancel", cancellation.cancel_run)
async def cancel_run(caller: CurrentCaller, run_id: str, body: ConditionalRequest | None = None) -> Run:
    """A run whose non-idempotent call has started stays `running` until that call ends.

    A cancelled run keeps its `unknown_calls`, unless an operator cancels it while it is a dead letter.
    """
    return await cancellation.cancel_run(caller, run_id, body or ConditionalRequest())


@route("POST", "/runs/{run_id}/approvals/{tool_use_id}", decisions.decide_approval)
async def decide_approval(caller: CurrentCaller, run_id: str, tool_use_id: str, body: ApprovalDecision) -> Run:
    """Approve or deny one call of a waiting run. The last decision queues the run."""
    return await decisions.decide_approval(caller, run_id, tool_use_id, body)


@route("POST", "/runs/{run_id}/redrive", redrive.redrive_run)
async def redrive_run(caller: CurrentCaller, run_id: str, body: RedriveRequest | None = None) -> Run:
    """Requeue a dead letter. The limit that it reached is doubled, unless `limits` sets it."""
    return await redrive.redrive_run(caller, run_id, body or RedriveRequest())


@route("POST", "/runs/{run_id}/resolve", redrive.resolve_calls)
async def resolve_calls(caller: CurrentCaller, run_id: str, body: ResolveRequest) -> Run:
    """Record the outcome of unknown calls of a cancelled or dead run. The run's state does not change."""
    return await redrive.resolve_calls(caller, run_id, body)


@route("POST", "/runs/{run_id}/redact", redaction.redact_run)
async def redact_run(caller: CurrentCaller, run_id: str, body: WriteRequest | None = None) -> Run:
    """Permanently erase the content of a succeeded or cancelled run. Its chain still verifies."""
    return await redaction.redact_run(caller, run_id, body or WriteRequest())


@route("POST", "/bulk/cancel", cancellation.cancel_matching_runs)
async def cancel_matching_runs(caller: CurrentCaller, body: BulkRequest) -> BulkResult:
    """Cancel every run that matches and has neither succeeded nor been cancelled."""
    return await cancellation.cancel_matching_runs(caller, body)


@route("POST", "/bulk/redrive", redrive.redrive_matching_runs)
async def redrive_matching_runs(caller: CurrentCaller, body: BulkRedriveRequest) -> BulkResult:
    """Redrive every dead letter that matches. They are queued at once, with start times spaced by `per_second`."""
    return await redrive.redrive_matching_runs(caller, body)
