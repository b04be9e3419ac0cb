"""Writing a worker's lease. This uses asyncpg directly, so that the lease renewer process does not load SQLAlchemy."""

from typing import NamedTuple

import asyncpg


class Lease(NamedTuple):
    worker_id: str
    agents: list[str]
    slot_count: int
    seconds: float


async def renew_lease(connection: asyncpg.Connection, lease: Lease) -> None:
    """A gap of half a lease between renewals resets `unbroken_since`."""
    query = """
        INSERT INTO errands.workers AS old (id, agents, slots, expires_at)
        VALUES ($1, $2, $3, now() + $4 * interval '1 second')
        ON CONFLICT (id) DO UPDATE SET expires_at = excluded.expires_at, unbroken_since = CASE
            WHEN old.expires_at - $4 * interval '0.5 second' > now() THEN old.unbroken_since ELSE now() END"""
    await connection.execute(query, lease.worker_id, lease.agents, lease.slot_count, lease.seconds)


async def release_lease(connection: asyncpg.Connection, lease: Lease) -> None:
    query = "DELETE FROM errands.workers WHERE id = $1 OR expires_at < now() - interval '1 day'"
    await connection.execute(query, lease.worker_id)
