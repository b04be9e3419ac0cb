"""The local stores, API key and API server, for the duration of a command."""

import asyncio
import os
import secrets
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path

import uvloop

from errands.config.settings import Settings
from errands.errors import ConfigError, Conflict
from errands.local.locks import lock_file
from errands.local.servers import Postgres
from errands.local.supervisor import open_local_stores
from errands.observability.secrets import register_environment_secrets
from errands.process import create_listener
from errands.store.database import Database
from errands.store.keys import ApiKey, create_key, find_key, hash_secret
from errands.store.tables import REVISION
lazy from errands.api.main import serve_api
lazy from errands.migrations import migrate


@contextmanager
def open_stores() -> Iterator[str]:
    """Yield the configured database URL, or else start the local Postgres and Redis and migrate the schema."""
    if url := Settings().database_url:
        yield url
        return
    if (file := Settings().config_file) and not file.is_file():  # A misspelt path would create empty stores.
        raise ConfigError(f"{file}: there is no such config file")
    with open_local_stores(Settings().data_directory) as local_stores:
        os.environ.update(ERRANDS_DATABASE_URL=local_stores.database_url, ERRANDS_REDIS_URL=local_stores.redis_url)
        register_environment_secrets()
        asyncio.run(_migrate_if_outdated(local_stores.database_url))
        yield local_stores.database_url


def ensure_operator_key(database_url: str) -> str:
    """Return the secret of the local operator key, creating the key on first use."""
    file = get_key_file(database_url)
    file.parent.mkdir(0o700, parents=True, exist_ok=True)
    file.touch(0o600)
    with lock_file(file):
        file.write_text(secret := asyncio.run(_find_or_create_key(database_url, file.read_text())))
    return secret


def get_key_file(database_url: str) -> Path:
    """Use one file per database; otherwise each switch between databases would orphan a key."""
    is_local = database_url == Postgres(Settings().data_directory / "postgres").url
    return Settings().data_directory / ("key" if is_local else f"key-{sha256(database_url.encode()).hexdigest()[:12]}")


def format_url(listener: socket.socket) -> str:
    return f"http://127.0.0.1:{listener.getsockname()[1]}"


@contextmanager
def serve_api_in_thread(listener: socket.socket | None = None) -> Iterator[str]:
    """Yield the API's URL once it responds. A thread avoids the startup time of a second interpreter."""
    listener = listener or create_listener("127.0.0.1", 0)
    loop, stop_event = uvloop.new_event_loop(), asyncio.Event()
    server = serve_api(listener, None, stop_event)  # Resolve the lazy import in the calling thread.
    outcome: Future[None] = Future()

    def run_server() -> None:
        try:
            outcome.set_result(loop.run_until_complete(server))
        except BaseException as error:
            outcome.set_exception(error)
            listener.close()

    with socket.create_connection(listener.getsockname()) as probe:
        probe.sendall(b"GET /healthz HTTP/1.0\r\n\r\n")
        threading.Thread(target=run_server, name="api", daemon=True).start()
        with suppress(ConnectionError):
            probe.recv(1)
    if outcome.done():
        outcome.result()
    try:
        yield format_url(listener)
    finally:
        loop.call_soon_threadsafe(stop_event.set)
        outcome.result()


async def _migrate_if_outdated(database_url: str) -> None:
    async with Database(database_url) as database:
        if await database.get_revision() < REVISION:
            await migrate(database)


async def _find_or_create_key(database_url: str, stored_secret: str) -> str:
    async with Database(database_url) as database:
        await database.check_schema()
        if await find_key(database, hash_secret(stored_secret)):
            return stored_secret
        with suppress(Conflict):
            return await create_key(database, ApiKey("local", "operator"))
        return await create_key(database, ApiKey(f"local-{secrets.token_hex(3)}", "operator"))
