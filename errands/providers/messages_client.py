"""One request to the Messages API, and the classification of its errors."""

import asyncio
import json
import math
import re
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal, Self

import aiohttp
import httpx2

from errands.config.http_urls import find_proxy, parse_http_url
from errands.config.settings import Settings
from errands.observability.secrets import mask_secrets
from errands.providers.rate_limiter import RateLimiter
from errands.providers.stream_parser import ModelReply
from errands.sdk import anthropic

ModelErrorCause = Literal[
    "rate_limit",
    "overloaded",
    "server",
    "connection",
    "malformed",
    "refused_key",
    "spend_cap",
    "model_not_found",
    "rejected",
]
_STATUS_BY_ERROR_TYPE = {  # An error inside a stream has a type, but no status of its own.
    "invalid_request_error": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
    "rate_limit_error": 429,
    "overloaded_error": 529,
}
_SPEND_CAP_MESSAGES = (
    "You have reached your specified",
    "Your credit balance is too low",
)  # These are plain 400s, with no code.
# 400s that reject every request of the account, by `error_code` or by message.
_ACCOUNT_ERROR_CODE = re.compile(
    r"organization_on_hold|organization_type_not_supported|cmek_|claude_code_|inference_geo_required"
)
_ACCOUNT_ERROR_MESSAGE = re.compile(r"organization has been disabled|data retention|anthropic-workspace-id")
# A message that names a field of the request may quote its content, which one tenant controls.
_REQUEST_FIELD_PATH = re.compile(r"\b(messages|tools|system|output_config)\.\w")
# 403s and 404s that are about something that one request refers to.
_REQUEST_CONTENT_ERROR = re.compile(r"organization_media_urls_disabled|\b(container|file)(\b|_)", re.IGNORECASE)
_NETWORK_ERRORS = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)


@dataclass
class ModelError(Exception):
    cause: ModelErrorCause
    message: str
    retry_after: float | None = None
    status: int | None = None
    code: str = ""
    paths: list[str] = field(default_factory=list)
    """Of the content blocks that the API names as the cause."""

    @property
    def is_account_wide(self) -> bool:
        """Whether the API says so. A plain 403 or 404 may be about the account, or about one request."""
        return self.cause == "spend_cap" or self.status == 401 or _is_account_error(self.code, self.message)


class MessagesClient:
    """The connections to the API, and a rate limiter for each model."""

    def __init__(self, stall_seconds: float) -> None:
        settings = Settings()
        settings.check_model_access()
        key, token = settings.anthropic_api_key, settings.anthropic_auth_token
        self.rate_limiters: defaultdict[str, RateLimiter] = defaultdict(RateLimiter)
        self.last_accepted_at: defaultdict[str, datetime] = defaultdict(lambda: datetime.min.replace(tzinfo=UTC))
        """By agent, when its latest accepted request was sent."""
        self._stall_seconds = stall_seconds
        workspace_id = settings.anthropic_workspace_id
        self._sdk_client = anthropic.AsyncAnthropic(
            default_headers={"anthropic-workspace-id": workspace_id} if workspace_id else None,
            api_key=key or (None if token else "none"),  # The SDK requires a key even for a server that does not.
            base_url=settings.anthropic_base_url or "https://api.anthropic.com",
            open_telemetry=False,
        )
        self._url = f"{str(self._sdk_client.base_url).rstrip('/')}/v1/messages"
        self._proxy = find_proxy(parse_http_url(self._url, "ANTHROPIC_BASE_URL"))

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4, ssl=httpx2.create_ssl_context()),
            timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=self._stall_seconds),
            cookie_jar=aiohttp.DummyCookieJar(),
            proxy=self._proxy,
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()
        await self._sdk_client.close()

    async def stream_reply(
        self, request: bytes, reply: ModelReply, on_accepted: Callable[[], Awaitable[None]] | None = None
    ) -> None:
        """Fill in the reply, or raise ModelError. In both cases its usage is what is known to be billed."""
        try:
            async with asyncio.timeout(self._stall_seconds):  # The read timeout starts only after the upload.
                response = await self._session.post(self._url, data=request, headers=self._get_headers())
            reply.request_id = response.headers.get("request-id")
            async with response:
                if not 200 <= response.status < 300:
                    raise _classify_error(response.status, await _read_error(response), response.headers)
                if on_accepted:
                    await on_accepted()
                await _read_stream(response, reply)
        except _NETWORK_ERRORS as error:
            raise ModelError("connection", mask_secrets(f"{type(error).__name__}: {error}".rstrip(": "))) from None
        if reply.error:
            raise _classify_error(_STATUS_BY_ERROR_TYPE.get(str(reply.error.get("type")), 500), reply.error, {})
        if not (reply.is_complete and reply.stop_reason):
            raise ModelError("connection", "the stream ended before the reply did")

    def _get_headers(self) -> dict[str, str]:
        """The SDK supplies the current credentials. Sending through it too would add a fifth to the CPU of a turn."""
        return {
            name: value
            for name, value in self._sdk_client.default_headers.items()
            if isinstance(value, str) and not name.startswith("X-Stainless-")
        }


async def _read_error(response: aiohttp.ClientResponse) -> dict[str, Any]:
    """The `error` object of the body. A gateway may send any text instead."""
    text = (await response.read()).decode(errors="replace")
    with suppress(ValueError):
        match json.loads(text):
            case {"error": dict(error)}:
                return error
    return {"message": text.strip() or response.reason}


async def _read_stream(response: aiohttp.ClientResponse, reply: ModelReply) -> None:
    while not reply.is_complete and (chunk := await response.content.readany()):
        _feed_reply(reply, chunk)
    if not reply.is_complete:
        _feed_reply(reply, b"\n")
    if not response.content.is_eof():  # Only a response that is read to its end lets its connection be reused.
        with suppress(Exception):
            async with asyncio.timeout(1):
                await response.content.readany()


def _feed_reply(reply: ModelReply, chunk: bytes) -> None:
    try:
        reply.feed_chunk(chunk)
    except ValueError as error:
        raise ModelError("connection", f"the stream is garbled ({type(error).__name__})") from None
    except (LookupError, TypeError, AttributeError) as error:
        raise ModelError(
            "malformed", f"the stream has an event of an unexpected shape ({type(error).__name__})"
        ) from error


def _classify_error(status: int, error: dict[str, Any], headers: Mapping[str, str]) -> ModelError:
    message = str(error.get("message") or "")
    details = error["details"] if isinstance(error.get("details"), dict) else {}
    code, paths = str(details.get("error_code", "")), details.get("paths")
    type_status = _STATUS_BY_ERROR_TYPE.get(str(error.get("type")))
    effective_status = (
        type_status if type_status in (401, 402, 429, 529) else status
    )  # A gateway may change the status, but not the type.
    cause: ModelErrorCause
    if effective_status == 402 or code.endswith("spend_limit_reached") or message.startswith(_SPEND_CAP_MESSAGES):
        cause = "spend_cap"
    elif type_status in (403, 404) and _REQUEST_CONTENT_ERROR.search(f"{code} {message}"):
        cause = "rejected"
    elif effective_status in (401, 403) or (effective_status == 400 and _is_account_error(code, message)):
        cause = "refused_key"
    elif effective_status == 404:
        cause = "model_not_found"
    elif headers.get("x-should-retry") == "false":
        cause = "rejected"
    elif effective_status == 429:
        cause = "rate_limit"
    elif effective_status == 529:
        cause = "overloaded"
    elif status >= 500 or status in (408, 409) or headers.get("x-should-retry") == "true":
        cause = "server"
    else:
        cause = "rejected"
    text = mask_secrets(f"{status} {error.get('type') or 'error'}: {message}")
    return ModelError(
        cause,
        text[:1000],
        _parse_retry_after(headers),
        effective_status,
        code,
        [*map(str, paths)] if isinstance(paths, list) else [],
    )


def _is_account_error(code: str, message: str) -> bool:
    is_account_message = _ACCOUNT_ERROR_MESSAGE.search(message) and not _REQUEST_FIELD_PATH.search(message)
    return bool(_ACCOUNT_ERROR_CODE.search(code) or is_account_message)


def _parse_retry_after(headers: Mapping[str, str]) -> float | None:
    for name, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            if 0 <= (seconds := float(headers[name]) / per_second) < math.inf:
                return min(seconds, 86_400)
    return None
