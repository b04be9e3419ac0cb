"""Reading whole trails to export or verify them, and updating seals."""

from collections.abc import AsyncIterator, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Select

from errands.domain.steps import StepRecord
from errands.schemas.responses import Run
from errands.store.database import Database, Row
from errands.store.run_filters import HAS_ID, Conditions, iterate_pages
from errands.store.run_queries import convert_run_row, select_run_sizes, select_runs, split_by_size
from errands.store.snapshots import ALL_STEPS, RunSnapshot, convert_snapshot_row, select_snapshots
from errands.store.step_queries import aggregate_steps, convert_step_row
from errands.store.tables import runs

_SELECT_WITH_TRAILS = select_runs().add_columns(aggregate_steps(runs, ALL_STEPS).label("trail"))
_SELECT_SNAPSHOTS = select_snapshots(ALL_STEPS)
_SELECT_SIZES = select_run_sizes(ALL_STEPS)
_MAX_CHUNK_BYTES = 2**20


class RunWithTrail(NamedTuple):
    run: Run
    seal: bytes | None
    steps: list[StepRecord]


class TrailEnd(NamedTuple):
    run_id: str
    seq: int
    hash: bytes


async def iterate_runs_with_trails(database: Database, conditions: Conditions) -> AsyncIterator[list[RunWithTrail]]:
    async for rows in _iterate_chunks(database, _SELECT_WITH_TRAILS, conditions):
        yield [RunWithTrail(convert_run_row(row), row.seal, list(map(convert_step_row, row.trail))) for row in rows]


async def iterate_snapshots_with_trails(database: Database, conditions: Conditions) -> AsyncIterator[RunSnapshot]:
    async for rows in _iterate_chunks(database, _SELECT_SNAPSHOTS, conditions):
        for row in rows:
            yield convert_snapshot_row(row)


async def find_orphaned_steps(database: Database) -> Sequence[Row]:
    """The `run_id` and first `seq` of each trail whose run was deleted."""
    query = """
        SELECT run_id, min(seq) AS seq FROM errands.steps
        WHERE NOT EXISTS (SELECT FROM errands.runs WHERE id = run_id) GROUP BY run_id"""
    return await database.fetch_rows(query)


async def find_missing_trail_ends(database: Database, ends: Sequence[TrailEnd]) -> Sequence[Row]:
    """The `run_id`, `seq` and `run_exists` of each of `ends` that is no longer a step of its run."""
    query = """
        SELECT expected.run_id, expected.seq, EXISTS (SELECT FROM errands.runs WHERE id = expected.run_id) AS run_exists
        FROM unnest(CAST(:ids AS uuid[]), CAST(:seqs AS integer[]), CAST(:hashes AS bytea[]))
            AS expected (run_id, seq, hash)
        WHERE NOT EXISTS (SELECT FROM errands.steps JOIN errands.runs ON id = run_id
            WHERE (steps.run_id, steps.seq, steps.hash) = (expected.run_id, expected.seq, expected.hash))"""
    ids, seqs, hashes = zip(*ends, strict=True)
    return await database.fetch_rows(query, ids=ids, seqs=seqs, hashes=hashes)


async def update_seal(database: Database, snapshot: RunSnapshot, seal: bytes) -> bool:
    """False if the run has had an append since `snapshot` was read."""
    query = "UPDATE errands.runs SET seal = :seal WHERE id = :id AND hash = :hash RETURNING true"
    return bool(await database.fetch_value(query, id=snapshot.id, hash=snapshot.hash, seal=seal))


async def _iterate_chunks(database: Database, query: Select[Any], conditions: Conditions) -> AsyncIterator[list[Row]]:
    """Newest first, and bounded in bytes, since trails differ in size by orders of magnitude."""
    query = query.where(HAS_ID)
    async for size_rows in iterate_pages(database, _SELECT_SIZES.where(*conditions), 500):
        for chunk in split_by_size(size_rows, _MAX_CHUNK_BYTES):
            rows = await database.fetch_rows(query, ids=[row.id for row in chunk])
            yield sorted(rows, key=lambda row: (row.created_at, row.id), reverse=True)
