"""One bounded pool of Postgres connections for any number of logins."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

import asyncpg

from errands.toolkit.postgres import connect_to_postgres

MAX_REUSE_SECONDS = 60
"""Postgres authenticates only new connections, so this bounds how long a revoked password keeps working."""


@dataclass(frozen=True)
class _PoolEntry:
    url: str = field(repr=False)
    connection: asyncpg.Connection
    expires_at: float


class ConnectionPool:
    """Reuses a connection only for an identical URL. The caller limits concurrent `acquire` calls to `max_size`."""

    def __init__(self, max_size: int, connect_timeout: float, close_timeout: float) -> None:
        self._max_size, self._connect_timeout, self._close_timeout = max_size, connect_timeout, close_timeout
        self._active_count = 0
        self._idle_entries: dict[_PoolEntry, asyncio.TimerHandle] = {}
        """Least recently used first, each with its expiry timer."""

    @asynccontextmanager
    async def acquire(self, url: str, deadline: float, reuse: bool) -> AsyncIterator[asyncpg.Connection]:
        """Yield a connection by `deadline`, in loop time. With `reuse`, it returns to the pool afterwards."""
        loop = asyncio.get_running_loop()
        self._active_count += 1
        try:
            async with asyncio.timeout_at(deadline):
                entry = self._find_idle_entry(url) or await self._open_entry(url)
            try:
                yield entry.connection
            finally:
                if reuse and loop.time() < entry.expires_at and not entry.connection.is_closed():
                    self._idle_entries[entry] = loop.call_at(entry.expires_at, self._terminate_idle_entry, entry)
                else:
                    await self._close_entry(entry)
        finally:
            self._active_count -= 1

    def terminate_connections(self) -> None:
        for entry in list(self._idle_entries):
            self._terminate_idle_entry(entry)

    def _find_idle_entry(self, url: str) -> _PoolEntry | None:
        for entry in list(reversed(self._idle_entries)):
            if entry.connection.is_closed():
                self._pop_idle_entry(entry)
            elif entry.url == url:
                return self._pop_idle_entry(entry)
        return None

    async def _open_entry(self, url: str) -> _PoolEntry:
        if self._active_count + len(self._idle_entries) > self._max_size:
            await self._close_entry(self._pop_idle_entry(next(iter(self._idle_entries))))
        # Without a statement cache, asyncpg prepares unnamed statements, which work behind a transaction-mode pooler.
        connection = await connect_to_postgres(url, statement_cache_size=0, timeout=self._connect_timeout)
        return _PoolEntry(url, connection, asyncio.get_running_loop().time() + MAX_REUSE_SECONDS)

    async def _close_entry(self, entry: _PoolEntry) -> None:
        """Wait for the backend to exit, or the server would count it together with its replacement."""
        with suppress(Exception):  # `close` aborts the connection when it fails.
            await entry.connection.close(timeout=self._close_timeout)

    def _pop_idle_entry(self, entry: _PoolEntry) -> _PoolEntry:
        self._idle_entries.pop(entry).cancel()
        return entry

    def _terminate_idle_entry(self, entry: _PoolEntry) -> None:
        self._pop_idle_entry(entry).connection.terminate()
