"""Exiting when the worker's event loop, the users' event loop or the whole interpreter is stuck."""

import asyncio
import faulthandler
import os
import sys
import threading
import traceback
from typing import NoReturn, Self

import structlog

from errands.toolkit.user_loop import user_loop

log = structlog.get_logger()
_CHECKS_PER_STUCK_PERIOD = 24
_SHUTDOWN_TIMEOUT_SECONDS = 120
USER_CODE_STUCK_PERIODS = 4
"""The bound for users' code that blocks their event loop or holds the GIL, in multiples of `stuck_seconds`."""


class Watchdog:
    def __init__(self, stuck_seconds: float) -> None:
        self._stuck_seconds, self._loop = stuck_seconds, asyncio.get_running_loop()
        self._stopped = threading.Event()
        self._missed_check_count = 0

    def __enter__(self) -> Self:
        threading.Thread(target=self._watch_worker_loop, name="watchdog", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()

    async def wait_until_user_loop_is_stuck(self) -> None:
        """Also logs the tool that blocks it, once for each time that it is blocked."""
        was_blocked = False
        async for blocked_seconds in user_loop.monitor_blocking():
            if user_loop.is_blocked and not was_blocked:
                stack = "".join(traceback.format_stack(sys._current_frames()[user_loop.thread_id], limit=10))
                tool = user_loop.get_current_context().get("tool")
                log.warning(
                    "a coroutine is blocking the users' event loop; no runs are claimed", tool=tool, stack=stack
                )
            was_blocked = user_loop.is_blocked
            if blocked_seconds > USER_CODE_STUCK_PERIODS * self._stuck_seconds:
                return

    def _watch_worker_loop(self) -> None:
        """Counts checks instead of elapsed time, so that a process that was suspended can continue."""
        while not self._stopped.wait(self._stuck_seconds / _CHECKS_PER_STUCK_PERIOD):
            self._missed_check_count += 1
            if self._missed_check_count > _CHECKS_PER_STUCK_PERIOD:
                exit_as_stuck(threading.main_thread().ident or 0)
            self._loop.call_soon_threadsafe(setattr, self, "_missed_check_count", 0)
            # Code that never releases the GIL blocks this thread too. This timer does not need the GIL.
            faulthandler.dump_traceback_later(USER_CODE_STUCK_PERIODS * self._stuck_seconds, exit=True)
        faulthandler.dump_traceback_later(_SHUTDOWN_TIMEOUT_SECONDS, exit=True)


def exit_as_stuck(thread_id: int) -> NoReturn:
    frame = sys._current_frames()[thread_id]
    log.critical("the event loop is stuck; exiting", at=f"{frame.f_code.co_filename}:{frame.f_lineno}")
    os._exit(1)
