"""The Postgres connection pool. Every transient failure is raised as `Unavailable`."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import lru_cache
from typing import Any, Self

import asyncpg
import structlog
from sqlalchemy import Executable, event, exc, text
from sqlalchemy.engine import ExceptionContext
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession, create_async_engine
from tenacity import AsyncRetrying, RetryCallState, retry_if_exception_type, wait_fixed

from errands.errors import ConfigError, Unavailable
from errands.store.tables import REVISION
from errands.toolkit.postgres import connect_to_postgres

log = structlog.get_logger()
Row = Any  # Its attributes are the statement's columns.
_READ_ONLY, _DISK_FULL = "25006", "53100"
# Connection lost, read-only after a failover, deadlock, out of resources, lock timeout, shutting down, I/O error.
_TRANSIENT_SQLSTATES = ("08", _READ_ONLY, "40", "53", "55P03", "57", "58")
_FAILURE_DESCRIPTIONS = {
    _READ_ONLY: "is read-only",
    _DISK_FULL: "has no free disk space",
    "55P03": "timed out waiting for another transaction's lock",
}
_DISK_FULL_SECONDS = 30
# The series exceeds `work_mem`, so it needs disk space. A write to a table might fit in an existing page.
_WRITE_TEMPORARY_FILE = """
    SELECT count(*) FROM set_config('work_mem', '64kB', true) AS setting,
        LATERAL generate_series(length(setting), 5000)"""
_parse_sql = lru_cache(maxsize=256)(text)


class Database:
    def __init__(self, url: str, *, connections: int = 8, timeout: float | None = 30) -> None:
        self._url, self._timeout = url, timeout
        self._has_connected = False
        self._disk_full_at = -math.inf
        self.engine = create_async_engine(
            "postgresql+asyncpg://",
            async_creator=self._open_connection,
            isolation_level="AUTOCOMMIT",
            pool_size=connections,
            max_overflow=0,
            pool_use_lifo=True,
            pool_reset_on_return=None,
            hide_parameters=True,
        )
        self._session = AsyncSession()
        event.listen(self.engine.sync_engine, "handle_error", _disconnect_from_standby)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.engine.dispose()

    async def fetch_rows(self, statement: str | Executable, /, **parameters: Any) -> Sequence[Row]:
        """Execute one statement and commit. It must be idempotent, since it is retried if the connection is dead."""
        query = _parse_sql(statement) if isinstance(statement, str) else statement
        with self._convert_transient_errors():
            try:
                return await self._execute_statement(query, parameters)
            except exc.DBAPIError as error:
                if not error.connection_invalidated:
                    raise
            return await self._execute_statement(query, parameters)

    async def fetch_value(self, statement: str | Executable, /, **parameters: Any) -> Any:
        """The first column of the first row, or None."""
        return next((row[0] for row in await self.fetch_rows(statement, **parameters)), None)

    @asynccontextmanager
    async def begin_transaction(self) -> AsyncIterator[AsyncConnection]:
        with self._convert_transient_errors():
            async with self.engine.execution_options(isolation_level="READ COMMITTED").begin() as connection:
                yield connection

    async def get_time(self) -> Any:
        return await self.fetch_value("SELECT now()")

    async def get_revision(self) -> int:
        """The schema's revision, or 0 if there is no schema."""
        try:
            if not await self.fetch_value("SELECT to_regclass('errands.alembic_version')::text"):
                return 0
        except (asyncpg.PostgresError, exc.DBAPIError, ValueError) as error:
            raise ConfigError(f"ERRANDS_DATABASE_URL does not work: {getattr(error, 'orig', error)}") from None
        revision = await self.fetch_value("SELECT version_num FROM errands.alembic_version") or "0"
        return int(revision) if revision.isdecimal() else REVISION + 1

    async def check_schema(self) -> None:
        """Raise ConfigError if the schema is incompatible with this release."""
        if await self.get_revision() < REVISION:
            raise ConfigError("the database's schema is missing or too old: run `errands migrate`")
        if await self.fetch_value("SELECT oldest_code FROM errands.compatibility") > REVISION:
            raise ConfigError("the database's schema needs a later release of Errands: upgrade this one")

    async def check_writable(self) -> None:
        """Raise Unavailable if Postgres is unreachable or read-only, or its disk is or recently was full."""
        await self.fetch_rows("DELETE FROM errands.workers WHERE false")
        await self.fetch_rows(_WRITE_TEMPORARY_FILE)
        if time.monotonic() - self._disk_full_at < _DISK_FULL_SECONDS:
            raise Unavailable(_describe_failure(_DISK_FULL))

    async def wait_until_ready(self) -> None:
        """Wait until Postgres responds, and check the schema."""
        await retry_while_unavailable(self.check_schema)

    async def _open_connection(self) -> Any:
        """A rejected login is a config error until the first successful connection, and an outage afterwards."""
        try:
            # Every statement of the store names the `errands` schema, so it does not depend on search_path.
            connection = await connect_to_postgres(
                self._url, apply_schema=False, timeout=5, command_timeout=self._timeout
            )
        except ConfigError as error:
            if self._has_connected:
                # Clients of the API receive the message of `Unavailable`, so hosts and paths go only to the log.
                log.warning("cannot reconnect to Postgres", error=str(error))
                raise _convert_to_unavailable(error) from error
            raise ConfigError(f"ERRANDS_DATABASE_URL does not work: {error}") from None
        except asyncpg.PostgresError as error:
            if self._has_connected:
                raise _convert_to_unavailable(error) from error
            raise
        self._has_connected = True
        return connection

    async def _execute_statement(self, query: Executable, parameters: dict[str, Any]) -> Sequence[Row]:
        """`run_sync` takes one greenlet, where an AsyncConnection takes three. The session itself is not used."""

        def execute_with_pool(_: object) -> Sequence[Row]:
            with self.engine.sync_engine.connect() as connection:
                result = connection.execute(query, parameters)
                return result.all() if result.returns_rows else []

        return await self._session.run_sync(execute_with_pool)

    @contextmanager
    def _convert_transient_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if get_sqlstate(error) == _DISK_FULL:
                self._disk_full_at = time.monotonic()
            is_disconnected = getattr(error, "connection_invalidated", False)
            is_network_error = isinstance(error, OSError | exc.TimeoutError)
            if is_disconnected or is_network_error or get_sqlstate(error).startswith(_TRANSIENT_SQLSTATES):
                raise _convert_to_unavailable(error) from error
            raise


async def retry_while_unavailable[T](function: Callable[..., Awaitable[T]], /, *args: Any, **kwargs: Any) -> T:
    """Call `function` until Postgres is available."""
    with suppress(Unavailable):  # Nearly every call succeeds at once, and setting up the retries costs more than this.
        return await function(*args, **kwargs)
    retrying = AsyncRetrying(
        retry=retry_if_exception_type(Unavailable), wait=wait_fixed(0.5), before_sleep=_log_outage, sleep=asyncio.sleep
    )
    return await retrying(function, *args, **kwargs)


def get_sqlstate(error: BaseException) -> str:
    return getattr(getattr(error, "orig", error), "sqlstate", None) or ""


def _log_outage(attempt: RetryCallState) -> None:
    log.warning("waiting for Postgres", error=str(attempt.outcome and attempt.outcome.exception()))


def _disconnect_from_standby(context: ExceptionContext) -> None:
    """After a failover, only a new connection reaches the new primary."""
    if get_sqlstate(context.original_exception) == _READ_ONLY:
        context.is_disconnect = True


def _convert_to_unavailable(error: Exception) -> Unavailable:
    return Unavailable(_describe_failure(get_sqlstate(error) or type(getattr(error, "orig", error)).__name__))


def _describe_failure(cause: str) -> str:
    return f"Postgres {_FAILURE_DESCRIPTIONS.get(cause, 'cannot be reached')} ({cause})"
