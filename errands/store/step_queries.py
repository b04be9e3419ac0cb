"""Reading steps, and converting them to and from rows."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple, Self

from sqlalchemy import ColumnElement, FromClause, bindparam, func, literal_column, or_, select, tuple_

from errands.domain.events import Approval, ApprovalRequest, BaseEvent, get_tag
from errands.domain.json_codec import sanitize_text
from errands.domain.steps import StepRecord
from errands.store.database import Database, Row
from errands.store.tables import steps


class StepRow(NamedTuple):
    """The SQL type `errands.new_step`."""

    run_id: str
    at: datetime
    seq: int
    turn: int
    kind: str
    is_error: bool | None
    tool_use_id: str | None
    tool: str | None
    salt: bytes | None
    digest: bytes
    hash: bytes
    body: str | None

    @classmethod
    def from_step(cls, run_id: str, step: StepRecord) -> Self:
        return cls(
            run_id=run_id,
            at=step.at,
            seq=step.seq,
            turn=step.turn,
            kind=step.kind,
            is_error=step.is_error,
            tool_use_id=step.tool_use_id,
            tool=step.tool,
            salt=step.salt,
            digest=step.digest,
            hash=step.hash,
            body=None if step.body is None else step.body.decode(),
        )


_STEP: ColumnElement[Any] = literal_column(
    f"CAST(ROW({', '.join(f'steps.{name}' for name in StepRow._fields)}) AS errands.new_step)"
)
_SELECT_STEPS = (
    select(steps).where(steps.c.run_id == bindparam("id"), steps.c.seq > bindparam("after")).order_by(steps.c.seq)
)
BODY_BYTES = func.coalesce(func.octet_length(steps.c.body), 0)
_sizes = (
    _SELECT_STEPS.with_only_columns(steps.c.seq, (func.sum(BODY_BYTES).over(order_by=steps.c.seq) - BODY_BYTES))
    .limit(bindparam("limit"))
    .subquery()
)
_page_end = select(func.max(_sizes.c.seq)).where(_sizes.c[1] < bindparam("max_bytes")).scalar_subquery()
_SELECT_STEP_PAGE = _SELECT_STEPS.where(steps.c.seq <= _page_end)


def convert_step_row(row: Mapping[str, Any]) -> StepRecord:
    return StepRecord(
        kind=row["kind"],
        body=None if row["body"] is None else row["body"].encode(),
        tool_use_id=row["tool_use_id"],
        tool=row["tool"],
        is_error=row["is_error"],
        at=row["at"],
        seq=row["seq"],
        turn=row["turn"],
        salt=row["salt"],
        digest=row["digest"],
        hash=row["hash"],
    )


def aggregate_steps(run: FromClause, condition: ColumnElement[bool]) -> ColumnElement[Any]:
    """A run's matching steps as the array column `steps`, so that one statement reads them and the run consistently."""
    query = select(_STEP).where(steps.c.run_id == run.c.id, condition).order_by(steps.c.seq).correlate(run)
    return func.array(query.scalar_subquery()).label("steps")


async def list_steps(database: Database, run_id: str, after: int = 0) -> list[StepRecord]:
    return _convert_rows(await database.fetch_rows(_SELECT_STEPS, id=run_id, after=after))


async def list_step_page(database: Database, run_id: str, after: int, limit: int, max_bytes: int) -> list[StepRecord]:
    """At most `limit` steps. The page ends with the step that reaches `max_bytes`."""
    rows = await database.fetch_rows(_SELECT_STEP_PAGE, id=run_id, after=after, limit=limit, max_bytes=max_bytes)
    return _convert_rows(rows)


async def list_truncated_steps(
    database: Database, run_id: str, turns: range, last_seq: int, max_chars: int
) -> list[StepRecord]:
    """The steps of `turns`, each with at most the first `max_chars` characters of its body."""
    columns = [func.left(column, max_chars).label("body") if column is steps.c.body else column for column in steps.c]
    in_range = steps.c.seq <= last_seq, steps.c.turn.between(turns.start, turns.stop - 1)
    query = _SELECT_STEPS.with_only_columns(*columns).where(*in_range)
    return _convert_rows(await database.fetch_rows(query, id=run_id, after=0))


async def list_event_steps(
    database: Database, run_id: str, event_classes: Sequence[type[BaseEvent]], after: int = 0
) -> list[StepRecord]:
    query = _SELECT_STEPS.where(or_(*map(_match_event, event_classes)))
    return _convert_rows(await database.fetch_rows(query, id=run_id, after=after))


async def list_approval_steps(database: Database, run_id: str, first_turn: int, last_seq: int) -> list[StepRecord]:
    """The actions that have needed an approval, and the decisions on them."""
    in_range = steps.c.run_id == run_id, steps.c.turn >= first_turn, steps.c.seq <= last_seq
    call = steps.c.turn, steps.c.tool_use_id
    requested_calls = select(*call).where(*in_range, _match_event(ApprovalRequest)).correlate(None)
    is_listed = tuple_(*call).in_(requested_calls) & ((steps.c.kind == "action") | _match_event(Approval))
    return _convert_rows(await database.fetch_rows(select(steps).where(*in_range, is_listed).order_by(steps.c.seq)))


async def has_call(database: Database, run_id: str, tool_use_id: str) -> bool:
    query = "SELECT true FROM errands.steps WHERE run_id = :id AND tool_use_id = :tool_use_id LIMIT 1"
    return bool(await database.fetch_value(query, id=run_id, tool_use_id=sanitize_text(tool_use_id)))


async def find_unknown_calls(database: Database, ids: Sequence[str]) -> list[list[int]]:
    """For each run, the seq of each action whose non-idempotent call started and has no recorded outcome."""
    query = """
        SELECT CAST(id AS text), errands.find_unknown_calls(run) AS seqs FROM errands.runs AS run
        WHERE id = ANY (:ids)"""
    seqs_by_id = {row.id: row.seqs for row in await database.fetch_rows(query, ids=ids)}
    return [seqs_by_id.get(run_id, []) for run_id in ids]


def _match_event(event_class: type[BaseEvent]) -> ColumnElement[bool]:
    return (steps.c.kind == "event") & func.starts_with(steps.c.body, f'{{"type":"{get_tag(event_class)}"')


def _convert_rows(rows: Sequence[Row]) -> list[StepRecord]:
    return [convert_step_row(row._asdict()) for row in rows]
