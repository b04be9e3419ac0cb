"""Paused agents, whose runs stay queued."""

from collections.abc import Sequence

from errands.domain.json_codec import sanitize_text
from errands.domain.types import PauseCause
from errands.store.database import Database, Row

PROBED_CAUSES: tuple[PauseCause, ...] = ("refused_key", "spend_cap", "model_not_found")
"""Only a request to the model can show whether one of these still applies."""


async def insert_pause(database: Database, agent: str, cause: PauseCause, detail: str) -> None:
    query = """
        INSERT INTO errands.pauses (agent, cause, detail) VALUES (:agent, :cause, :detail)
        ON CONFLICT (agent, cause) DO UPDATE SET detail = excluded.detail"""
    await database.fetch_rows(query, agent=agent, cause=cause, detail=sanitize_text(detail))


async def delete_pauses(database: Database, agents: Sequence[str], causes: Sequence[PauseCause]) -> None:
    query = "DELETE FROM errands.pauses WHERE agent = ANY (:agents) AND cause = ANY (:causes)"
    await database.fetch_rows(query, agents=agents, causes=causes)


async def list_pauses(database: Database) -> Sequence[Row]:
    return await database.fetch_rows("SELECT agent, cause, detail, since FROM errands.pauses ORDER BY since")


async def check_operator_pauses(database: Database, agents: Sequence[str]) -> list[bool]:
    paused_agents = {row.agent for row in await list_pauses(database) if row.cause == "operator"}
    return [agent in paused_agents for agent in agents]
