"""The status of agents, workers and webhooks, and operators' actions on them."""

from datetime import UTC, datetime, timedelta
from typing import Any

import structlog

from errands.domain.validation import suggest_name
from errands.errors import Forbidden, NotFound
from errands.schemas.requests import NoteRequest, WriteRequest
from errands.schemas.responses import AgentStatus, BulkResult, DeliveryList, HourlyTotals, Pause, Status, WorkerStatus
from errands.services.authorization import Caller, requires
from errands.store import deliveries
from errands.store.interventions import list_interventions, record_intervention
from errands.store.pauses import PROBED_CAUSES, delete_pauses, insert_pause
from errands.store.stats import SystemStats, get_system_stats, summarize_by_agent

log = structlog.get_logger()


@requires("read")
async def get_status(caller: Caller) -> Status:
    config, database = caller.context.config, caller.context.database
    stats = await get_system_stats(database)

    def build_agent_status(name: str, **totals: Any) -> AgentStatus:
        pauses = [Pause(**row._asdict()) for row in stats.pauses if row.agent == name]
        worker_count = sum(name in worker.agents for worker in stats.workers)
        return AgentStatus(name=name, pauses=pauses, workers=worker_count, **totals)

    if caller.key.tenant:
        totals = {row.agent: row._asdict() for row in await summarize_by_agent(database, caller.build_conditions())}
        names = list(dict.fromkeys([*caller.key.agents, *totals]))
        return Status(agents=[build_agent_status(name, **totals.get(name, {})) for name in names])
    names = list(filter(caller.can_access_agent, stats.list_agents(config.agents)))
    return Status(
        agents=[build_agent_status(name, **_get_agent_totals(stats, name)) for name in names],
        workers=[WorkerStatus(**row._asdict()) for row in stats.workers if not caller.key.agents],
        hours=_build_hourly_totals(stats, set(names)),
        interventions=await list_interventions(database, caller.key.agents),
    )


@requires("operate")
async def pause_agent(caller: Caller, name: str, request: NoteRequest) -> AgentStatus:
    _check_agent_access(caller, name)
    await _record_intervention(caller, "pause", name, request, request.note)
    # Every tenant can read the detail, so it omits the user and the note.
    await insert_pause(caller.context.database, name, "operator", "An operator has paused the agent.")
    return await _get_agent_status(caller, name)


@requires("operate")
async def resume_agent(caller: Caller, name: str, request: WriteRequest) -> AgentStatus:
    _check_agent_access(caller, name)
    await _record_intervention(caller, "resume", name, request)
    await delete_pauses(caller.context.database, [name], ["operator", *PROBED_CAUSES])
    caller.context.writer.notifier.notify_queued([name])
    return await _get_agent_status(caller, name)


@requires("read")
async def list_failing_deliveries(caller: Caller) -> DeliveryList:
    conditions = caller.build_conditions()
    return DeliveryList(deliveries=await deliveries.list_failing_deliveries(caller.context.database, conditions))


@requires("operate")
async def retry_deliveries(caller: Caller, name: str, request: WriteRequest) -> BulkResult:
    webhook = caller.context.config.webhooks.get(name)
    if not webhook or (caller.key.tenant and webhook.tenant not in (None, caller.key.tenant)):
        raise NotFound(f"there is no webhook {name[:64]!r}")
    await _record_intervention(caller, "retry", name, request)
    retried_count = await deliveries.retry_deliveries(caller.context.database, name, caller.build_conditions())
    return BulkResult(count=retried_count, as_of=datetime.now(UTC))


async def _record_intervention(
    caller: Caller, action: str, subject: str, request: WriteRequest, note: str | None = None
) -> None:
    """Call this before the action, so that no action goes unrecorded."""
    attribution = caller.get_attribution(request)
    await record_intervention(caller.context.database, action, subject, **attribution, note=note)
    log.warning("intervention", action=action, subject=subject, **attribution)


def _check_agent_access(caller: Caller, name: str) -> None:
    if caller.key.tenant:
        raise Forbidden("an agent serves every tenant, so a tenant's key cannot pause or resume it")
    if name not in (visible_agents := list(filter(caller.can_access_agent, caller.context.config.agents))):
        raise NotFound(f"there is no agent {name[:64]!r}; {suggest_name(name, visible_agents)}")


async def _get_agent_status(caller: Caller, name: str) -> AgentStatus:
    return next(agent for agent in (await get_status(caller)).agents if agent.name == name)


def _get_agent_totals(stats: SystemStats, name: str) -> dict[str, float]:
    return {
        **stats.count_runs(name),
        "oldest_queued_seconds": max((row.oldest_seconds for row in stats.queued if row.agent == name), default=0),
        "unknown_calls": sum(row.call_count for row in stats.unknown_calls if row.agent == name),
        "cost_usd_today": stats.get_cost_today(name),
    }


def _build_hourly_totals(stats: SystemStats, agents: set[str]) -> list[HourlyTotals]:
    current_hour = datetime.now(UTC).replace(minute=0, second=0, microsecond=0)
    hourly_totals = []
    for hour in (current_hour - timedelta(hours=offset) for offset in reversed(range(24))):
        rows = [row for row in stats.hours if row.hour == hour and row.agent in agents]
        totals = {name: sum(getattr(row, name) for row in rows) for name in HourlyTotals.model_fields.keys() - {"hour"}}
        hourly_totals.append(HourlyTotals(hour=hour, **totals))
    return hourly_totals
