"""Redis Pub/Sub messages that announce commits. They only reduce latency: every subscriber also polls Postgres."""

import asyncio
from collections.abc import AsyncIterator, Collection
from functools import partial
from typing import Literal, Self

import kombu
import redis.asyncio
import structlog

from errands.batching import Batcher
from errands.broker.connection import create_broker_connection
from errands.broker.redis_url import parse_redis_url
from errands.errors import ErrandsError

log = structlog.get_logger()
Channel = Literal["queued", "wake-ups"]
"""`queued` carries agent names to workers, and `wake-ups` carries run topics to API processes."""
_STEP_INTERVAL_SECONDS = 0.03


def get_settled_topic(run_id: str) -> str:
    """The topic for a run that has left the active states. The topic for any new step is the run's id."""
    return f"{run_id}."


class Broker:
    def __init__(self, url: str) -> None:
        self.redis_options = parse_redis_url(url)
        arguments = dict(self.redis_options)
        connection_class = redis.asyncio.SSLConnection if arguments.pop("ssl") else redis.asyncio.Connection
        self._redis = redis.asyncio.Redis.from_pool(redis.asyncio.ConnectionPool(connection_class, **arguments))
        self._publish_queued = Batcher(partial(self._publish_topics, "queued"))
        self._publish_settled = Batcher(partial(self._publish_topics, "wake-ups"))
        self._publish_steps = Batcher(partial(self._publish_topics, "wake-ups", interval=_STEP_INTERVAL_SECONDS), 10**5)
        self._is_reachable = True

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        """Waits up to a second for unsent messages."""
        publishers = self._publish_queued, self._publish_settled, self._publish_steps
        await asyncio.wait([asyncio.create_task(publisher.wait_until_idle()) for publisher in publishers], timeout=1)
        await self._redis.aclose()

    def notify_queued(self, agents: Collection[str]) -> None:
        if agents:
            self._publish_queued(agents)

    def notify_appended(self, run_ids: Collection[str], settled_ids: Collection[str]) -> None:
        self._publish_steps(run_ids)
        if settled_ids:
            self._publish_settled([get_settled_topic(run_id) for run_id in settled_ids])

    async def subscribe(self, channel: Channel) -> AsyncIterator[list[str]]:
        """The topics of each message. It reconnects after any failure."""
        while True:
            try:
                async with self._redis.pubsub(ignore_subscribe_messages=True) as subscription:
                    await subscription.subscribe(self._get_channel_name(channel))
                    while True:
                        if message := await subscription.get_message(timeout=None):
                            yield message["data"].decode(errors="replace").split()
            except redis.RedisError, OSError:
                await asyncio.sleep(0.5)

    async def check_clients(self) -> None:
        """Connect with redis-py and with kombu. Raises ErrandsError, naming the first client that fails."""
        try:
            await self._redis.ping()
        except (redis.RedisError, OSError) as error:
            raise ErrandsError(f"redis-py: {error}") from error
        try:
            await asyncio.to_thread(self._check_kombu)
        except (redis.RedisError, kombu.exceptions.OperationalError, OSError) as error:
            raise ErrandsError(f"kombu: {error}") from error

    def _check_kombu(self) -> None:
        with create_broker_connection(self.redis_options) as connection:
            connection.default_channel.queue_declare("errands.check")  # Only reads the queue's length.

    def _get_channel_name(self, channel: Channel) -> str:
        """Unlike keys, channels are shared by all database numbers of a server."""
        return f"errands.{channel}.{self.redis_options['db']}"

    async def _publish_topics(
        self, channel: Channel, batches: list[Collection[str]], interval: float = 0
    ) -> list[None]:
        try:
            await self._redis.publish(self._get_channel_name(channel), " ".join({*topics for topics in batches}))
            self._is_reachable = True
        except (redis.RedisError, OSError) as error:
            if self._is_reachable:
                log.warning("cannot publish to Redis; workers will find the runs in Postgres", error=str(error))
            self._is_reachable, interval = False, 0.2
        await asyncio.sleep(interval)
        return [None] * len(batches)
