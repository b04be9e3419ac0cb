"""Routes for agents, workers and webhooks."""

from errands.api.routes.router import CurrentCaller, route
from errands.schemas.requests import NoteRequest, WriteRequest
from errands.schemas.responses import AgentStatus, BulkResult, DeliveryList, Status
from errands.services import operations


@route("GET", "/status", operations.get_status)
async def get_status(caller: CurrentCaller) -> Status:
    """Queues, pauses, workers, the last day's totals and interventions. A tenant's key gets only its own agents."""
    return await operations.get_status(caller)


@route("POST", "/agents/{name}/pause", operations.pause_agent)
async def pause_agent(caller: CurrentCaller, name: str, body: NoteRequest | None = None) -> AgentStatus:
    """Its runs stop at the end of their turn, and stay queued."""
    return await operations.pause_agent(caller, name, body or NoteRequest())


@route("POST", "/agents/{name}/resume", operations.resume_agent)
async def resume_agent(caller: CurrentCaller, name: str, body: WriteRequest | None = None) -> AgentStatus:
    """End an operator's pause, and retry a rejected API key or a spend cap now. A `daily_budget` pause remains."""
    return await operations.resume_agent(caller, name, body or WriteRequest())


@route("GET", "/webhooks/failing", operations.list_failing_deliveries)
async def list_failing_deliveries(caller: CurrentCaller) -> DeliveryList:
    """The newest 200 deliveries that have failed and not succeeded since."""
    return await operations.list_failing_deliveries(caller)


@route("POST", "/webhooks/{name}/retry", operations.retry_deliveries)
async def retry_deliveries(caller: CurrentCaller, name: str, body: WriteRequest | None = None) -> BulkResult:
    """Retry an endpoint's failed deliveries now, including abandoned ones."""
    return await operations.retry_deliveries(caller, name, body or WriteRequest())
