"""Which worker holds which runs. All times are on the database's clock."""

from collections.abc import Sequence

from sqlalchemy import bindparam, text

from errands.domain.json_codec import to_text
from errands.store.database import Database, Row
from errands.store.row_locks import LOCK_TIMEOUT_SECONDS, retry_while_locked
from errands.store.snapshots import RunSnapshot, load_snapshots, select_snapshots
from errands.store.tables import runs

_SELECT_HELD = select_snapshots().where(
    runs.c.holder == bindparam("holder"), text("id NOT IN (SELECT unnest(CAST(:exclude_ids AS uuid[])))")
)
_SELECT_ORPHANED = _SELECT_HELD.where(
    text("NOT EXISTS (SELECT FROM errands.workers WHERE id = runs.holder AND expires_at > now())")
)


async def list_dead_workers(database: Database, observer_id: str, lease_seconds: float) -> list[str]:
    """Holders whose lease was released or has expired.

    An expiry counts only once the observer has renewed without a gap for `lease_seconds`. Otherwise the first worker
    to reconnect after an outage would take over the runs of all the others.
    """
    query = """
        SELECT holder FROM (SELECT DISTINCT holder FROM errands.runs WHERE holder IS NOT NULL) AS held
            LEFT JOIN errands.workers AS lease ON lease.id = holder
        WHERE lease.id IS NULL OR (lease.expires_at <= now() AND EXISTS (
            SELECT FROM errands.workers WHERE id = :id AND unbroken_since < now() - :seconds * interval '1 second'
                AND expires_at - :seconds * interval '0.5 second' > now()))"""
    return [row.holder for row in await database.fetch_rows(query, id=observer_id, seconds=lease_seconds)]


async def list_held_runs(database: Database, holder: str, exclude_ids: Sequence[str] = ()) -> list[RunSnapshot]:
    return await load_snapshots(database, _SELECT_HELD, holder=holder, exclude_ids=exclude_ids)


async def list_orphaned_runs(database: Database, holder: str, exclude_ids: Sequence[str] = ()) -> list[RunSnapshot]:
    """The runs of a dead worker, unless it has renewed its lease since."""
    return await load_snapshots(database, _SELECT_ORPHANED, holder=holder, exclude_ids=exclude_ids)


async def check_runs_held(database: Database, holder: str, ids: Sequence[str]) -> list[bool]:
    query = "SELECT CAST(id AS text) FROM errands.runs WHERE id = ANY (CAST(:ids AS uuid[])) AND holder = :holder"
    held_ids = {row.id for row in await database.fetch_rows(query, ids=ids, holder=holder)}
    return [run_id in held_ids for run_id in ids]


async def request_cancel(database: Database, run_id: str, request: dict[str, str]) -> bool:
    """Ask the run's holder to cancel it, with these fields of the event. False if no worker holds it."""
    query = """
        WITH updated AS (
            UPDATE errands.runs SET cancel = coalesce(cancel, :request) WHERE id = ANY (ARRAY(
                SELECT id FROM errands.runs WHERE id = :id AND holder IS NOT NULL FOR NO KEY UPDATE SKIP LOCKED))
            RETURNING id
        )
        SELECT EXISTS (SELECT FROM updated) AS is_requested,
            EXISTS (SELECT FROM errands.runs WHERE id = :id AND holder IS NOT NULL) AS is_held"""
    is_requested = False

    async def update_row() -> bool:
        nonlocal is_requested
        [row] = await database.fetch_rows(query, id=run_id, request=to_text(request))
        is_requested = row.is_requested
        return bool(row.is_held and not is_requested)

    await retry_while_locked(run_id, update_row, LOCK_TIMEOUT_SECONDS)
    return is_requested


async def list_cancel_requests(database: Database, holder: str) -> Sequence[Row]:
    query = "SELECT CAST(id AS text) FROM errands.runs WHERE holder = :holder AND cancel IS NOT NULL"
    return await database.fetch_rows(query, holder=holder)
