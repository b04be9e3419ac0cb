"""Reading runs in order to append to them."""

from collections.abc import AsyncIterator
from dataclasses import dataclass, fields
from datetime import datetime
from typing import Any

from sqlalchemy import Select, any_, select, true

from errands.domain.events import LimitValues
from errands.domain.steps import StepRecord
from errands.domain.types import Priority, Reason, State
from errands.store.database import Database, Row
from errands.store.run_filters import HAS_ID, Condition, Conditions, iterate_pages
from errands.store.step_queries import aggregate_steps, convert_step_row
from errands.store.tables import runs, steps

ALL_STEPS = true()
PENDING_STEPS = steps.c.seq == any_(runs.c.pending)


@dataclass(slots=True)
class RunSnapshot:
    """A run's row as last read. An append advances it, or fails if another writer has appended since."""

    id: str
    agent: str
    tenant: str | None
    priority: Priority
    state: State
    reason: Reason | None
    cancel: dict[str, Any] | None
    """The fields of the cancel event that its holder has been asked to write."""
    seq: int
    turns: int
    hash: bytes
    seal: bytes | None
    limits: LimitValues
    pending: list[int] | None
    """The seq of each action that needs an approval or has an unknown outcome."""
    metadata: dict[str, Any]
    redacted: bool
    answer_seq: int | None
    webhook: str | None
    model: str
    input_tokens: int
    output_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int
    cost_usd: float
    created_at: datetime
    due_at: datetime
    steps: list[StepRecord]
    """The pending actions or the whole trail, read in the same statement as the row."""
    is_paused: bool = False
    """Whether an operator had paused its agent, as of the last append."""

    def get_row_fields(self) -> dict[str, Any]:
        """For `find_row_mismatch`. An append does not update every field, so use a freshly loaded snapshot."""
        return {name: getattr(self, name) for name in _COLUMN_NAMES} | {"pending": self.pending or []}


_COLUMN_NAMES = [field.name for field in fields(RunSnapshot) if field.name in runs.c]


def select_snapshots(step_condition: Condition = PENDING_STEPS) -> Select[Any]:
    return select(*(runs.c[name] for name in _COLUMN_NAMES), aggregate_steps(runs, step_condition))


_SELECT_SNAPSHOTS = select_snapshots()
_SELECT_BY_ID = _SELECT_SNAPSHOTS.where(HAS_ID)


def convert_snapshot_row(row: Row) -> RunSnapshot:
    return RunSnapshot(**row._asdict() | {"steps": list(map(convert_step_row, row.steps))})


async def load_snapshots(database: Database, query: Select[Any], /, **parameters: Any) -> list[RunSnapshot]:
    return list(map(convert_snapshot_row, await database.fetch_rows(query, **parameters)))


async def find_snapshot(database: Database, run_id: str, conditions: Conditions = ()) -> RunSnapshot | None:
    return next(iter(await load_snapshots(database, _SELECT_BY_ID.where(*conditions), ids=[run_id])), None)


async def iterate_snapshot_pages(database: Database, conditions: Conditions) -> AsyncIterator[list[RunSnapshot]]:
    async for rows in iterate_pages(database, _SELECT_SNAPSHOTS.where(*conditions), 500):
        yield list(map(convert_snapshot_row, rows))
