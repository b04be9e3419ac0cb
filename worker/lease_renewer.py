"""The child process that renews a worker's lease, so that the lease does not depend on the worker's GIL.

Its first line of input is JSON with the settings, and each later line is a sign that the worker's event loop is
responsive. It writes a line whenever the result of renewing changes: the error, or an empty line for success.
"""

import asyncio
import json
import math
import os
import signal
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

import asyncpg
import psutil

from errands.store.lease_renewal import Lease, release_lease, renew_lease
from errands.toolkit.postgres import connect_to_postgres

_RELEASE_TIMEOUT_SECONDS = 2


class LeaseRenewer:
    def __init__(self, database_url: str, lease: Lease, worker_pid: int, max_silence_seconds: float) -> None:
        self._database_url, self._lease, self._max_silence_seconds = database_url, lease, max_silence_seconds
        self._worker_pid = worker_pid
        self._worker_responded_at = time.monotonic()
        self._worker_exited = asyncio.Event()
        self._connection: asyncpg.Connection | None = None

    async def run_until_worker_exits(self) -> None:
        asyncio.get_running_loop().add_reader(sys.stdin, self._read_input)
        renewal_task = asyncio.create_task(self._renew_periodically())
        # A process that a tool forked may keep stdin open after the worker has died, so the parent is checked too.
        while os.getppid() == self._worker_pid and not self._worker_exited.is_set():
            await asyncio.sleep(0.1)
        renewal_task.cancel()
        await asyncio.wait([renewal_task])
        await self._write_lease(release_lease, _RELEASE_TIMEOUT_SECONDS)

    def _read_input(self) -> None:
        self._worker_responded_at = time.monotonic()
        if not os.read(sys.stdin.fileno(), 4096):
            asyncio.get_running_loop().remove_reader(sys.stdin)
            self._worker_exited.set()

    async def _renew_periodically(self) -> None:
        worker, previous_error, renewed_at = psutil.Process(self._worker_pid), None, -math.inf
        while True:
            is_responsive = time.monotonic() - self._worker_responded_at < self._max_silence_seconds
            is_due = time.monotonic() - renewed_at >= min(self._lease.seconds / 4, 60)
            if is_due and is_responsive and worker.status() != psutil.STATUS_STOPPED:
                renewed_at, error = time.monotonic(), await self._write_lease(renew_lease, max(self._lease.seconds, 5))
                if error != previous_error:
                    print(previous_error := error, flush=True)
                if error:
                    renewed_at = -math.inf
            await asyncio.sleep(min(self._lease.seconds / 16, 0.5))

    async def _write_lease(self, write: Callable[[asyncpg.Connection, Lease], Awaitable[None]], timeout: float) -> str:
        """Return the error as one line, or an empty string."""
        connection, self._connection = self._connection, None
        try:
            async with asyncio.timeout(timeout):
                if not connection or connection.is_closed():
                    connection = await connect_to_postgres(self._database_url, apply_schema=False)
                await write(connection, self._lease)
            self._connection = connection
            return ""
        except Exception as error:
            return " ".join(f"{type(error).__name__}: {error}".split())
        finally:
            if connection and not self._connection:  # After a failover, only a new connection reaches the primary.
                connection.terminate()


def main() -> None:
    for signal_number in (signal.SIGTERM, signal.SIGINT):  # A draining worker still needs its lease.
        signal.signal(signal_number, signal.SIG_IGN)
    if settings_line := sys.stdin.readline():
        settings = json.loads(settings_line)
        renewer = LeaseRenewer(**settings | {"lease": Lease(**settings["lease"])})
        with suppress(BrokenPipeError):
            asyncio.run(renewer.run_until_worker_exits())


if __name__ == "__main__":
    main()
