"""The client's HTTP transport: connection settings, retries, streaming and problem responses."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from typing import Any

import httpx2
lazy import tenacity

from errands.client.arguments import encode_body, omit_none
from errands.config.settings import Settings
from errands.domain.json_codec import parse_json
from errands.errors import ApiError, ConfigError, FieldError, Unavailable
lazy from errands.local import address

_ERROR_TYPES_BY_STATUS = {error_type.status: error_type for error_type in ApiError.__subclasses__()}
_ERROR_TYPES_BY_STATUS |= {502: Unavailable, 504: Unavailable}


class RequestNotSentError(Unavailable):
    """No connection was established, so even a non-idempotent request can be retried."""


class Transport:
    """The asynchronous transport. BlockingTransport overrides the methods that do I/O."""

    def __init__(self, url: str | None, api_key: str | None, retry_seconds: float) -> None:
        url, api_key = _resolve_endpoint(url, api_key)
        self._retry_seconds = retry_seconds
        self._http = self._create_http_client(
            base_url=f"{url}/v1",
            headers={"authorization": f"Bearer {api_key}", "content-type": "application/json"},
            timeout=httpx2.Timeout(120, connect=5),
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=100),
            verify=url.startswith("https"),  # Loading the CA certificates is slow.
            trust_env=httpx2.URL(url).host not in ("127.0.0.1", "localhost", "::1"),  # A proxy cannot reach loopback.
        )

    async def request(
        self, path: str, body: Any = None, *, idempotent: bool = True, deadline: float = math.inf, **query: Any
    ) -> httpx2.Response:
        """POST `body`, or GET if it is None. No retry starts after `deadline`, a `time.monotonic()` value."""
        retrying = self._build_retrying(Unavailable if idempotent else RequestNotSentError, deadline)
        return await retrying(self._request_once, path, body, query)

    async def stream_events(self, path: str, **query: Any) -> AsyncGenerator[httpx2.ServerSentEvent]:
        """Yield server-sent events until the connection is closed or lost. Only connecting is retried."""
        retrying = self._build_retrying(Unavailable)
        response: httpx2.Response = await retrying(self._request_once, path, None, query, stream=True)
        # A step with an attachment exceeds the default max_event_size.
        source = httpx2.EventSource(response, max_event_size=None)
        try:
            async with aclosing(self._iterate_events(source)) as events:
                async for event in events:
                    yield event
        except httpx2.SSEError as error:
            raise ApiError(f"the server is not an Errands API: {error}") from None
        except httpx2.TransportError:
            return

    async def stream_lines(self, path: str, **query: Any) -> AsyncGenerator[bytes]:
        """Yield complete lines. `Response.iter_lines` would also split at U+0085 and U+2028 inside JSON strings."""
        response = await self._request_once(path, None, query, stream=True)
        fragments: list[bytes] = []
        with self._translate_transport_errors():
            async with aclosing(self._iterate_bytes(response)) as chunks:
                async for chunk in chunks:
                    *lines, remainder = chunk.split(b"\n")
                    for line in lines:
                        yield b"".join([*fragments, line])
                        fragments = []
                    fragments.append(remainder)

    def _build_retrying(self, error_type: type[Unavailable], deadline: float = math.inf) -> tenacity.AsyncRetrying:
        def is_past_deadline(state: tenacity.RetryCallState) -> bool:
            # `stop_after_delay` would count the first attempt, which may be a long poll, against `retry_seconds`.
            nonlocal deadline
            if state.attempt_number == 1:
                deadline = min(deadline, time.monotonic() + self._retry_seconds)
            return time.monotonic() >= deadline

        return tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(error_type),
            wait=tenacity.wait_random_exponential(multiplier=0.1, min=0.05, max=2),
            stop=is_past_deadline,
            sleep=self.sleep,
            reraise=True,
        )

    async def _request_once(
        self, path: str, body: Any, query: dict[str, Any], *, stream: bool = False
    ) -> httpx2.Response:
        method, content = ("GET", None) if body is None else ("POST", encode_body(body))
        request = self._http.build_request(method, path, params=omit_none(query), content=content)
        with self._translate_transport_errors():
            response = await self._send_request(request, stream)
            if response.is_success:
                return response
            problem = b"".join([chunk async for chunk in self._iterate_bytes(response)])
        raise _parse_problem(response.status_code, problem)

    @contextmanager
    def _translate_transport_errors(self) -> Iterator[None]:
        try:
            yield
        except httpx2.TransportError as error:
            is_unsent = isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout)
            error_type = RequestNotSentError if is_unsent else Unavailable
            host = self._http.base_url.netloc.decode()
            raise error_type(f"the API at {host} cannot be reached: {error!r}") from None

    def _create_http_client(self, **options: Any) -> Any:
        return httpx2.AsyncClient(**options)

    async def _send_request(self, request: httpx2.Request, stream: bool) -> httpx2.Response:
        response: httpx2.Response = await self._http.send(request, stream=stream)
        return response

    async def _iterate_bytes(self, response: httpx2.Response) -> AsyncGenerator[bytes]:
        try:
            async for chunk in response.aiter_bytes():
                yield chunk
        finally:
            await response.aclose()

    async def _iterate_events(self, source: httpx2.EventSource) -> AsyncGenerator[httpx2.ServerSentEvent]:
        try:
            async for event in source:
                yield event
        finally:
            await source.response.aclose()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def close(self) -> None:
        await self._http.aclose()


class BlockingTransport(Transport):
    """Its coroutines never suspend, so a caller can run them to completion without an event loop."""

    def _create_http_client(self, **options: Any) -> Any:
        return httpx2.Client(**options)

    async def _send_request(self, request: httpx2.Request, stream: bool) -> httpx2.Response:
        response: httpx2.Response = self._http.send(request, stream=stream)
        return response

    async def _iterate_bytes(self, response: httpx2.Response) -> AsyncGenerator[bytes]:
        try:
            for chunk in response.iter_bytes():
                yield chunk
        finally:
            response.close()

    async def _iterate_events(self, source: httpx2.EventSource) -> AsyncGenerator[httpx2.ServerSentEvent]:
        try:
            for event in source:
                yield event
        finally:
            source.response.close()

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def close(self) -> None:
        self._http.close()


def _resolve_endpoint(url: str | None, api_key: str | None) -> tuple[str, str]:
    """Return the validated URL and key, from the arguments, else the environment, else `errands dev`."""
    url = url or Settings().api_url
    api_key = api_key.strip() if api_key else Settings().api_key
    dev_address = address.find_dev_address() if not (url and api_key) else None
    if not (url := url or (dev_address and dev_address.url)):
        raise ConfigError("no API URL is configured: set ERRANDS_URL, or start a local API with `errands dev`")
    if not url.startswith(("http://", "https://")):
        raise ConfigError("the API URL (ERRANDS_URL) must start with http:// or https://")
    try:
        httpx2.URL(url)
    except httpx2.InvalidURL as error:
        raise ConfigError(f"the API URL (ERRANDS_URL) is invalid: {error}") from None
    url = url.rstrip("/")
    if not (api_key := api_key or (dev_address.key if dev_address and dev_address.url == url else None)):
        raise ConfigError("no API key is configured: set ERRANDS_API_KEY; `errands keys create` creates one")
    if not (api_key.isascii() and api_key.isprintable()):
        raise ConfigError("the API key (ERRANDS_API_KEY) must contain only printable ASCII characters")
    return url, api_key


def _parse_problem(status: int, body: bytes) -> ApiError:
    error_type = _ERROR_TYPES_BY_STATUS.get(status, ApiError)
    try:
        problem = parse_json(body)
        detail = str(problem["detail"])
        field_errors = [FieldError(tuple(item["loc"]), item["message"]) for item in problem.get("errors", ())]
        error = error_type(detail, code=problem.get("code"), errors=field_errors)
    except ValueError, LookupError, TypeError:
        error = error_type(f"the server returned status {status} with a body that is not an Errands problem response")
    error.status = status
    return error
