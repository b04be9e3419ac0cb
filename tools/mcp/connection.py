"""The requests that Errands sends to an MCP server, and whether a call that failed may have run."""

import asyncio
import re
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import httpx2
import mcp_types as types
import structlog
from mcp import MCPError
from tenacity import retry, retry_if_exception, stop_after_attempt

from errands.errors import ToolError, UnknownOutcome
from errands.tools.http.status import is_transient_status
from errands.tools.mcp.http_transport import StatusError
from errands.tools.mcp.messages import UNVALIDATED_KEY
from errands.tools.mcp.session import START_TIMEOUT, SessionPool, Transport, describe_failure

MAX_PAGES = 1_000

# PARSE_ERROR is absent because the SDK also uses it for a response that it cannot read.
_NOT_RUN_CODES = {
    types.INVALID_REQUEST,
    types.METHOD_NOT_FOUND,
    types.INVALID_PARAMS,
    types.HEADER_MISMATCH,
    types.MISSING_REQUIRED_CLIENT_CAPABILITY,
    types.UNSUPPORTED_PROTOCOL_VERSION,
    types.URL_ELICITATION_REQUIRED,
}
# The TypeScript SDK sends INVALID_PARAMS for a result that fails validation, after the tool has run.
_INVALID_RESULT_MESSAGE = re.compile(r"(?i)output validation|structured content|tools/call result")

log = structlog.get_logger()


def _is_session_lost(error: BaseException) -> bool:
    """Whether the server rejected the call's session id, in which case the tool did not run."""
    match error.__cause__:
        case MCPError(__cause__=StatusError(is_session_lost=True)):
            return True
    return False


@dataclass(frozen=True, slots=True)
class Connection:
    pool: SessionPool
    session_key: Hashable
    transport: Transport

    async def list_tools(self) -> list[dict[str, Any]]:
        """The declarations as the server sent them. Only `name` is known to be valid."""
        declarations = []
        cursors: list[str | None] = [None]
        async with (
            self.pool.acquire_client(self.session_key, self.transport, START_TIMEOUT) as client,
            asyncio.timeout(START_TIMEOUT),
        ):
            while True:
                page = await client.list_tools(cursor=cursors[-1])
                declarations += [tool.meta[UNVALIDATED_KEY] for tool in page.tools if tool.meta]
                if not page.next_cursor:
                    return declarations
                if page.next_cursor in cursors or len(cursors) == MAX_PAGES:
                    log.warning(
                        "MCP tool list repeats a cursor or has too many pages; truncated", page_count=len(cursors)
                    )
                    return declarations
                cursors.append(page.next_cursor)

    @retry(retry=retry_if_exception(_is_session_lost), stop=stop_after_attempt(2), reraise=True)
    async def call_tool(self, name: str, input: dict[str, Any], connect_timeout: float) -> dict[str, Any]:
        """Return the result as the server sent it. Retries once, in a new session, if the session was lost."""
        async with self.pool.acquire_client(self.session_key, self.transport, connect_timeout) as client:
            try:
                result = await client.call_tool(name, input)
            except Exception as error:
                raise _classify_error(error) from error
        assert result.meta
        return dict(result.meta[UNVALIDATED_KEY])


def _classify_error(error: Exception) -> Exception:
    """UnknownOutcome, unless the error shows that the tool did not run."""
    description = describe_failure(error)
    match error:
        case UnknownOutcome():
            return UnknownOutcome(description)
        case MCPError(__cause__=StatusError(is_rejected=True, status=status)):
            error_type = ConnectionRefusedError if is_transient_status(status) else ToolError
            return error_type(f"The MCP server rejected the call: {description}")
        # A stream that broke and could not be resumed has the same cause, but another message.
        case MCPError(__cause__=httpx2.ConnectError() | httpx2.ConnectTimeout() | httpx2.ProxyError()) if (
            error.message.startswith("HTTP request failed")
        ):
            return ConnectionRefusedError(f"the MCP server cannot be reached: {description}")
        case MCPError(code=code) if code in _NOT_RUN_CODES and not _INVALID_RESULT_MESSAGE.search(description):
            return ToolError(description)
    return UnknownOutcome(f"The MCP call failed, and may have run: {description}")
