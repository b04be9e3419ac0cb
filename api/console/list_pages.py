"""The overview, and the pages that list runs."""

import asyncio

from fastapi import Response

from errands.api.console.approvals import list_approval_items
from errands.api.console.rendering import build_url
from errands.api.console.request import ConsoleRequest
from errands.api.console.routing import route
from errands.schemas.requests import RunFilter
from errands.services.operations import get_status, list_failing_deliveries
from errands.services.run_reads import list_dead_letter_groups, list_runs

_RUNS_PAGE_SIZE = 50
_APPROVALS_PAGE_SIZE = 20


@route("GET", "", get_status)
async def show_overview(request: ConsoleRequest) -> Response:
    deliveries = (await list_failing_deliveries(request.caller)).deliveries
    return await request.render_page("overview.html", deliveries=deliveries)


@route("GET", "/runs", list_runs)
async def show_runs(request: ConsoleRequest) -> Response:
    if "metadata" in request.http_request.query_params:  # The filter form has a single KEY=VALUE field.
        key, _, value = request.query.pop("metadata", "").partition("=")
        metadata_query = {f"metadata.{key.strip()}": value.strip()} if key else {}
        return request.redirect(build_url(request.path, request.query | metadata_query))
    run_filter = request.parse_filter("cursor")
    page = await list_runs(request.caller, run_filter, _RUNS_PAGE_SIZE, request.query.get("cursor"))
    return await request.render_page("runs.html", filter=run_filter, page=page)


@route("GET", "/dead-letters", list_dead_letter_groups)
async def show_dead_letters(request: ConsoleRequest) -> Response:
    run_filter = request.parse_filter()
    groups = (await list_dead_letter_groups(request.caller, run_filter)).groups
    return await request.render_page("dead_letters.html", filter=run_filter, groups=groups)


@route("GET", "/approvals", list_runs)
async def show_approvals(request: ConsoleRequest) -> Response:
    caller, query = request.caller, request.query
    waiting_page, unknown_page = await asyncio.gather(
        list_runs(caller, RunFilter(state="waiting"), _APPROVALS_PAGE_SIZE, query.get("waiting")),
        list_runs(caller, RunFilter(has_unknown_calls=True), _APPROVALS_PAGE_SIZE, query.get("unknown")),
    )
    approvals_by_run = {run.id: await list_approval_items(request.context.database, run) for run in waiting_page.runs}
    return await request.render_page(
        "approvals.html", waiting_page=waiting_page, unknown_page=unknown_page, approvals_by_run=approvals_by_run
    )
