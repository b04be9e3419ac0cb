"""Reading runs as the API returns them."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby
from typing import Any, get_args

from sqlalchemy import ColumnElement, FromClause, Select, Text, and_, any_, cast, func, select, text, true

from errands.domain.steps import StepRecord
from errands.domain.types import Dimension, State, Usage
from errands.schemas.responses import Run, SummaryGroup
from errands.store.database import Database, Row
from errands.store.run_filters import (
    HAS_ID,
    NEWEST_FIRST,
    Condition,
    Conditions,
    PagePosition,
    match_states,
    paginate_newest_first,
)
from errands.store.step_queries import BODY_BYTES, aggregate_steps, convert_step_row
from errands.store.tables import pauses, runs, steps

_MAX_PAGE_BYTES = 4 * 2**20
_STEP_OVERHEAD_BYTES = 500
_MISSING_STEP = StepRecord("goal", None)


def _match_displayed_steps(run: FromClause) -> Condition:
    """The goal, the answer and the pending actions."""
    return steps.c.seq == any_(func.array_cat(text(f"ARRAY[1, {run.c.answer_seq}]"), run.c.pending))


def select_runs(run: FromClause = runs) -> Select[Any]:
    """The columns that `convert_run_row` reads."""
    is_paused = pauses.c.agent == run.c.agent, run.c.state == text("'queued'")
    pause_detail = select(func.min(pauses.c.detail)).where(*is_paused).correlate(run).scalar_subquery()
    return select(*run.c, aggregate_steps(run, _match_displayed_steps(run)), pause_detail.label("pause_detail"))


def select_run_sizes(step_condition: Condition) -> Select[*tuple[Any, ...]]:
    """Each run's position, and the approximate `size` in bytes of its metadata and its matching steps."""
    step_bytes = select(func.coalesce(func.sum(BODY_BYTES + _STEP_OVERHEAD_BYTES), 0))
    step_bytes = step_bytes.where(steps.c.run_id == runs.c.id, step_condition)
    size: ColumnElement[int] = step_bytes.scalar_subquery() + func.octet_length(cast(runs.c.metadata, Text))
    return select(runs.c.id, runs.c.created_at, size.label("size"))


def split_by_size(size_rows: Sequence[Row], max_bytes: int) -> Iterator[list[Row]]:
    """Consecutive chunks, each of at most `max_bytes` plus its last run."""
    offsets = accumulate((row.size for row in size_rows), initial=0)
    for _, chunk in groupby(zip(size_rows, offsets, strict=False), lambda pair: pair[1] // max_bytes):
        yield [row for row, _ in chunk]


def convert_run_row(row: Row) -> Run:
    displayed_steps = list(map(convert_step_row, row.steps))
    first_steps = {step.kind: step for step in reversed(displayed_steps)}
    goal, answer = first_steps.get("goal", _MISSING_STEP), first_steps.get("answer", _MISSING_STEP)
    calls = [
        {"tool_use_id": step.tool_use_id, "tool": step.tool, "input": step.content}
        for step in displayed_steps
        if step.kind == "action"
    ]
    fields = row._asdict()
    return Run.model_validate(
        fields
        | {
            "id": str(row.id),
            "detail": "Cancelling." if row.cancel else row.pause_detail or row.detail,
            "goal": goal.content,
            "answer": answer.content,
            "output": answer.data.get("output"),
            "usage": fields | {"cost_usd": round(row.cost_usd, 10)},
            "pending_approvals": calls if row.state == "waiting" else [],
            "unknown_calls": calls if row.state in ("dead", "cancelled") else [],
            "head_hash": row.hash.hex(),
        }
    )


_SELECT_BY_ID = select_runs().where(HAS_ID)
_SELECT_SIZES = select_run_sizes(_match_displayed_steps(runs))


async def get_runs(database: Database, ids: Sequence[str]) -> list[Run | None]:
    runs_by_id = {row.id: convert_run_row(row) for row in await database.fetch_rows(_SELECT_BY_ID, ids=list(set(ids)))}
    return [runs_by_id.get(run_id) for run_id in ids]


async def get_run_positions(database: Database, ids: Sequence[str]) -> list[Row]:
    """The `seq` and `state` of each run, or None."""
    query = "SELECT CAST(id AS text), seq, CAST(state AS text) FROM errands.runs WHERE id = ANY (:ids)"
    rows_by_id = {row.id: row for row in await database.fetch_rows(query, ids=list(set(ids)))}
    return [rows_by_id.get(run_id) for run_id in ids]


async def list_run_page(
    database: Database, conditions: Conditions, limit: int, before: PagePosition | None
) -> tuple[list[Run], PagePosition | None]:
    """Newest first, with the position of the next page if there is one. A page of large runs ends before `limit`."""
    size_rows = await database.fetch_rows(paginate_newest_first(_SELECT_SIZES.where(*conditions), before, limit + 1))
    if not (page := next(split_by_size(size_rows[:limit], _MAX_PAGE_BYTES), None)):
        return [], None
    ids = [row.id for row in page]
    # The planner could prefer an index on the conditions to the ids, so they are evaluated as a column.
    query = _SELECT_BY_ID.add_columns(and_(true(), *conditions).label("is_match"))
    rows_by_id = {row.id: row for row in await database.fetch_rows(query, ids=ids) if row.is_match}
    next_position = PagePosition(page[-1].created_at, page[-1].id) if len(size_rows) > len(page) else None
    return [convert_run_row(rows_by_id[run_id]) for run_id in ids if run_id in rows_by_id], next_position


async def summarize_runs(database: Database, conditions: Conditions, by: Sequence[Dimension]) -> list[SummaryGroup]:
    day = func.date(func.timezone(text("'UTC'"), runs.c.created_at))
    keys = [(day if name == "day" else runs.c[name]).label(name) for name in dict.fromkeys(by)]
    totals = [func.coalesce(func.sum(runs.c[name]), 0).label(name) for name in Usage.model_fields]
    any_state = match_states(*get_args(State))  # Lets an index that starts with the state serve a time range.
    query = select(*keys, func.count().label("count"), *totals).where(any_state, *conditions)
    groups = []
    for row in await database.fetch_rows(query.group_by(*keys).order_by(*keys)):
        fields = row._asdict()
        usage = fields | {"cost_usd": round(row.cost_usd, 10)}
        groups.append(SummaryGroup.model_validate(fields | {"usage": usage, "day": fields.get("day") and str(row.day)}))
    return groups


async def count_runs(database: Database, conditions: Conditions) -> int:
    return int(await database.fetch_value(select(func.count()).select_from(runs).where(*conditions)))


async def list_dead_letter_groups(database: Database, conditions: Conditions) -> Sequence[Row]:
    """By agent and reason, largest first. `example` is the id of the group's newest run."""
    is_dead = [runs.c.reason.is_not(None), *conditions]
    totals = func.count().label("run_count"), func.max(runs.c.finished_at).label("last_died_at")
    groups = (
        select(runs.c.agent, runs.c.reason, *totals).where(*is_dead).group_by(runs.c.agent, runs.c.reason).subquery()
    )
    members = select(runs.c.id).where(*is_dead, runs.c.agent == groups.c.agent, runs.c.reason == groups.c.reason)
    example = members.order_by(*NEWEST_FIRST).limit(1).scalar_subquery().label("example")
    query = select(groups, example).order_by(groups.c.run_count.desc(), groups.c.agent, groups.c.reason)
    return await database.fetch_rows(query)
