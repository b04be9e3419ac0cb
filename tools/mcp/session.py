"""A pool of MCP sessions, one per key, that replaces a session whose server has exited or hangs."""

import asyncio
from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any

from mcp import Client, MCPError

from errands.errors import ConfigError
from errands.tools.mcp.messages import defer_validation

START_TIMEOUT = 60
_CLOSE_TIMEOUT = 10

Transport = Callable[[asyncio.Event], AbstractAsyncContextManager[Any]]
"""Opens the streams to a server, and sets the event when the session must accept no more calls."""


class _Session:
    """One client, in a task of its own: the SDK must be entered and exited in the same task."""

    def __init__(self, transport: Transport) -> None:
        self.retired = asyncio.Event()
        self.ready = asyncio.Event()
        """Clear while the session starts or is being probed."""
        self.client: Client | None = None
        self.failure: BaseException | None = None
        self.active_calls: asyncio.Queue[None] = asyncio.Queue()
        self.task = asyncio.create_task(self._run(transport))
        self._probe_task: asyncio.Task[None] | None = None

    async def _run(self, transport: Transport) -> None:
        try:
            async with (
                asyncio.timeout(START_TIMEOUT) as deadline,
                Client(
                    transport(self.retired), validate_tool_results=False, cache=None, middleware=[defer_validation]
                ) as self.client,
            ):
                deadline.reschedule(None)
                self.ready.set()
                await self.retired.wait()
                await self.active_calls.join()
                deadline.reschedule(asyncio.get_running_loop().time() + _CLOSE_TIMEOUT)
        except Exception as error:
            self.failure = error
        finally:
            self.retired.set()
            self.ready.set()
            if self._probe_task:
                self._probe_task.cancel()

    def start_probe(self, client: Client, timeout: float) -> None:
        """Block new calls until the server responds to a request, and retire the session after `timeout`."""

        async def probe_server() -> None:
            try:
                with suppress(MCPError):  # An error is also a response. Current protocol versions have no `ping`.
                    await asyncio.wait_for(client.list_tools(), timeout)
            except Exception:
                self.retired.set()
            finally:
                self.ready.set()

        if self.ready.is_set() and not self.retired.is_set():
            self.ready.clear()
            self._probe_task = asyncio.create_task(probe_server())


class SessionPool:
    def __init__(self, max_idle_sessions: int, probe_timeout: float) -> None:
        self._max_idle_sessions, self._probe_timeout = max_idle_sessions, probe_timeout
        self._sessions_by_key: dict[Hashable, _Session] = {}
        """Least recently used first."""
        self._running_sessions: set[_Session] = set()

    async def aclose(self) -> None:
        for session in self._running_sessions:
            session.retired.set()
            if session.client is None or session.active_calls.qsize():
                session.task.cancel()
        await asyncio.gather(*(session.task for session in self._running_sessions), return_exceptions=True)

    @asynccontextmanager
    async def acquire_client(self, key: Hashable, transport: Transport, timeout: float) -> AsyncIterator[Client]:
        """Raises ConnectionRefusedError, which tells the worker that nothing was sent, if no session is available."""
        deadline = asyncio.get_running_loop().time() + timeout
        for _ in range(2):  # The second session replaces one that a probe retired while this call waited.
            session = self._get_or_start_session(key, transport)
            session.active_calls.put_nowait(None)
            try:
                with suppress(TimeoutError):
                    async with asyncio.timeout_at(deadline):
                        await session.ready.wait()
                if session.client is None and not session.retired.is_set():
                    raise ConnectionRefusedError(f"the MCP server has not started within {timeout:g} s")
                if session.client is None:
                    break
                if not session.retired.is_set():
                    try:
                        yield session.client
                    except asyncio.CancelledError:  # The call timed out, or its run was cancelled.
                        session.start_probe(session.client, self._probe_timeout)
                        raise
                    return
            finally:
                session.active_calls.get_nowait()
                session.active_calls.task_done()
                self._evict_idle_sessions()
        if isinstance(session.failure, ConfigError):
            raise session.failure
        raise ConnectionRefusedError(f"the MCP server cannot be reached: {describe_failure(session.failure)}")

    def _get_or_start_session(self, key: Hashable, transport: Transport) -> _Session:
        session = self._sessions_by_key.pop(key, None)
        if session is None or session.retired.is_set():
            self._running_sessions.add(session := _Session(transport))
            session.task.add_done_callback(lambda _: self._running_sessions.discard(session))
        self._sessions_by_key[key] = session
        return session

    def _evict_idle_sessions(self) -> None:
        idle_keys = [key for key, session in self._sessions_by_key.items() if session.active_calls.empty()]
        for key in idle_keys[: -self._max_idle_sessions]:
            session = self._sessions_by_key.pop(key)
            session.retired.set()
            if session.client is None:
                session.task.cancel()


def describe_failure(error: BaseException | None) -> str:
    if isinstance(error, BaseExceptionGroup):
        return describe_failure(error.exceptions[0])
    if isinstance(error, MCPError) and error.__cause__:
        return describe_failure(error.__cause__)
    return (str(error) or type(error).__name__) if error else "the server exited"
