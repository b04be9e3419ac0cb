"""Deleting runs after `retention_days`."""

from errands.store.database import Database


async def delete_expired_runs(database: Database, days: float) -> int:
    """Delete up to 100 succeeded or cancelled runs, except those with a pending webhook or an unknown call."""
    query = """
        WITH deleted AS (
            DELETE FROM errands.runs WHERE id = ANY (ARRAY(
                SELECT id FROM errands.runs AS run
                WHERE state IN ('succeeded', 'cancelled') AND created_at < now() - :days * interval '1 day'
                    AND finished_at < now() - :days * interval '1 day' AND coalesce(pending, '{}') = '{}'
                    AND NOT EXISTS (SELECT FROM errands.deliveries WHERE run_id = run.id AND due_at IS NOT NULL)
                LIMIT 100 FOR UPDATE SKIP LOCKED))
            RETURNING id
        ), deleted_steps AS (DELETE FROM errands.steps WHERE run_id = ANY (ARRAY(SELECT id FROM deleted)))
        SELECT count(*) FROM deleted"""
    return int(await database.fetch_value(query, days=days))
