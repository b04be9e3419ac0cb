"""Gauges read from Postgres at each scrape, since a dead worker reports nothing and its counters restart at zero."""

import asyncio
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import product
from typing import Any, get_args

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from errands.domain.types import PauseCause, Priority, Reason
from errands.errors import Unavailable
from errands.services.context import ServiceContext
from errands.store.stats import SystemStats, get_system_stats


class GaugeCollector(Collector):
    def __init__(self, context: ServiceContext) -> None:
        self._context, self._loop = context, asyncio.get_running_loop()

    def describe(self) -> list[GaugeMetricFamily]:
        return []  # Otherwise registering would call `collect`, which would deadlock on the event loop.

    def collect(self) -> Iterator[GaugeMetricFamily]:
        stats, is_writable = asyncio.run_coroutine_threadsafe(self._query_database(), self._loop).result()
        yield _build_gauge("postgres_up", "Whether this scrape could read Postgres", {(): bool(stats)})
        if stats:
            yield _build_gauge("postgres_writable", "0 if Postgres is read-only or out of disk", {(): is_writable})
            agents = stats.list_agents(self._context.config.agents)
            yield from _build_run_gauges(stats, agents)
            yield from _build_system_gauges(stats, agents, self._context.config.webhooks)

    async def _query_database(self) -> tuple[SystemStats | None, bool]:
        stats = None
        with suppress(Unavailable, TimeoutError):
            async with asyncio.timeout(4):
                if self._context.is_schema_checked:
                    stats = await get_system_stats(self._context.database)
                    await self._context.database.check_writable()
                    return stats, True
        return stats, False


def _build_run_gauges(stats: SystemStats, agents: list[str]) -> Iterator[GaugeMetricFamily]:
    reasons, states = get_args(Reason), ["queued", "running", "waiting"]
    values: Mapping[Any, float]
    values = {(agent, state): count for agent in agents for state, count in stats.count_runs(agent).items()}
    yield _build_gauge("runs", "Runs that have not finished", values, agent=agents, state=states)
    values = {(row.agent, row.reason): row.run_count for row in stats.dead}
    yield _build_gauge("dead_letters", "Runs that are dead", values, agent=agents, reason=reasons)
    values = {(row.agent, row.reason): row.last_died_at.timestamp() for row in stats.dead}
    yield _build_gauge(
        "last_dead_letter_timestamp_seconds", "When the newest died", values, agent=agents, reason=reasons
    )
    values = {(row.agent,): row.call_count for row in stats.unknown_calls}
    yield _build_gauge("unknown_calls", "Unresolved calls that may have taken effect", values, agent=agents)
    values = {(row.agent, row.priority): row.oldest_seconds for row in stats.queued}
    yield _build_gauge("oldest_queued_seconds", "Since it was due", values, agent=agents, priority=get_args(Priority))
    values = {(row.agent,): row.oldest_seconds for row in stats.started if row.state == "waiting"}
    yield _build_gauge("oldest_waiting_seconds", "Since it requested an approval", values, agent=agents)


def _build_system_gauges(
    stats: SystemStats, agents: list[str], configured_webhooks: Iterable[str]
) -> Iterator[GaugeMetricFamily]:
    values: Mapping[Any, float] = {(row.agent, row.cause): 1 for row in stats.pauses}
    yield _build_gauge("paused", "Whether the agent is paused", values, agent=agents, cause=get_args(PauseCause))
    yield _build_gauge("workers", "Workers with a lease", {(): len(stats.workers)})
    values = {(agent,): sum(agent in worker.agents for worker in stats.workers) for agent in agents}
    yield _build_gauge("agent_workers", "Workers that serve the agent", values, agent=agents)
    values = {(agent,): stats.get_cost_today(agent) for agent in agents}
    yield _build_gauge("cost_usd_today", "Dollars billed since midnight UTC", values, agent=agents)
    webhooks, states = (
        sorted({*configured_webhooks, *(row.webhook for row in stats.webhooks)}),
        ["retrying", "given_up"],
    )
    values = {(row.webhook, state): getattr(row, state) for row in stats.webhooks for state in states}
    yield _build_gauge("failing_webhooks", "Deliveries that have failed", values, webhook=webhooks, state=states)


def _build_gauge(
    name: str, description: str, values: Mapping[Any, float], **labels: Iterable[str]
) -> GaugeMetricFamily:
    """With a series for every combination of the labels. One that is missing from `values` is zero."""
    gauge = GaugeMetricFamily(f"errands_{name}", description, labels=list(labels))
    for combination in product(*labels.values()):
        gauge.add_metric(combination, values.get(combination, 0))
    return gauge
