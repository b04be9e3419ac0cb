"""Selecting the queued runs that a worker claims next. The policy is the SQL function `errands.select_runs`."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from sqlalchemy import bindparam, exists, func, text

from errands.domain.events import EVENT_CLASSES
from errands.domain.types import Priority
from errands.store.database import Database
from errands.store.pauses import PROBED_CAUSES
from errands.store.run_filters import HAS_ID
from errands.store.snapshots import ALL_STEPS, RunSnapshot, load_snapshots, select_snapshots
from errands.store.tables import pauses, runs, workers

RECOVERED_RANK = 0
"""The rank of a run whose worker died or shut down. The lowest rank is selected first."""
PRIORITY_RANKS: dict[Priority, int] = {"high": 3, "normal": 6, "low": 9}
_PROMOTION_LIMIT = 1000

_SELECT_CLAIMABLE = select_snapshots(ALL_STEPS).where(
    HAS_ID,
    text("state || '' = 'queued'"),  # No index can serve this form, so the planner uses the ids.
    runs.c.due_at <= func.now(),
    bindparam("is_probe") | ~exists().where(pauses.c.agent == runs.c.agent),
    exists().where(workers.c.id == bindparam("worker_id"), workers.c.expires_at > func.now()),
)


class SelectedRun(NamedTuple):
    id: str
    agent: str
    rank: int
    tenant: str
    """Empty for a run that has no tenant."""


async def select_next_runs(
    database: Database, worker_id: str, max_ranks: Mapping[str, int], limit: int, previous_tenant: str
) -> list[SelectedRun]:
    """By rank, and each tenant's in submission order. `max_ranks` is by agent.

    Among tenants with equal load, the one after `previous_tenant` is first.
    """
    query = """
        SELECT CAST(id AS text), agent, rank, tenant
        FROM errands.select_runs(:worker_id, :agents, :max_ranks, :limit, :previous_tenant || chr(1), :event_types)"""
    rows = await database.fetch_rows(
        query,
        worker_id=worker_id,
        agents=list(max_ranks),
        max_ranks=list(max_ranks.values()),
        limit=limit,
        previous_tenant=previous_tenant,
        event_types=len(EVENT_CLASSES),
    )
    return [SelectedRun(**row._asdict()) for row in rows]


async def reserve_for_later_release(database: Database, run_id: str) -> None:
    """Hide a run from every worker of this release. Event types are only ever added, so their count is a version."""
    query = """
        UPDATE errands.runs SET min_event_types = greatest(min_event_types, :event_types)
        WHERE id = ANY (errands.lock_runs(:ids))"""
    await database.fetch_rows(query, ids=[run_id], event_types=len(EVENT_CLASSES) + 1)


async def promote_deferred_runs(database: Database) -> int:
    """Make a bounded number of delayed runs selectable once they are due, and return how many."""
    query = """
        UPDATE errands.runs SET is_deferred = false WHERE id = ANY (ARRAY(
            SELECT id FROM errands.runs WHERE is_deferred AND due_at <= now()
            ORDER BY due_at LIMIT :limit FOR NO KEY UPDATE SKIP LOCKED))
        RETURNING true"""
    return len(await database.fetch_rows(query, limit=_PROMOTION_LIMIT))


async def select_probe_run(database: Database, agent: str, interval_seconds: float) -> SelectedRun | None:
    """A run with which to retry the model, if no worker has in `interval_seconds` and no other pause applies.

    A rejected probe is requeued with a new `offered_at`, so one run that is always rejected cannot prolong the pause.
    """
    query = """
        WITH run AS (
            SELECT head.* FROM unnest(CAST(:ranks AS smallint[])) AS each_rank (rank), LATERAL (
                SELECT * FROM errands.ready_runs WHERE agent = :agent AND rank = each_rank.rank
                AND min_event_types <= :event_types ORDER BY tenant, id LIMIT 100
            ) AS head ORDER BY offered_at LIMIT 1
        )
        UPDATE errands.pauses AS pause SET probed_at = now() FROM run
        WHERE pause.agent = :agent AND probed_at < now() - :interval_seconds * interval '1 second'
            AND NOT EXISTS (SELECT FROM errands.pauses WHERE agent = :agent AND cause <> ALL (:causes))
        RETURNING CAST(run.id AS text), run.agent, run.rank, run.tenant"""
    ranks = [RECOVERED_RANK, *PRIORITY_RANKS.values()]
    rows = await database.fetch_rows(
        query,
        agent=agent,
        interval_seconds=interval_seconds,
        causes=PROBED_CAUSES,
        ranks=ranks,
        event_types=len(EVENT_CLASSES),
    )
    return SelectedRun(**rows[0]._asdict()) if rows else None


async def load_claimable_runs(
    database: Database, worker_id: str, ids: Sequence[str], *, is_probe: bool = False
) -> list[RunSnapshot | None]:
    """With whole trails. None unless the run is queued, due and not paused, and the worker has a lease."""
    snapshots = await load_snapshots(database, _SELECT_CLAIMABLE, ids=ids, worker_id=worker_id, is_probe=is_probe)
    snapshots_by_id = {snapshot.id: snapshot for snapshot in snapshots}
    return [snapshots_by_id.pop(run_id, None) for run_id in ids]
