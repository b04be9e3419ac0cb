"""The event loop for users' coroutines. It has its own thread, so one that blocks cannot delay commits or streams."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from contextvars import Context, copy_context
from functools import cache
from typing import Any

import structlog

_CHECK_SECONDS = 0.1
_BLOCKED_AFTER_SECONDS = 1


class _Inbox:
    """Callbacks for a loop from other threads. Those sent together share one wake-up, which is the main cost."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._callbacks: deque[Callable[[], object]] = deque()
        self._is_scheduled = False

    def send(self, callback: Callable[[], object]) -> None:
        """From a running loop. The wake-up is deferred to that loop's next iteration."""
        self._callbacks.append(callback)
        if not self._is_scheduled:
            self._is_scheduled = True
            asyncio.get_running_loop().call_soon(self._loop.call_soon_threadsafe, self._run_callbacks)

    def _run_callbacks(self) -> None:
        self._is_scheduled = False
        for _ in range(len(self._callbacks)):
            self._callbacks.popleft()()


class UserLoop:
    def __init__(self) -> None:
        self.thread_id = 0
        self.is_blocked = False
        self._loop: asyncio.AbstractEventLoop | None = None
        self._ping_sent_at: float | None = None
        """Set while the loop has not answered the monitor's ping."""
        self._blocked_seconds = 0.0
        self._get_inbox = cache(_Inbox)

    async def run_awaitable[T](self, awaitable: Awaitable[T]) -> T:
        """Await it on this loop with a copy of the caller's context. A cancellation is forwarded, and waited for."""
        user_inbox, caller_inbox = self._get_inbox(self._get_loop()), self._get_inbox(asyncio.get_running_loop())
        completed = asyncio.Event()
        tasks: list[asyncio.Task[None]] = []
        results: list[T] = []
        errors: list[BaseException] = []

        async def capture_outcome() -> None:
            try:
                results.append(await awaitable)
            except BaseException as error:  # SystemExit would stop the loop.
                errors.append(error)
            caller_inbox.send(completed.set)

        context = copy_context()
        user_inbox.send(
            lambda: tasks.append(asyncio.Task(capture_outcome(), loop=self._loop, context=context, eager_start=True))
        )
        while not completed.is_set():
            try:
                await completed.wait()
            except asyncio.CancelledError:
                user_inbox.send(lambda: tasks[0].cancel())
        if errors:
            raise errors.pop()
        return results[0]

    def read_unblocked_clock(self) -> float:
        """A monotonic clock that stops while the loop is blocked."""
        return (self._ping_sent_at or time.monotonic()) - self._blocked_seconds

    async def wait_until_responsive(self) -> None:
        while self.is_blocked:
            await asyncio.sleep(_CHECK_SECONDS)

    async def monitor_blocking(self) -> AsyncIterator[float]:
        """Update `is_blocked`, and yield the duration of the current block.

        It counts checks instead of elapsed time, so that it excludes time in which the whole process was stopped.
        """
        blocked_seconds = 0.0
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            if self._ping_sent_at:
                blocked_seconds += _CHECK_SECONDS
            elif self._loop:
                blocked_seconds, self._ping_sent_at = 0, time.monotonic()
                reply = asyncio.get_running_loop().call_soon_threadsafe
                self._loop.call_soon_threadsafe(reply, self._receive_ping_reply)
            self.is_blocked = blocked_seconds >= _BLOCKED_AFTER_SECONDS
            yield blocked_seconds

    def get_current_context(self) -> dict[str, Any]:
        """The log context of the task that the loop is executing."""
        task = asyncio.current_task(self._loop)
        return task.get_context().copy().run(structlog.contextvars.get_contextvars) if task else {}

    def _receive_ping_reply(self) -> None:
        self._blocked_seconds, self._ping_sent_at = time.monotonic() - self.read_unblocked_clock(), None

    def _get_loop(self) -> asyncio.AbstractEventLoop:
        if not self._loop:
            self._loop = asyncio.new_event_loop()
            thread = threading.Thread(
                target=_run_forever, args=[self._loop], name="user", daemon=True, context=Context()
            )
            thread.start()
            self.thread_id = thread.ident or 0
        return self._loop


def _run_forever(loop: asyncio.AbstractEventLoop) -> None:
    asyncio.set_event_loop(loop)
    while True:
        with suppress(SystemExit, KeyboardInterrupt):  # From a background task that a tool started.
            loop.run_forever()


user_loop = UserLoop()
