"""Waiting for runs to change without holding a connection. Redis wakes the waiters, with polling as the fallback."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from errands.batching import Batcher
from errands.broker.notifications import Broker, get_settled_topic
from errands.domain.steps import StepRecord
from errands.domain.types import ACTIVE_STATES
from errands.errors import Unavailable
from errands.store.database import Database, Row
from errands.store.run_queries import get_run_positions
from errands.store.step_queries import list_step_page

_MAX_CHUNK_STEPS, _MAX_CHUNK_BYTES = 200, 128 * 2**10


class Subscription(asyncio.Event):
    async def wait_for_change(self, timeout: float) -> bool:
        """Whether the run changed within `timeout` seconds."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self.wait()
        has_changed = self.is_set()
        self.clear()
        return has_changed


class RunWatcher:
    def __init__(self, database: Database, broker: Broker) -> None:
        self._database, self._broker = database, broker
        self._subscriptions: dict[str, set[Subscription]] = {}
        self._run_ids: dict[str, str] = {}
        """Both are by topic."""
        self._read_semaphore = asyncio.Semaphore(3)
        self.get_position: Batcher[str, Row] = Batcher(partial(get_run_positions, database), max_size=5000)
        self.is_closed = False

    @contextmanager
    def subscribe(self, run_id: str, *, every_step: bool) -> Iterator[Subscription]:
        """Without `every_step`, it is set only when the run leaves the active states."""
        topic, subscription = run_id if every_step else get_settled_topic(run_id), Subscription()
        self._subscriptions.setdefault(topic, set()).add(subscription)
        self._run_ids[topic] = run_id
        try:
            yield subscription
        finally:
            self._subscriptions[topic].remove(subscription)
            if not self._subscriptions[topic]:
                del self._subscriptions[topic], self._run_ids[topic]

    async def read_steps(self, run_id: str, after: int) -> list[StepRecord]:
        """Without the semaphore, a thousand streams that wake together would take every connection of the pool."""
        async with self._read_semaphore:
            return await list_step_page(self._database, run_id, after, _MAX_CHUNK_STEPS, _MAX_CHUNK_BYTES)

    async def run_forever(self) -> None:
        await asyncio.gather(self._receive_notifications(), self._poll_database())

    def close(self) -> None:
        self.is_closed = True
        self._wake_subscribers(list(self._subscriptions))

    def _wake_subscribers(self, topics: list[str]) -> None:
        for topic in topics:
            for subscription in self._subscriptions.get(topic, ()):
                subscription.set()

    async def _receive_notifications(self) -> None:
        async for topics in self._broker.subscribe("wake-ups"):
            self._wake_subscribers(topics)

    async def _poll_database(self) -> None:
        last_seqs: dict[str, int] = {}
        while True:
            await asyncio.sleep(1)
            if ids := list(set(self._run_ids.values())):
                with suppress(Unavailable):
                    rows = [row for row in await get_run_positions(self._database, ids) if row]
                    self._wake_subscribers([row.id for row in rows if row.seq != last_seqs.get(row.id)])
                    self._wake_subscribers(
                        [get_settled_topic(row.id) for row in rows if row.state not in ACTIVE_STATES]
                    )
                    last_seqs = {row.id: row.seq for row in rows}
