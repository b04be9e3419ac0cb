"""Bulk redrive and cancel. A GET previews the count, and the POST applies to the runs that it counted."""

from fastapi import Response

from errands.api.console.rendering import format_count, format_duration
from errands.api.console.request import ConsoleRequest, parse_fields
from errands.api.console.routing import route
from errands.errors import Invalid
from errands.schemas.requests import BulkRedriveRequest, BulkRequest
from errands.services.cancellation import cancel_matching_runs
from errands.services.redrive import redrive_matching_runs


@route("GET", "/bulk/redrive", redrive_matching_runs)
async def preview_redrive(request: ConsoleRequest) -> Response:
    body = parse_fields(BulkRedriveRequest, _build_preview_fields(request) | {"resolve": "rerun"})
    preview = await redrive_matching_runs(request.caller, body)
    return await request.render_page("bulk.html", operation="redrive", bulk_request=body, preview=preview)


@route("GET", "/bulk/cancel", cancel_matching_runs)
async def preview_cancel(request: ConsoleRequest) -> Response:
    body = parse_fields(BulkRequest, _build_preview_fields(request))
    preview = await cancel_matching_runs(request.caller, body)
    return await request.render_page("bulk.html", operation="cancel", bulk_request=body, preview=preview)


@route("POST", "/bulk/redrive", redrive_matching_runs, on_error=preview_redrive)
async def redrive_runs(request: ConsoleRequest) -> Response:
    options = {name: request.form[name] for name in ("per_second", "resolve") if name in request.form}
    body = request.parse_body(BulkRedriveRequest, **_build_confirmed_fields(request), **options)
    if body.filter.reason == "unknown_outcome" and not body.resolve:
        raise Invalid("select the checkbox to confirm that these calls may run a second time")
    run_count = (await redrive_matching_runs(request.caller, body)).count
    notice = f"Redrove {format_count(run_count, 'run')}."
    if run_count > body.per_second:
        notice += f" They start over the next {format_duration(run_count / body.per_second)}."
    return request.redirect("/console", notice)


@route("POST", "/bulk/cancel", cancel_matching_runs, on_error=preview_cancel)
async def cancel_runs(request: ConsoleRequest) -> Response:
    body = request.parse_body(BulkRequest, **_build_confirmed_fields(request))
    run_count = (await cancel_matching_runs(request.caller, body)).count
    return request.redirect("/console", f"Cancelled {format_count(run_count, 'run')}.")


def _build_preview_fields(request: ConsoleRequest) -> dict[str, object]:
    return {"filter": request.parse_filter().to_query_parameters(), "dry_run": True, "as_of": request.form.get("as_of")}


def _build_confirmed_fields(request: ConsoleRequest) -> dict[str, object]:
    if "as_of" not in request.form:
        raise Invalid("the form has no as_of; review this preview and submit it again")
    return _build_preview_fields(request) | {"dry_run": False}
