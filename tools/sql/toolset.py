"""Queries on a Postgres or SQLite database."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import replace
from pathlib import Path
from textwrap import shorten
from typing import Annotated, Self

from pydantic import Field, PositiveInt, ValidationInfo, field_validator, model_validator

from errands.errors import ConfigError, ToolError, UnknownOutcome
from errands.toolkit.definitions import Call, Tool, tool
from errands.tools.base import MixedSafetyToolset
from errands.tools.credentials import CredentialsProvider
from errands.tools.sql.postgres import PostgresBackend
from errands.tools.sql.rows import FORMAT_DESCRIPTION, QueryLimits
from errands.tools.sql.sqlite import SqliteBackend
from errands.tools.sql.url import UrlTemplate

MAX_SCHEMA_CHARS = 10_000

Query = Annotated[str, Field(max_length=100_000, pattern=r"^[^\x00]*$")]


class Sql(MixedSafetyToolset):
    url: str = Field(repr=False)
    credentials: str | None = None
    """`module:function`, from a Call to the values of the placeholders in `url`."""
    shared: bool = False
    """Every tenant may access all that the login can."""
    read_only: bool = True
    max_rows: PositiveInt = 200

    _template: UrlTemplate
    _base_directory: Path

    @field_validator("url")
    @classmethod
    def _normalize_url(cls, text: str) -> str:
        """Return a `postgresql://` or `sqlite:///` URL, without any driver suffix in its scheme."""
        scheme, _, rest = text.partition("://")
        match scheme.partition("+")[0]:
            case "postgres" | "postgresql":
                return f"postgresql://{rest}"
            case "sqlite" if rest.startswith("/"):
                return f"sqlite://{rest}"
        raise ValueError("must start with postgresql:// or sqlite:///, the databases where read-only can be enforced")

    @model_validator(mode="after")
    def _parse_template(self, info: ValidationInfo) -> Self:
        self._base_directory = (info.context or {}).get("config_directory", Path())
        self._template = template = UrlTemplate(self.url, has_credentials=bool(self.credentials))
        credential_names = template.names - {"tenant"}
        if self.credentials and self.shared:
            raise ValueError("set either `credentials` or `shared = true`, not both")
        if self.credentials and not credential_names:
            raise ValueError("`credentials` is set, but url has no placeholder for its values")
        if credential_names and not self.credentials:
            raise ValueError(  # It omits the names, since one might be a literal password.
                "url has a placeholder, but `credentials` is not set; write literal braces as %7B and %7D"
            )
        if template.names and not template.has_login_placeholder and not self.shared:
            raise ValueError(
                "url has placeholders only in session settings, which a query can change; put one in the user, "
                "host or database"
            )
        return self

    @asynccontextmanager
    async def open(self) -> AsyncIterator[list[Tool]]:
        timeout, concurrency = self.timeout or 30, self.concurrency or 5
        # The database stops a statement before the call's timeout, so a slow write is known to be rolled back.
        limits = QueryLimits(self.max_rows, self.max_chars or 100_000, timeout * 0.8, concurrency)
        database = (
            SqliteBackend(limits, self._base_directory) if self.url.startswith("sqlite:") else PostgresBackend(limits)
        )
        provider = None
        if self.credentials:
            provider = CredentialsProvider(self.name, self.credentials, self._template.names - {"tenant"})
        connection_slots = asyncio.Semaphore(limits.max_connections)

        async def run_statement(query: str, call: Call, write: bool) -> str:
            loop = asyncio.get_running_loop()
            deadline = loop.time() + limits.timeout
            async with AsyncExitStack() as stack:
                async with asyncio.timeout_at(deadline):
                    url = await self._resolve_url(call, provider)
                    await stack.enter_async_context(connection_slots)
                is_tenant_login = call.tenant is not None and not self.shared
                try:
                    return await database.run_statement(
                        url, query, write=write, timeout=deadline - loop.time(), is_tenant_login=is_tenant_login
                    )
                except ConfigError as error:
                    raise ToolError(f"The database login was refused: {error}") from None

        async def run_query(query: Query, call: Call) -> str:
            return await run_statement(query, call, write=False)

        async def run_write(query: Query, call: Call) -> str:
            try:
                return await run_statement(query, call, write=True)
            except ToolError, UnknownOutcome:
                raise
            except Exception as error:
                # Only COMMIT is uncertain. The worker would treat any other lost connection as an unknown outcome.
                cause = f"{type(error).__name__}: {error}".removesuffix(": ")
                raise ToolError(f"The statement was not committed ({cause}).") from error

        async with aclosing(database):
            description = (
                f"Run one read-only {database.dialect} query. Returns CSV, {self.max_rows} rows at most, so filter "
                f"and aggregate in SQL. {FORMAT_DESCRIPTION}\n{await self._describe_tables(database)}"
            )
            tools = [tool(run_query, name=self.name, description=description, idempotent=True)]
            if not self.read_only:
                description = (
                    f"Run and commit one {database.dialect} statement that changes data. To read, use {self.name}."
                )
                tools.append(tool(run_write, name=f"{self.name}_write", description=description))
            yield self.apply_settings(
                {sql_tool.name: replace(sql_tool, timeout=timeout, concurrency=concurrency) for sql_tool in tools}
            )

    async def _resolve_url(self, call: Call, provider: CredentialsProvider | None) -> str:
        template = self._template
        if call.tenant is not None and not self.shared and not template.names:
            raise ToolError(
                f"This run has a tenant, and tools.{self.name} has one login for all tenants. An operator must set "
                "`credentials` for a login per tenant, or `shared = true` if every tenant may access all of its data."
            )
        values = await provider.fetch_values(call, template.names - template.secret_names) if provider else {}
        return template.build_url(values, call.tenant)

    async def _describe_tables(self, database: PostgresBackend | SqliteBackend) -> str:
        if self._template.names:  # All tenants get the same description, so it cannot come from one tenant's login.
            return f"To list the tables and their columns, first run: {database.schema_query}"
        try:
            return _format_schema(await database.list_tables(self.url), database.catalog)
        except ConfigError as error:
            raise ConfigError(f"tools.{self.name}.url: {error}") from None


def _format_schema(tables: Iterable[tuple[str, str]], catalog: str) -> str:
    """Describe the tables, or only list their names if the description would exceed MAX_SCHEMA_CHARS."""
    columns_by_table = dict(tables)
    full_schema = "\n".join(f"{table}({columns})" for table, columns in columns_by_table.items())
    if len(full_schema) <= MAX_SCHEMA_CHARS:
        return f"Tables:\n{full_schema or 'none yet'}"
    table_names = shorten(", ".join(columns_by_table), MAX_SCHEMA_CHARS)
    return f"There are {len(columns_by_table):,} tables; for their columns, query {catalog}.\n{table_names}"
