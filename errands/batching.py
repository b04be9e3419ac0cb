"""Combining concurrent calls into one round trip."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextvars import Context

from errands.errors import Unavailable


class Batcher[Item, Result]:
    """One batch is in flight at a time, and the next contains whatever arrived meanwhile. There is no timer.

    `process_batch` returns a result or an exception for each item, in order. If it raises, it must have had no effect.
    """

    def __init__(
        self, process_batch: Callable[[list[Item]], Awaitable[Sequence[Result | Exception]]], max_size: int = 500
    ) -> None:
        self._process_batch, self._max_size = process_batch, max_size
        self._queue: deque[tuple[Item, asyncio.Future[Result]]] = deque()
        self._task: asyncio.Task[None] | None = None

    def __call__(self, item: Item) -> asyncio.Future[Result]:
        future = asyncio.get_running_loop().create_future()
        self._queue.append((item, future))
        if self._task is None:
            self._task = asyncio.create_task(self._drain_queue(), context=Context())
        return future

    async def wait_until_idle(self) -> None:
        if self._task:
            await asyncio.shield(self._task)

    async def _drain_queue(self) -> None:
        while self._queue:
            await self._resolve_batch([self._queue.popleft() for _ in range(min(self._max_size, len(self._queue)))])
        self._task = None

    async def _resolve_batch(self, batch: list[tuple[Item, asyncio.Future[Result]]]) -> None:
        try:
            results = await self._process_batch([item for item, _ in batch])
        except Exception as error:
            if len(batch) > 1 and not isinstance(error, Unavailable):  # Bisect, so that only the invalid item fails.
                await self._resolve_batch(batch[: len(batch) // 2])
                await self._resolve_batch(batch[len(batch) // 2 :])
                return
            results = [error] * len(batch)
        for (_, future), result in zip(batch, results, strict=True):
            if future.cancelled():
                continue
            if isinstance(result, Exception):
                future.set_exception(result)
            else:
                future.set_result(result)
