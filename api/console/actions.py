"""The forms that act on one run, agent or webhook."""

from typing import Any

from fastapi import Response

from errands.api.console import run
from errands.api.console.routing import route
from errands.api.console.visit import Visit
from errands.errors import Invalid
from errands.schemas.requests import (
    ApprovalDecision,
    ConditionalRequest,
    NoteRequest,
    RedriveRequest,
    ResolveRequest,
    WriteRequest,
)
from errands.services import cancellation, decisions, operations, redaction, redrive, run_reads


@route("POST", "/runs/{run_id}/cancel", cancellation.cancel_run, refused=run.page)
async def cancel(visit: Visit, run_id: str) -> Response:
    body = visit.body(ConditionalRequest)  # Only the page of a dead letter sends `expected_seq`.
    found = await cancellation.cancel_run(visit.caller, run_id, body, may_dismiss=body.expected_seq is not None)
    late = "The run will be cancelled when its call in progress ends."
    return visit.redirect(visit.back, {"cancelled": "Cancelled the run.", "running": late}.get(found.state))


@route("POST", "/runs/{run_id}/approvals/{tool_use_id}", decisions.decide_approval, refused=run.page)
async def decide(visit: Visit, run_id: str, tool_use_id: str) -> Response:
    approval = visit.body(ApprovalDecision, approve=visit.form.get("approve"))
    await decisions.decide_approval(visit.caller, run_id, tool_use_id, approval)
    return visit.redirect(visit.back, "Approved the call." if approval.approve else "Denied the call.")


@route("POST", "/runs/{run_id}/redrive", redrive.redrive_run, refused=run.page)
async def redrive_run(visit: Visit, run_id: str) -> Response:
    await redrive.redrive_run(visit.caller, run_id, visit.body(RedriveRequest, resolve=_parse_resolutions(visit.form)))
    return visit.redirect(visit.back, "Redrove the run. It goes on from its last step.")


@route("POST", "/runs/{run_id}/resolve", redrive.resolve_calls, refused=run.page)
async def resolve(visit: Visit, run_id: str) -> Response:
    await run_reads.get_run(visit.caller, run_id)  # A run that the key cannot see is a 404, whatever the form holds.
    await redrive.resolve_calls(
        visit.caller, run_id, visit.body(ResolveRequest, resolve=_parse_resolutions(visit.form))
    )
    return visit.redirect(visit.back, "Recorded the outcome.")


@route("POST", "/runs/{run_id}/redact", redaction.redact_run, refused=run.page)
async def redact(visit: Visit, run_id: str) -> Response:
    if "sure" not in visit.form:
        raise Invalid("tick the box to confirm that the content is to be erased")
    await redaction.redact_run(visit.caller, run_id, visit.body(WriteRequest))
    return visit.redirect(visit.back, "Redacted the run.")


@route("POST", "/agents/{name}/pause", operations.pause_agent)
async def pause(visit: Visit, name: str) -> Response:
    await operations.pause_agent(visit.caller, name, visit.body(NoteRequest))
    return visit.redirect(visit.back, f"Paused {name}. Its runs stop at the end of their turn.")


@route("POST", "/agents/{name}/resume", operations.resume_agent)
async def resume(visit: Visit, name: str) -> Response:
    agent = await operations.resume_agent(visit.caller, name, visit.body(WriteRequest))
    return visit.redirect(visit.back, f"{name} is still held up." if agent.pauses else f"Resumed {name}.")


@route("POST", "/webhooks/{name}/retry", operations.retry_deliveries)
async def retry(visit: Visit, name: str) -> Response:
    retried = await operations.retry_deliveries(visit.caller, name, visit.body(WriteRequest))
    return visit.redirect(visit.back, f"Trying {name} again: {retried.count:,} due now.")


def _parse_resolutions(form: dict[str, str]) -> dict[str, Any]:
    """From the form and not from the run, whose unknown calls may have changed since the page was rendered."""
    ids = [name.partition(".")[2] for name in form if name.startswith(("outcome.", "result."))]
    return {id: _resolution(form, id) for id in ids}


def _resolution(form: dict[str, str], id: str) -> Any:
    outcome, result = form.get(f"outcome.{id}"), form.get(f"result.{id}", "")
    if outcome == "rerun":
        return outcome
    if outcome not in ("worked", "failed") or not result.strip():
        raise Invalid("for each call, either write the result that the model is to get, or order one more try")
    return {"result": result, "is_error": outcome == "failed"}
