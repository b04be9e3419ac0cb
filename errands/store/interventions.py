"""Operators' actions that belong to no run's trail: pausing or resuming an agent, and retrying a webhook."""

from collections.abc import Sequence

from errands.domain.json_codec import sanitize_text
from errands.schemas.responses import Intervention
from errands.store.database import Database


async def record_intervention(
    database: Database, action: str, subject: str, *, by: str, actor: str | None, note: str | None
) -> None:
    query = """
        INSERT INTO errands.interventions (action, subject, key, actor, note)
        VALUES (:action, :subject, :by, :actor, :note)"""
    texts = {name: text and sanitize_text(text) for name, text in {"by": by, "actor": actor, "note": note}.items()}
    await database.fetch_rows(query, action=action, subject=subject, **texts)


async def list_interventions(database: Database, agents: Sequence[str]) -> list[Intervention]:
    """The last 20, restricted to `agents` unless that is empty."""
    query = """
        SELECT at, action, subject, key AS by, actor, note FROM errands.interventions
        WHERE cardinality(CAST(:agents AS text[])) = 0 OR (action <> 'retry' AND subject = ANY (:agents))
        ORDER BY at DESC LIMIT 20"""
    return [Intervention(**row._asdict()) for row in await database.fetch_rows(query, agents=agents)]
