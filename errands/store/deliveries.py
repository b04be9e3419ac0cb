"""Webhooks that have not been delivered yet. `errands.append` queues them."""

from collections.abc import Sequence

from sqlalchemy import bindparam, column, exists, func, or_, select, text, true, update

from errands.domain.json_codec import sanitize_text
from errands.schemas.responses import Delivery, Run
from errands.store.database import Database
from errands.store.run_filters import Conditions
from errands.store.run_queries import convert_run_row, select_runs
from errands.store.tables import deliveries, runs

IS_FAILING = or_(deliveries.c.error.is_not(None), deliveries.c.due_at < text("now() - interval '5 minutes'"))
THROTTLING_STATUSES = (429, 502, 504)
_NOT_ATTEMPTED_ERROR = "No worker has tried it. Is the endpoint throttled, or the webhook missing from their config?"
# An endpoint's state is derived from the errors of its deliveries, so that all workers share it and `retry` resets it.
# It is disabled while a delivery is abandoned with _GONE_ERROR, and paused while one is not due after _PAUSING_ERRORS.
_GONE_ERROR = "HTTP 410: the endpoint is disabled until an operator retries this webhook"
_RETRY_AFTER_SUFFIX = " with Retry-After"
_PAUSING_ERRORS = [f"HTTP {status}{_RETRY_AFTER_SUFFIX}" for status in THROTTLING_STATUSES]
_other = deliveries.alias("other")
_has_delivery = exists().where(_other.c.webhook == bindparam("name"))
_is_disabled = _has_delivery.where(_other.c.due_at.is_(None), _other.c.error == _GONE_ERROR)
_is_paused = _has_delivery.where(_other.c.due_at > func.now(), _other.c.error.in_(_PAUSING_ERRORS))
# A tenant's `retry` covers only its own deliveries. Those are sent even though the others keep the endpoint disabled.
_is_blocked = _is_disabled & deliveries.c.error.is_distinct_from(_GONE_ERROR)
_pending = (
    select(deliveries.c.id)
    .where(deliveries.c.webhook == bindparam("name"), deliveries.c.due_at.is_not(None))
    .with_for_update(skip_locked=True)
    .correlate(None)
)
_abandon = update(deliveries).values(error=_GONE_ERROR, due_at=None)
_ABANDON_PENDING = _abandon.where(deliveries.c.id.in_(_pending))
_ABANDON_BLOCKED = _abandon.where(deliveries.c.id.in_(_pending.where(_is_blocked)))
_due = (
    _pending.where(deliveries.c.due_at <= func.now(), ~_is_paused, ~_is_blocked)
    .order_by(deliveries.c.due_at)
    .limit(bindparam("limit"))
    .cte("due")
)
# Postponing the next attempt acts as a lease: if this worker dies, another retries at that time.
_leased = (
    update(deliveries)
    .where(deliveries.c.id == _due.c.id)
    .values(attempts=deliveries.c.attempts + 1, due_at=text("now() + interval '20 seconds'"))
    .returning(deliveries.c.id, deliveries.c.run)
    .cte("leased")
)
_run_at_enqueue = (
    func.jsonb_populate_record(text("NULL::errands.runs"), _leased.c.run)
    .table_valued(*(column(c.name, c.type) for c in runs.c), name="run_at_enqueue")
    .lateral("run_at_enqueue")
)
_LEASE_DUE = (
    select_runs(_run_at_enqueue)
    .add_columns(_leased.c.id.label("delivery"))
    .select_from(_leased.join(_run_at_enqueue, true()))
)


async def lease_deliveries(database: Database, webhook: str, limit: int) -> dict[str, Run]:
    """Due deliveries by id, each with its run as it was when the delivery was queued."""
    return {
        row.delivery: convert_run_row(row) for row in await database.fetch_rows(_LEASE_DUE, name=webhook, limit=limit)
    }


async def delete_deliveries(database: Database, ids: Sequence[str]) -> list[None]:
    await database.fetch_rows("DELETE FROM errands.deliveries WHERE id = ANY (:ids)", ids=ids)
    return [None] * len(ids)


async def record_delivery_failure(
    database: Database, delivery_id: str, error: str, retry_after: float | None = None
) -> None:
    """Retry after `retry_after` seconds, or else after 1, 2, 4 ... seconds, an hour at most, for a day."""
    query = """
        UPDATE errands.deliveries SET error = :error, due_at = CASE WHEN created_at > now() - interval '1 day'
            THEN now() + interval '1 second'
                * coalesce(:retry_after, least(2 ^ least(attempts - 1, 12), 3600) * (1 + random() / 4)) END
        WHERE id = :id"""
    if retry_after:
        error += _RETRY_AFTER_SUFFIX
    await database.fetch_rows(query, id=delivery_id, error=sanitize_text(error), retry_after=retry_after)


async def disable_endpoint(database: Database, webhook: str) -> None:
    """Abandon every pending delivery of an endpoint that answered 410. They are kept for `retry`."""
    await database.fetch_rows(_ABANDON_PENDING, name=webhook)


async def abandon_blocked_deliveries(database: Database, webhook: str) -> None:
    """Abandon the deliveries that were queued while the endpoint is disabled, so that operators see them."""
    await database.fetch_rows(_ABANDON_BLOCKED, name=webhook)


async def retry_deliveries(database: Database, webhook: str, where: Conditions) -> int:
    """Make every failed delivery due now, and restart its one-day retry period."""
    is_failed = deliveries.c.webhook == webhook, deliveries.c.error.is_not(None), runs.c.id == deliveries.c.run_id
    query = update(deliveries).where(*is_failed, *where).values(due_at=func.now(), created_at=func.now())
    return len(await database.fetch_rows(query.returning(deliveries.c.id)))


async def list_failing_deliveries(database: Database, where: Conditions, limit: int = 200) -> list[Delivery]:
    query = (
        select(
            *deliveries.c["id", "webhook", "run_id", "attempts"],
            func.coalesce(deliveries.c.error, _NOT_ATTEMPTED_ERROR).label("error"),
            func.concat("run.", deliveries.c.run["state"].astext).label("type"),
            deliveries.c.due_at.label("next_attempt_at"),
        )
        .join(runs, runs.c.id == deliveries.c.run_id)
        .where(IS_FAILING, *where)
        .order_by(deliveries.c.created_at.desc())
        .limit(limit)
    )
    return [Delivery.model_validate(row._asdict()) for row in await database.fetch_rows(query)]
