"""Postgres for the `sql` tool: one statement in one transaction, which only a write commits."""

import asyncio
import re
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager

import asyncpg

from errands.errors import ConfigError, ToolError, UnknownOutcome
from errands.tools.sql.pool import ConnectionPool
from errands.tools.sql.privileges import check_privileges
from errands.tools.sql.rows import QueryLimits, ResultFormatter, UnquotedValue

SCHEMA_TIMEOUT_SECONDS = 60

_READ_ONLY_MESSAGE = "This tool is read-only: it runs one query, such as a SELECT."
_TRAILING_SEMICOLON = re.compile(r""";(?:[\s;]|--[^\n'"$]*+)*+\Z""")
_INVALID_URL_ERRORS = (
    ValueError,
    asyncpg.InvalidAuthorizationSpecificationError,
    asyncpg.InvalidCatalogNameError,
    asyncpg.InsufficientPrivilegeError,
    asyncpg.UndefinedObjectError,  # A URL parameter that is unknown to both the driver and the server.
)
_UNQUOTED_TYPES = {"int2", "int4", "int8", "oid", "numeric", "float4", "float8", "bool", "bytea"}

# A pooler reassigns the server connection when the transaction ends, so a later DISCARD ALL would reset another one.
# Session state is therefore reset in the same message as COMMIT or ROLLBACK.
_RELEASE_LOCKS = "SELECT pg_advisory_unlock_all()"
_RESET_SESSION = (
    "CLOSE ALL; SET SESSION AUTHORIZATION DEFAULT; RESET ALL; DEALLOCATE ALL; UNLISTEN *; DISCARD TEMP; "
    f"DISCARD SEQUENCES; {_RELEASE_LOCKS}"
)
_LIST_TABLES = """
SELECT t.oid::regclass::text, string_agg(
  concat(quote_ident(c.attname), ' ', format_type(c.atttypid, c.atttypmod), (
    SELECT string_agg(CASE contype WHEN 'p' THEN ' PRIMARY KEY' ELSE ' REFERENCES ' || confrelid::regclass END, '')
    FROM pg_constraint WHERE conrelid = t.oid AND contype IN ('p', 'f') AND conkey = ARRAY[c.attnum]
  ), ' /* ' || col_description(t.oid, c.attnum) || ' */'), ', ' ORDER BY c.attnum)
FROM pg_class t JOIN pg_namespace s ON s.oid = t.relnamespace JOIN pg_attribute c ON c.attrelid = t.oid
WHERE t.relkind IN ('r', 'p', 'v', 'm', 'f') AND NOT t.relispartition AND c.attnum > 0 AND NOT c.attisdropped
  AND s.nspname !~ '^(pg_|information_schema$)'
  AND has_schema_privilege(s.oid, 'USAGE') AND has_column_privilege(t.oid, c.attnum, 'SELECT')
GROUP BY t.oid ORDER BY 1
"""


class PostgresBackend:
    dialect = "PostgreSQL"
    catalog = "information_schema.columns"
    schema_query = (
        "SELECT table_schema, table_name, string_agg(column_name || ' ' || data_type, ', ' ORDER BY ordinal_position) "
        "FROM information_schema.columns WHERE table_schema NOT IN ('pg_catalog', 'information_schema') GROUP BY 1, 2"
    )

    def __init__(self, limits: QueryLimits) -> None:
        self._limits = limits
        self._cleanup_timeout = limits.timeout / 20
        self._pool = ConnectionPool(limits.max_connections, min(10, limits.timeout), self._cleanup_timeout)

    async def list_tables(self, url: str) -> list[tuple[str, str]]:
        """Check the login's privileges, and return each table that it can read, with its columns."""
        async with self._open_transaction(url, SCHEMA_TIMEOUT_SECONDS) as connection:
            rows = await connection.fetch(_LIST_TABLES, timeout=SCHEMA_TIMEOUT_SECONDS)
        return [(table, columns) for table, columns in rows]

    async def run_statement(self, url: str, query: str, *, write: bool, timeout: float, is_tenant_login: bool) -> str:
        # The margin lets statement_timeout fire first. This deadline stops a statement that has disabled it.
        deadline = asyncio.get_running_loop().time() + timeout * 1.1
        async with self._open_transaction(url, timeout, write, is_tenant_login) as connection:
            try:
                async with asyncio.timeout_at(deadline):
                    result = await self._execute_statement(connection, query, write)
            except TimeoutError:
                raise ToolError(f"Statement timeout: stopped after {self._limits.timeout:g} s.") from None
            except asyncpg.PostgresError as error:
                # A deadlock or a conflict with a replica's recovery is transient.
                if _is_statement_rejected(error) and not isinstance(error, asyncpg.TransactionRollbackError):
                    raise ToolError(str(error)) from None
                raise
            if write:
                await _commit_transaction(connection)
            return result

    async def aclose(self) -> None:
        self._pool.terminate_connections()

    @asynccontextmanager
    async def _open_transaction(
        self, url: str, timeout: float, write: bool = False, is_tenant_login: bool = False
    ) -> AsyncIterator[asyncpg.Connection]:
        """Raises ConfigError for a refused login. Rolls back on exit, unless the caller has committed."""
        deadline = asyncio.get_running_loop().time() + timeout
        async with AsyncExitStack() as stack:
            try:
                # Behind a pooler, a write's RESET ALL also discards the URL's settings, such as TimeZone.
                connection = await stack.enter_async_context(self._pool.acquire(url, deadline, reuse=not write))
            except _INVALID_URL_ERRORS as error:
                raise ConfigError(str(error)) from None
            stack.push_async_callback(self._roll_back_transaction, connection, write)
            async with asyncio.timeout_at(deadline):
                begin = "BEGIN" if write else "BEGIN READ ONLY"
                await connection.execute(
                    f"{begin}; SET LOCAL statement_timeout = {max(1, int(timeout * 1000))}; "
                    "SET LOCAL extra_float_digits = 3; SET LOCAL bytea_output = hex"
                )
                await check_privileges(connection, is_tenant_login, write)
            yield connection

    async def _execute_statement(self, connection: asyncpg.Connection, query: str, write: bool) -> str:
        if terminator := _TRAILING_SEMICOLON.search(query, max(0, len(query) - 1_000)):
            query = query[: terminator.start()]
        # Postgres prepares only one whole statement, so this one cannot escape the parentheses in `_fetch_rows`.
        statement = await connection.prepare(query)
        if statement.get_parameters():
            raise ToolError("Bind parameters are not supported; write the values as literals.")
        if columns := statement.get_attributes():
            return await self._fetch_rows(connection, query, columns, write)
        if not write:
            raise ToolError(_READ_ONLY_MESSAGE)
        if query.lstrip()[:4].upper() == "COPY":
            raise ToolError("COPY is not supported; use INSERT or SELECT.")
        await statement.fetch()
        return f"Done: {statement.get_statusmsg()}"

    async def _fetch_rows(
        self, connection: asyncpg.Connection, query: str, columns: Sequence[asyncpg.Attribute], write: bool
    ) -> str:
        """Values are truncated on the server, because one value can be 1 GB."""
        formatter = ResultFormatter([column.name for column in columns], self._limits)
        converters = [UnquotedValue if column.type.name in _UNQUOTED_TYPES else str for column in columns]
        aliases = [f"c{index}" for index in range(len(columns))]
        select_list = ", ".join(f"left({name}::text, {formatter.max_value_chars + 1})" for name in aliases)
        completion_clause = "WHERE (SELECT count(*) FROM result) > 0" if write else ""
        bounded_query = (
            f"WITH result ({', '.join(aliases)}) AS (\n{query}\n) "
            f"SELECT {select_list} FROM result {completion_clause} LIMIT {self._limits.max_rows + 1}"
        )
        try:
            # `connection.cursor` would prepare a named statement, which outlives the transaction.
            async for row in (await connection.prepare(bounded_query)).cursor(prefetch=100):
                fields = zip(converters, row, strict=True)
                if not formatter.add_row(None if text is None else convert(text) for convert, text in fields):
                    break
        except asyncpg.PostgresSyntaxError:
            raise ToolError("EXPLAIN, SHOW and CALL are not available here." if write else _READ_ONLY_MESSAGE) from None
        return str(formatter)

    async def _roll_back_transaction(self, connection: asyncpg.Connection, write: bool) -> None:
        """A failure here must not replace the result, so it closes the connection, which also rolls back."""
        try:
            # A read's connection is reused, and `is_in_transaction` is stale after a cancelled BEGIN.
            if not write or connection.is_in_transaction():
                cleanup = _RESET_SESSION if write else _RELEASE_LOCKS
                async with asyncio.timeout(self._cleanup_timeout):
                    await connection.execute(f"ROLLBACK; {cleanup}")
        except BaseException as error:
            connection.terminate()
            if not isinstance(error, Exception):
                raise


async def _commit_transaction(connection: asyncpg.Connection) -> None:
    try:
        # Deferred triggers run before the reset, since they may use the transaction's settings.
        await connection.execute(f"SET CONSTRAINTS ALL IMMEDIATE; {_RESET_SESSION}; COMMIT")
    except Exception as error:
        if _is_statement_rejected(error):
            raise ToolError(str(error)) from None
        raise UnknownOutcome("The connection was lost at COMMIT.") from error


def _is_statement_rejected(error: Exception) -> bool:
    """Whether the server rejected the statement. A pooler may report a lost server connection as an ERROR too."""
    is_connection_error = isinstance(error, asyncpg.PostgresConnectionError | asyncpg.StatementCompletionUnknownError)
    return getattr(error, "severity_en", None) == "ERROR" and not is_connection_error
