"""The tools of an MCP server."""

import asyncio
import hashlib
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any, Self

import structlog
from pydantic import Field, PositiveInt, model_validator

from errands.domain.json_codec import encode_json, parse_json, to_text
from errands.errors import ConfigError
from errands.observability.secrets import mask_secrets
from errands.toolkit.attachment import Attachment
from errands.toolkit.definitions import Call, ConfigPath, Input, Tool, tool
from errands.tools.base import MixedSafetyToolset
from errands.tools.http.endpoint import EndpointTemplate, parse_url_template
from errands.tools.mcp.connection import Connection
from errands.tools.mcp.http_transport import open_http_transport
from errands.tools.mcp.results import convert_result
from errands.tools.mcp.session import SessionPool, describe_failure
from errands.tools.mcp.stdio_transport import open_stdio_transport

# Definitions are part of every request, so without these limits a server could fill the model's context window.
MAX_DESCRIPTION_CHARS = 10_000
MAX_SCHEMA_BYTES = 100_000
MAX_TOOLSET_BYTES = 400_000

_DISCOVERY_RUN_ID = ""
_STDIO_SETTINGS = {"args", "env", "cwd"}
_HTTP_SETTINGS = {"headers", "credentials", "discovery_tenant", "max_idle_sessions"}

Connector = Callable[[Call], Awaitable[Connection]]

log = structlog.get_logger()


class Mcp(MixedSafetyToolset):
    command: str | None = None
    args: list[str] = Field([])
    env: dict[str, str] = Field({}, repr=False)
    cwd: ConfigPath = Field(Path(), validate_default=True)
    url: str | None = None
    headers: dict[str, str] = Field({}, repr=False)
    credentials: str | None = None
    """`module:function`, from a Call to the values of the placeholders in `url` and `headers`."""
    discovery_tenant: str | None = None
    """The tenant as which the worker lists the server's tools at start."""
    max_idle_sessions: PositiveInt = 32
    tools: list[str] | None = None
    """An allow list of tools, by the server's names for them."""

    @model_validator(mode="after")
    def _validate_transport(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError("set either command or url")
        if invalid_settings := self.model_fields_set & (_STDIO_SETTINGS if self.url else _HTTP_SETTINGS):
            raise ValueError(f"{min(invalid_settings)} cannot be combined with {'url' if self.url else 'command'}")
        if self.url and not parse_url_template(self.url):
            raise ValueError("url must be an http:// or https:// URL, with braces only around a {placeholder}")
        if "{tenant}" in (self.url or "") and not self.discovery_tenant:
            raise ValueError("url has {tenant}, so set discovery_tenant to the tenant whose URL lists the tools")
        if any("{tenant}" in text for text in (*self.args, *self.env.values(), str(self.cwd))):
            raise ValueError("{tenant} needs url: one process of a stdio server serves every tenant")
        return self

    @property
    def _call_timeout(self) -> float:
        return self.timeout or 120

    @asynccontextmanager
    async def open(self) -> AsyncIterator[list[Tool]]:
        async with aclosing(SessionPool(self.max_idle_sessions, probe_timeout=min(5, self._call_timeout / 4))) as pool:
            # In a task of its own, so that the secrets of repeated attempts do not accumulate in the caller's context.
            yield await asyncio.create_task(self._discover_tools(self._create_connector(pool)))

    def _create_connector(self, pool: SessionPool) -> Connector:
        timeout = self._call_timeout
        template = EndpointTemplate(self.name, self.url, self.headers, self.credentials, timeout) if self.url else None

        async def get_connection(call: Call) -> Connection:
            if not template:
                command = [self.command or "", *self.args]
                return Connection(pool, None, partial(open_stdio_transport, self.name, command, self.env, self.cwd))
            endpoint = await template.resolve_endpoint(call, require_tenant=call.run_id != _DISCOVERY_RUN_ID)
            session_key = (endpoint, call.tenant if template.placeholders else None)
            return Connection(pool, session_key, partial(open_http_transport, endpoint, min(10, timeout / 4)))

        return get_connection

    async def _discover_tools(self, get_connection: Connector) -> list[Tool]:
        declarations = await self._list_declarations(get_connection)
        self.require_known_tools("tools", self.tools or [], declarations)
        tools: dict[str, Tool] = {}
        skipped_names, total_bytes = [], 0
        for name in declarations if self.tools is None else dict.fromkeys(self.tools):
            try:
                mcp_tool = self._create_tool(declarations[name], get_connection)
                definition_bytes = len(encode_json(mcp_tool.definition))
                if self.tools is None and total_bytes + definition_bytes > MAX_TOOLSET_BYTES:
                    raise ValueError(f"the definitions exceed {MAX_TOOLSET_BYTES:,} bytes; select tools with `tools`")
                if any(mcp_tool.name == other.name for other in tools.values()):
                    raise ValueError(f"another tool is also named {mcp_tool.name}")
            except ValueError as error:
                if self.tools:
                    raise ConfigError(f"tools.{self.name}.tools: {name} is unusable: {error}") from None
                log.warning("MCP tool skipped", toolset=self.name, tool=name[:200], reason=str(error)[:1_000])
                skipped_names.append(name)
            else:
                tools[name] = mcp_tool
                total_bytes += definition_bytes
        return self.apply_settings(tools, skipped_names)

    async def _list_declarations(self, get_connection: Connector) -> dict[str, dict[str, Any]]:
        try:
            connection = await get_connection(Call("", _DISCOVERY_RUN_ID, self.discovery_tenant, {}))
            listed_declarations = await connection.list_tools()
        except ConfigError:
            raise
        except Exception as error:
            message = mask_secrets(describe_failure(error))
            if not self.discovery_tenant and (self.credentials or "{tenant}" in str(self.headers)):
                message += " (the tools were listed with no tenant; set discovery_tenant if one is required)"
            raise ConnectionError(message) from None
        declarations: dict[str, dict[str, Any]] = {}
        for declaration in listed_declarations:
            if declarations.setdefault(declaration["name"], declaration) != declaration:
                log.warning("duplicate MCP tool ignored", toolset=self.name, tool=declaration["name"][:200])
        return declarations

    def _create_tool(self, declaration: dict[str, Any], get_connection: Connector) -> Tool:
        """Raises ValueError if `declaration` is invalid or unsupported."""
        name, schema = declaration["name"], declaration.get("inputSchema") or {"type": "object"}
        match declaration:
            case {"execution": {"taskSupport": "required"}}:
                raise ValueError("it requires task support")
        if not isinstance(schema, dict):
            raise ValueError("its inputSchema is not an object")
        if len(schema_json := encode_json(schema)) > MAX_SCHEMA_BYTES:
            raise ValueError(f"its inputSchema has {len(schema_json):,} bytes; the limit is {MAX_SCHEMA_BYTES:,}")
        description = to_text(declaration.get("description") or declaration.get("title") or name)

        async def call_tool(input: Input, call: Call) -> str | list[str | Attachment]:
            connection = await get_connection(call)
            # At the call's own timeout, a call that was never sent would be recorded as an unknown outcome.
            return convert_result(await connection.call_tool(name, input, connect_timeout=self._call_timeout / 2))

        return tool(
            call_tool,
            name=_normalize_tool_name(f"{self.name}_{name}"),
            description=mask_secrets(description)[:MAX_DESCRIPTION_CHARS],
            input_schema=parse_json(schema_json),  # Rejects NaN and deep nesting, which cannot be stored or sent.
            timeout=self._call_timeout,
            concurrency=20,
        )


def _normalize_tool_name(name: str) -> str:
    """Append a digest to a name that must change, so that it is unique regardless of the server's other tools."""
    normalized_name = re.sub(r"[^a-zA-Z0-9_-]", "_", name)
    if normalized_name == name and len(name) <= 64:
        return name
    return f"{normalized_name[:55]}_{hashlib.sha256(name.encode()).hexdigest()[:8]}"
