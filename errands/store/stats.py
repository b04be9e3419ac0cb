"""System-wide counts for the status API and the gauges. `get_system_stats` reads no succeeded run."""

import asyncio
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from sqlalchemy import Double, cast, func, select, text

from errands.domain.types import OPEN_STATES
from errands.store.database import Database, Row
from errands.store.deliveries import IS_FAILING
from errands.store.pauses import list_pauses
from errands.store.run_filters import HAS_UNKNOWN_CALLS, Conditions, match_states
from errands.store.tables import runs

_QUEUED = """
    SELECT agent, CAST(priority AS text), count(*) AS run_count,
        greatest(0, CAST(extract(epoch FROM now() - min(due_at)) AS float)) AS oldest_seconds
    FROM errands.runs WHERE state = 'queued' GROUP BY agent, runs.priority"""
_STARTED = """
    SELECT agent, CAST(state AS text), count(*) AS run_count,
        CAST(extract(epoch FROM now() - min(due_at)) AS float) AS oldest_seconds
    FROM errands.runs WHERE state IN ('running', 'waiting') GROUP BY agent, runs.state"""
_DEAD = """
    SELECT agent, reason, count(*) AS run_count, max(finished_at) AS last_died_at
    FROM errands.runs WHERE reason IS NOT NULL GROUP BY agent, reason"""
_UNKNOWN_CALLS = """
    SELECT agent, sum(cardinality(pending)) AS call_count
    FROM errands.runs WHERE state >= 'dead' AND pending <> '{}' GROUP BY agent"""
_WORKERS = "SELECT id, agents, slots, started_at FROM errands.workers WHERE expires_at > now() ORDER BY started_at"
_HOURS = """
    SELECT hour, agent, sum(succeeded) AS succeeded, sum(dead) AS dead, sum(cancelled) AS cancelled,
        sum(cost_usd) AS cost_usd, hour >= date_trunc('day', now(), 'UTC') AS is_today
    FROM errands.activity WHERE hour > now() - interval '24 hours' GROUP BY hour, agent"""
_WEBHOOKS = f"""
    SELECT webhook, count(due_at) AS retrying, count(*) - count(due_at) AS given_up
    FROM errands.deliveries WHERE {IS_FAILING} GROUP BY webhook"""


class SystemStats(NamedTuple):
    queued: Sequence[Row]
    started: Sequence[Row]
    dead: Sequence[Row]
    unknown_calls: Sequence[Row]
    workers: Sequence[Row]
    hours: Sequence[Row]
    webhooks: Sequence[Row]
    pauses: Sequence[Row]

    def list_agents(self, configured_agents: Iterable[str]) -> list[str]:
        """Includes removed agents that still have runs, unknown calls or spend in the last day."""
        rows = (*self.queued, *self.started, *self.dead, *self.unknown_calls, *self.hours)
        return list(dict.fromkeys([*configured_agents, *(row.agent for row in rows)]))

    def count_runs(self, agent: str) -> dict[str, int]:
        """By state: queued, running, waiting and dead."""
        rows_by_state = {"queued": self.queued, "dead": self.dead}
        rows_by_state |= {
            state: [row for row in self.started if row.state == state] for state in ("running", "waiting")
        }
        return {
            state: sum(row.run_count for row in rows if row.agent == agent) for state, rows in rows_by_state.items()
        }

    def get_cost_today(self, agent: str) -> float:
        return round(float(sum(row.cost_usd for row in self.hours if row.agent == agent and row.is_today)), 10)


async def get_system_stats(database: Database) -> SystemStats:
    queries = {
        "queued": _QUEUED,
        "started": _STARTED,
        "dead": _DEAD,
        "unknown_calls": _UNKNOWN_CALLS,
        "workers": _WORKERS,
        "hours": _HOURS,
        "webhooks": _WEBHOOKS,
    }
    pauses, *results = await asyncio.gather(list_pauses(database), *map(database.fetch_rows, queries.values()))
    return SystemStats(pauses=pauses, **dict(zip(queries, results, strict=True)))


async def summarize_by_agent(database: Database, conditions: Conditions) -> Sequence[Row]:
    """The numeric fields of AgentStatus, over the matching runs that need attention or were created today."""
    is_from_today = runs.c.created_at >= text("date_trunc('day', now(), 'UTC')")
    first_due_at = func.min(runs.c.due_at).filter(match_states("queued"))
    query = select(
        runs.c.agent,
        *(func.count().filter(match_states(state)).label(state) for state in OPEN_STATES),
        func.coalesce(func.sum(func.cardinality(runs.c.pending)).filter(HAS_UNKNOWN_CALLS), 0).label("unknown_calls"),
        func.greatest(0, cast(func.extract("epoch", func.now() - first_due_at), Double)).label("oldest_queued_seconds"),
        func.coalesce(func.sum(runs.c.cost_usd).filter(is_from_today), 0).label("cost_usd_today"),
    )
    is_relevant = (
        match_states(*OPEN_STATES) | HAS_UNKNOWN_CALLS | (match_states("succeeded", "cancelled") & is_from_today)
    )
    return await database.fetch_rows(
        query.where(is_relevant, *conditions).group_by(runs.c.agent).order_by(runs.c.agent)
    )
