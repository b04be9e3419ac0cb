"""A kombu connection to Redis that takes redis-py's arguments, because kombu parses a URL differently from redis-py."""

from dataclasses import dataclass
from typing import Any

import kombu
from kombu.transport import redis as redis_transport


def create_broker_connection(redis_options: dict[str, Any], **transport_options: Any) -> kombu.Connection:
    """An unopened connection. `redis_options` is the result of `parse_redis_url`."""
    return kombu.Connection(
        transport=f"{__name__}:Transport",
        hostname=redis_options["host"],
        port=redis_options["port"],
        virtual_host=str(redis_options["db"]),
        ssl=redis_options["ssl"] and {"ssl_cert_reqs": "required"},
        transport_options={
            "redis_options": _RedisOptions({name: value for name, value in redis_options.items() if name != "ssl"}),
            "ack_emulation": False,
            "socket_keepalive": True,
            "max_retries": 0,
            **transport_options,
        },
    )


@dataclass(frozen=True, repr=False)
class _RedisOptions:
    arguments: dict[str, Any]

    def __json__(self) -> list[str]:
        """Only the names: `celery inspect stats` reports the transport options, and these include passwords."""
        return list(self.arguments)


class _Channel(redis_transport.Channel):  # type: ignore[misc]
    def _connparams(self, asynchronous: bool = False) -> dict[str, Any]:
        redis_options = self.connection.client.transport_options["redis_options"]
        return {**super()._connparams(asynchronous), **redis_options.arguments}


class Transport(redis_transport.Transport):  # type: ignore[misc]
    Channel = _Channel
