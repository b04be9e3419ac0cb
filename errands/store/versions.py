"""The system prompts and tool definitions that runs began with, each stored once."""

from errands.domain.hash_chain import compute_version_digest
from errands.store.database import Database


async def save_version(database: Database, body: str) -> None:
    query = "INSERT INTO errands.versions VALUES (:digest, :body) ON CONFLICT DO NOTHING"
    await database.fetch_rows(query, digest=compute_version_digest(body), body=body)


async def load_version(database: Database, digest: str) -> str | None:
    """None if it is missing or has been changed."""
    body: str | None = await database.fetch_value(
        "SELECT body FROM errands.versions WHERE digest = :digest", digest=digest
    )
    return body if body and compute_version_digest(body) == digest else None
