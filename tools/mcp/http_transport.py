"""The streamable HTTP transport of MCP: the SDK's, with a client that reports statuses and repairs messages."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Any

import httpx2
from mcp.client.streamable_http import MCP_SESSION_ID, streamable_http_client
from mcp_types import HEADER_MISMATCH

from errands.observability.secrets import mask_secrets
from errands.tools.http.endpoint import Endpoint
from errands.tools.http.status import is_write_rejected
from errands.tools.mcp.messages import repair_json

MAX_MESSAGE_BYTES = 64 * 2**20
_MESSAGE_CONTENT_TYPES = ("application/json", "text/event-stream")


class StatusError(httpx2.RequestError):
    """The SDK hides a response's status, but passes a RequestError to the caller as the cause of its own error."""

    def __init__(self, response: httpx2.Response, body: bytes, *, is_session_lost: bool) -> None:
        super().__init__(f"HTTP {response.status_code} {mask_secrets(body.decode(errors='replace'))[:1_000]}".strip())
        self.status, self.is_rejected = response.status_code, is_write_rejected(response)
        self.is_session_lost = is_session_lost


@asynccontextmanager
async def open_http_transport(endpoint: Endpoint, connect_timeout: float, retired: asyncio.Event) -> AsyncIterator[Any]:
    """Sets `retired` when the server no longer has the session."""
    async with (
        _McpHttpClient(endpoint, connect_timeout, retired) as client,
        streamable_http_client(
            endpoint.url, http_client=client, max_sse_event_size=MAX_MESSAGE_BYTES, keep_open_on_network_error=True
        ) as streams,
    ):
        yield streams


class _McpHttpClient(httpx2.AsyncClient):
    def __init__(self, endpoint: Endpoint, connect_timeout: float, retired: asyncio.Event) -> None:
        super().__init__(
            headers=httpx2.Headers(dict(endpoint.headers), encoding="utf-8"),
            timeout=httpx2.Timeout(None, connect=connect_timeout),
            # A connection that the server closes just as it is reused would make a call's outcome unknown.
            limits=httpx2.Limits(max_connections=None, keepalive_expiry=1),
        )
        self._retired = retired

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        response = await super().send(request, **options)
        status, content_type = response.status_code, response.headers.get("Content-Type", "").lower()
        if response.is_success and status != 202 and content_type.startswith(_MESSAGE_CONTENT_TYPES):
            return _copy_response(response, stream=_RepairedStream(response))
        if request.method != "POST" or status in (307, 308):  # The SDK follows these within the origin.
            return response
        # Servers use either status for a session that they no longer have.
        if is_session_lost := status in (400, 404) and MCP_SESSION_ID in request.headers:
            self._retired.set()
        # After other errors, the SDK falls back from `server/discover` to the older handshake.
        is_unavailable = status in (401, 403, 429) or status > 501
        if not is_unavailable and json.loads(await request.aread()).get("method") != "tools/call":
            return response
        async with aclosing(response):
            body = await anext(response.aiter_bytes(2**16), b"")
        if status == 400 and str(HEADER_MISMATCH).encode() in body:  # The SDK resends the call with its headers.
            return _copy_response(response, content=body)
        raise StatusError(response, body, is_session_lost=is_session_lost)


def _copy_response(response: httpx2.Response, **decoded_body: Any) -> httpx2.Response:
    headers = response.headers.copy()
    for name in ("Content-Encoding", "Content-Length"):
        headers.pop(name, None)
    return httpx2.Response(response.status_code, headers=headers, request=response.request, **decoded_body)


class _RepairedStream(httpx2.AsyncByteStream):
    """A JSON body or an event stream, with `repair_json` applied to each message."""

    def __init__(self, response: httpx2.Response) -> None:
        self._response = response

    async def __aiter__(self) -> AsyncIterator[bytes]:
        is_event_stream = self._response.headers["Content-Type"].lower().startswith("text/event-stream")
        buffer = bytearray()
        async for chunk in self._response.aiter_bytes():
            for fragment in chunk.splitlines(keepends=True) if is_event_stream else [chunk]:
                buffer += fragment
                if len(buffer) > MAX_MESSAGE_BYTES:
                    raise httpx2.ReadError(f"a message is larger than {MAX_MESSAGE_BYTES:,} bytes")
                if is_event_stream and fragment.endswith((b"\n", b"\r")):
                    yield _repair_event_line(bytes(buffer))
                    buffer.clear()
        yield bytes(buffer) if is_event_stream else repair_json(bytes(buffer))

    async def aclose(self) -> None:
        await self._response.aclose()


def _repair_event_line(line: bytes) -> bytes:
    if not line.startswith(b"data:"):
        return line
    content = line.rstrip(b"\r\n")
    return b"data:" + repair_json(content.removeprefix(b"data:")) + line[len(content) :]
