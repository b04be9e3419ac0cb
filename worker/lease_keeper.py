"""The worker's side of its lease: it supervises the `lease_renewer` process, and shows it that the worker is alive."""

import asyncio
import json
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Self

import structlog

from errands.observability.secrets import mask_secrets
from errands.store.lease_renewal import Lease

log = structlog.get_logger()
_EXIT_TIMEOUT_SECONDS = 3


class LeaseKeeper:
    def __init__(
        self, database_url: str, lease: Lease, max_silence_seconds: float, on_renewed: Callable[[], None]
    ) -> None:
        """`on_renewed` is called when the lease is first acquired, and when renewal recovers from an error."""
        self._settings = {
            "database_url": database_url,
            "lease": lease._asdict(),
            "worker_pid": os.getpid(),
            "max_silence_seconds": max_silence_seconds,
        }
        self._heartbeat_seconds, self._on_renewed = min(max_silence_seconds / 4, 1), on_renewed
        self._first_attempt_done = asyncio.Event()
        self._process: asyncio.subprocess.Process | None = None

    async def __aenter__(self) -> Self:
        """Return after the first attempt, even if it failed. Postgres gives no runs to a worker without a lease."""
        self._supervisor_task = asyncio.create_task(self._supervise_renewer())
        await self._first_attempt_done.wait()
        return self

    async def __aexit__(self, *_: object) -> None:
        """The renewer releases the lease when its input ends."""
        self._supervisor_task.cancel()
        if self._process and self._process.stdin:
            self._process.stdin.close()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._process.wait(), _EXIT_TIMEOUT_SECONDS)

    async def _supervise_renewer(self) -> None:
        while True:
            try:
                log.error("the lease renewer exited; restarting it", exit_code=await self._run_renewer())
            except (OSError, RuntimeError) as error:
                log.error("cannot start the lease renewer", error=str(error))
            self._first_attempt_done.set()
            await asyncio.sleep(0.2)

    async def _run_renewer(self) -> int:
        # In its own session, so that it survives a SIGKILL of the worker's process group, and releases the lease.
        self._process = process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "errands.worker.lease_renewer"),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            start_new_session=True,
        )
        assert process.stdin and process.stdout
        process.stdin.write(json.dumps(self._settings).encode() + b"\n")
        heartbeat_task = asyncio.create_task(self._send_heartbeats(process.stdin))
        try:
            async for line in process.stdout:
                self._first_attempt_done.set()
                if error := line.decode(errors="replace").strip():
                    log.error("cannot renew the lease; no runs are claimed without one", error=mask_secrets(error))
                else:
                    self._on_renewed()
            return await process.wait()
        finally:
            heartbeat_task.cancel()

    async def _send_heartbeats(self, renewer_input: asyncio.StreamWriter) -> None:
        while not renewer_input.is_closing():
            renewer_input.write(b"\n")
            await asyncio.sleep(self._heartbeat_seconds)
