"""API keys. Only their digests are stored: a key has enough entropy that an unsalted hash cannot be reversed."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256

from errands.domain.types import Role
from errands.errors import Conflict, NotFound
from errands.store.database import Database, Row


@dataclass(frozen=True, slots=True)
class ApiKey:
    name: str
    role: Role
    tenant: str | None = None
    agents: Sequence[str] = ()
    """Empty for all of them."""


def generate_secret() -> str:
    return f"errands_{secrets.token_urlsafe(32)}"


def hash_secret(secret: str) -> bytes:
    return sha256(secret.encode(errors="replace")).digest()


async def create_key(database: Database, key: ApiKey) -> str:
    """Return the secret, which cannot be retrieved again."""
    secret = generate_secret()
    query = """
        INSERT INTO errands.keys (name, digest, role, tenant, agents) VALUES (:name, :digest, :role, :tenant, :agents)
        ON CONFLICT DO NOTHING"""
    await database.fetch_rows(
        query, name=key.name, digest=hash_secret(secret), role=key.role, tenant=key.tenant, agents=key.agents
    )
    if not await find_key(database, hash_secret(secret)):
        raise Conflict(f"there is already a key named {key.name!r}; revoke it or choose another name")
    return secret


async def find_key(database: Database, digest: bytes) -> ApiKey | None:
    query = "SELECT name, role, tenant, agents FROM errands.keys WHERE digest = :digest AND revoked_at IS NULL"
    return next((ApiKey(**row._asdict()) for row in await database.fetch_rows(query, digest=digest)), None)


async def find_digest_by_prefix(database: Database, prefix: bytes) -> bytes | None:
    """The first digest at or after `prefix`. The caller must verify that it is the expected one."""
    query = "SELECT digest FROM errands.keys WHERE digest >= :prefix ORDER BY digest LIMIT 1"
    digest: bytes | None = await database.fetch_value(query, prefix=prefix)
    return digest


async def revoke_key(database: Database, name: str) -> None:
    query = "UPDATE errands.keys SET revoked_at = coalesce(revoked_at, now()) WHERE name = :name RETURNING true"
    if not await database.fetch_value(query, name=name):
        raise NotFound(f"there is no key named {name!r}")


async def list_keys(database: Database) -> Sequence[Row]:
    query = "SELECT name, role, tenant, agents, created_at, revoked_at FROM errands.keys ORDER BY created_at"
    return await database.fetch_rows(query)
