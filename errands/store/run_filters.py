"""SQL conditions that select runs, and keyset pagination over them."""

import re
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple

from sqlalchemy import (
    ColumnElement,
    Select,
    Text,
    any_,
    bindparam,
    case,
    func,
    literal,
    or_,
    select,
    text,
    true,
    tuple_,
)
from sqlalchemy.dialects.postgresql import ARRAY

from errands.domain.json_codec import parse_json, to_text
from errands.domain.types import State
from errands.schemas.requests import RunFilter
from errands.store.database import Database, Row
from errands.store.tables import Id, runs

Condition = ColumnElement[bool]
Conditions = Sequence[Condition]
HAS_ID = runs.c.id == any_(bindparam("ids", type_=ARRAY(Id)))
# Spelled as the predicate of the index runs_with_unknown_calls.
HAS_UNKNOWN_CALLS = (runs.c.state >= text("'dead'")) & (runs.c.pending != text("'{}'"))
HAS_NO_UNKNOWN_CALLS = HAS_UNKNOWN_CALLS.is_not(True)
NEWEST_FIRST = runs.c.created_at.desc(), runs.c.id.desc()
_EACH_STATE = func.unnest(text("enum_range(NULL::errands.state)")).table_valued("state").render_derived("each_state")
# Spelled as the expression of the index runs_by_batch.
_BATCH_NAME = func.left(runs.c.metadata.op("->>")(text("'batch'")), text("100"), type_=Text)


class PagePosition(NamedTuple):
    created_at: datetime
    id: str


def match_id(run_id: str) -> Condition:
    return runs.c.id == run_id


def match_states(*states: State) -> Condition:
    return runs.c.state.in_([_inline_value(state) for state in states])


def exclude_agents(agents: Sequence[str]) -> Condition:
    return runs.c.agent.not_in(agents)


def match_scope(tenant: str | None, agents: Sequence[str]) -> list[Condition]:
    """The runs that an API key with this tenant and these agents can access."""
    conditions = [runs.c.tenant == _inline_value(tenant)] if tenant else []
    if agents:
        conditions.append(runs.c.agent.in_([_inline_value(agent) for agent in agents]))
    return conditions


def match_as_of(run_filter: RunFilter, as_of: datetime) -> Condition:
    """Excludes the runs that began to match `run_filter` after `as_of`.

    Without a state in the filter, a run still matches after it moves from queued to running or waiting.
    """
    depends_on_state = true() if run_filter.state else match_states("dead")
    return case((depends_on_state, runs.c.state_entered_at), else_=runs.c.inserted_at) <= as_of


def match_filter(run_filter: RunFilter) -> list[Condition]:
    exact_values = run_filter.model_dump(include={"state", "agent", "reason", "tenant"}, exclude_none=True)
    conditions = [runs.c[name] == _inline_value(value) for name, value in exact_values.items()]
    if run_filter.reason:
        conditions.append(match_states("dead"))
    if run_filter.since:
        conditions.append(runs.c.created_at >= run_filter.since)
    if run_filter.until:
        conditions.append(runs.c.created_at < run_filter.until)
    if run_filter.has_unknown_calls is not None:
        conditions.append(HAS_UNKNOWN_CALLS if run_filter.has_unknown_calls else HAS_NO_UNKNOWN_CALLS)
    for key, value in run_filter.metadata.items():
        conditions += [_match_metadata(key, to_text(value)), runs.c.metadata != text("'{}'")]
    return conditions


def paginate_newest_first(
    query: Select[*tuple[Any, ...]], before: PagePosition | None, limit: int
) -> Select[*tuple[Any, ...]]:
    """Keyset pagination, so that runs which are submitted meanwhile do not shift the pages.

    Each state is searched separately, since state correlates with age, which would mislead the planner.
    """
    conditions = [runs.c.state == _EACH_STATE.c.state, true() if query.whereclause is None else query.whereclause]
    if before:
        position = tuple_(literal(before.created_at), literal(before.id, Id))
        conditions.append(tuple_(runs.c.created_at, runs.c.id) < position)
    newest = select(runs.c.created_at, runs.c.id).where(*conditions).order_by(*NEWEST_FIRST).limit(limit)
    per_state = newest.correlate(_EACH_STATE).lateral()
    ids = select(per_state.c.id).join_from(_EACH_STATE, per_state, true())
    ids = ids.order_by(*(column.desc() for column in per_state.c)).limit(limit)
    return query.where(runs.c.id == any_(func.array(ids.scalar_subquery()))).order_by(*NEWEST_FIRST)


async def iterate_pages(
    database: Database, query: Select[*tuple[Any, ...]], page_size: int
) -> AsyncIterator[Sequence[Row]]:
    before = None
    while rows := await database.fetch_rows(paginate_newest_first(query, before, page_size)):
        yield rows
        before = PagePosition(rows[-1].created_at, rows[-1].id)


def _inline_value(value: str) -> ColumnElement[Any]:
    """A literal instead of a parameter, since the best plan depends on how rare the state, agent or tenant is."""
    is_plain = bool(re.fullmatch(r"[\w.:@ -]*", value))  # SQLAlchemy would parse other characters as placeholders.
    return bindparam(None, value, literal_execute=is_plain)


def _match_metadata(key: str, value_text: str) -> Condition:
    """In a URL, 7 matches both the string and the number."""
    alternatives = [runs.c.metadata.contains({key: value_text})]
    with suppress(ValueError):
        if "\\u" not in value_text and to_text(value := parse_json(value_text)) == value_text:
            # The index serves containment, which a list or an object satisfies even if it has more items.
            is_exact = runs.c.metadata[key].contained_by(value) if isinstance(value, list | dict) else true()
            alternatives.append(runs.c.metadata.contains({key: value}) & is_exact)
    if key == "batch" and len(value_text) < 100 and (len(alternatives) == 1 or value_text.isdigit()):
        return _BATCH_NAME.in_([value_text])
    return or_(*alternatives)
