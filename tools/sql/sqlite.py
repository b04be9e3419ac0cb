"""SQLite for the `sql` tool: a new connection for each statement, so that statements share no session state."""

import asyncio
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import sqlalchemy

from errands.errors import ConfigError, ToolError, UnknownOutcome
from errands.tools.sql.rows import QueryLimits, ResultFormatter

MAX_VALUE_BYTES = 10_000_000
MAX_STATEMENT_BYTES = 250_000_000

_ALLOWED_PRAGMAS = {"table_info", "table_xinfo", "table_list", "index_list", "index_info", "foreign_key_list"}
_ALLOWED_PRAGMAS |= {"data_version", "page_size"}  # Full-text tables use these.
_LIST_TABLES = (
    "SELECT name FROM sqlite_master WHERE type IN ('table', 'view') AND name NOT GLOB 'sqlite_*' ORDER BY name"
)
_LIST_COLUMNS = """
SELECT group_concat(trim(c.name || ' ' || c.type) || iif(c.pk, ' PRIMARY KEY', '')
                    || coalesce(' REFERENCES ' || f."table", ''), ', ')
FROM pragma_table_info(:name) c LEFT JOIN pragma_foreign_key_list(:name) f ON f."from" = c.name
"""


class SqliteBackend:
    dialect = "SQLite"
    catalog = "sqlite_master"
    schema_query = "SELECT sql FROM sqlite_master WHERE type IN ('table', 'view')"

    def __init__(self, limits: QueryLimits, base_directory: Path) -> None:
        self._limits, self._base_directory = limits, base_directory.absolute()
        self._executor = ThreadPoolExecutor(limits.max_connections, "sqlite")

    async def list_tables(self, url: str) -> list[tuple[str, str]]:
        """Return each table's name and columns."""
        path = self._resolve_path(url)
        try:
            return await asyncio.wrap_future(self._executor.submit(self._read_tables, path))
        except sqlite3.Error as error:
            if error.sqlite_errorname in ("SQLITE_CANTOPEN", "SQLITE_NOTADB"):
                raise ConfigError(f"{path}: {error}") from None
            raise

    async def run_statement(self, url: str, query: str, *, write: bool, timeout: float, is_tenant_login: bool) -> str:
        """SQLite has no roles, so `is_tenant_login` has no effect."""
        path, deadline = self._resolve_path(url), time.monotonic() + timeout
        try:
            return await asyncio.wrap_future(
                self._executor.submit(self._execute_statement, path, query, write, deadline)
            )
        except sqlite3.Error as error:
            match getattr(error, "sqlite_errorname", None):
                case "SQLITE_INTERRUPT":
                    raise ToolError(f"Statement timeout: stopped after {self._limits.timeout:g} s.") from None
                case "SQLITE_BUSY" | "SQLITE_BUSY_RECOVERY":
                    raise
            raise ToolError(str(error)) from None

    async def aclose(self) -> None:
        self._executor.shutdown(wait=False)

    def _resolve_path(self, url: str) -> Path:
        return self._base_directory / Path(sqlalchemy.make_url(url).database or "").expanduser()

    def _read_tables(self, path: Path) -> list[tuple[str, str]]:
        tables = []
        deadline = time.monotonic() + self._limits.timeout
        with closing(self._open_connection(path, write=False, deadline=deadline)) as connection:
            for (name,) in connection.execute(_LIST_TABLES).fetchall():
                with suppress(sqlite3.OperationalError):  # An invalid view, or a table that needs an extension.
                    tables.append((name, connection.execute(_LIST_COLUMNS, {"name": name}).fetchone()[0]))
        return tables

    def _execute_statement(self, path: Path, query: str, write: bool, deadline: float) -> str:
        with closing(self._open_connection(path, write, deadline)) as connection:
            connection.text_factory = _decode_text
            connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_VALUE_BYTES)
            with suppress(sqlite3.Error):
                # SQLite runs in the worker's memory, and each instruction of a statement may hold one value.
                instruction_count = sum(1 for _ in connection.execute(f"EXPLAIN {query}")) or 1
                connection.setlimit(
                    sqlite3.SQLITE_LIMIT_LENGTH, min(MAX_VALUE_BYTES, MAX_STATEMENT_BYTES // instruction_count)
                )
            with closing(connection.execute(query)) as cursor:
                if cursor.description:
                    formatter = ResultFormatter([column[0] for column in cursor.description], self._limits)
                    all(map(formatter.add_row, cursor))
                    result = str(formatter)
                elif write:
                    result = f"Done. Rows changed: {connection.total_changes}"
                else:
                    raise ToolError("This tool is read-only: it runs one query, such as a SELECT.")
            try:
                connection.commit()
            except sqlite3.OperationalError as error:
                if write and error.sqlite_errorname.startswith("SQLITE_IOERR"):
                    raise UnknownOutcome(f"COMMIT failed with {error.sqlite_errorname}.") from error
                raise
            return result

    def _open_connection(self, path: Path, write: bool, deadline: float) -> sqlite3.Connection:
        uri = f"{path.as_uri()}?mode={'rw' if write else 'ro'}"
        connection = sqlite3.connect(uri, uri=True, isolation_level=None, timeout=self._limits.timeout / 5)
        connection.text_factory = lambda data: data.decode(errors="replace")
        connection.execute("PRAGMA foreign_keys = ON" if write else "PRAGMA query_only = ON")
        connection.set_authorizer(_authorize_action)
        connection.set_progress_handler(lambda: time.monotonic() > deadline, 10_000)
        return connection


def _decode_text(data: bytes) -> str | bytes:
    """Text with invalid UTF-8 or a NUL stays bytes, since replacement characters would make distinct values equal."""
    with suppress(UnicodeDecodeError):
        if b"\0" not in data:
            return data.decode()
    return data


def _authorize_action(action: int, first_argument: str | None, second_argument: str | None, *_: object) -> int:
    """Deny access beyond the database file: ATTACH (also used by VACUUM INTO), most pragmas, and native code."""
    is_denied = (
        action == sqlite3.SQLITE_ATTACH
        or (action == sqlite3.SQLITE_PRAGMA and str(first_argument).lower() not in _ALLOWED_PRAGMAS)
        or (action == sqlite3.SQLITE_FUNCTION and second_argument in ("load_extension", "fts3_tokenizer"))
    )
    return sqlite3.SQLITE_DENY if is_denied else sqlite3.SQLITE_OK
