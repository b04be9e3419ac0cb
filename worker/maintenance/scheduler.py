"""Running a maintenance job at an interval."""

import asyncio
from collections.abc import Awaitable, Callable

import structlog

from errands.errors import Unavailable

log = structlog.get_logger()


async def run_periodically(interval_seconds: float, job: Callable[[], Awaitable[None]]) -> None:
    while True:
        try:
            await job()
        except Unavailable:
            pass
        except Exception:
            log.exception("a maintenance job failed", job=job.__name__)
        await asyncio.sleep(interval_seconds)
