"""The scripted Messages API's server."""

import asyncio
import inspect
import math
import resource
import socket
import time
import traceback
from collections import Counter
from concurrent.futures import Future
from contextlib import suppress
from secrets import token_hex
from threading import Thread
from typing import Self

import uvloop
from aiohttp import web
from pydantic_core import from_json

from errands.testing import rules, wire
from errands.testing.rules import History, InvalidRequestError
from errands.testing.script import Error, Reply, Request, Script
from errands.testing.token_bucket import TokenBucket

_BACKLOG = 65_535
_BILLED_USAGE_FIELDS = ("input_tokens", "cache_creation_input_tokens", "output_tokens")


class ScriptedModel:
    """The Messages API on loopback: it rejects invalid requests as the real API does, and a script answers valid ones.

    It serves from one background thread, so a script that waits must be async, or it blocks every request.

    Args:
        script: If None, every reply is "Done."
        requests_per_second: Requests above this rate get a 429. Both rates and `script` may be reassigned at any time.
        tokens_per_second: The rate limit on input plus output tokens. Cache reads are not counted.
        max_request_bytes: A larger request body gets a 413. It may be reassigned too.
        keep: Whether to record each request in `requests`.
        strict: Whether to validate requests and sign thinking blocks, which doubles CPU time on a long history.
        port: The TCP port. With 0, a free port is chosen.
    """

    def __init__(
        self,
        script: Script | None = None,
        *,
        requests_per_second: float | None = None,
        tokens_per_second: float | None = None,
        max_request_bytes: int = 32_000_000,
        keep: bool = True,
        strict: bool = True,
        port: int = 0,
    ) -> None:
        self.script = script
        self.requests_per_second = requests_per_second
        self.tokens_per_second = tokens_per_second
        self.max_request_bytes = max_request_bytes
        self.keep = keep
        self.strict = strict
        self.port = port
        self.requests: list[Request] = []
        """Every request that could be parsed, whether it was admitted, rate-limited or rejected."""
        self.refused: list[str] = []
        """The error message of each invalid request, and the traceback of each exception in the script."""
        self.admitted = 0
        self.limited = 0
        self.tokens = 0
        """The total tokens of all replies, counted as for `tokens_per_second`."""
        self._attempts: Counter[int] = Counter()
        self._pause_fingerprints: set[str] = set()
        self._request_bucket = TokenBucket("requests")
        self._token_bucket = TokenBucket("tokens")
        self._server_handle: tuple[Thread, Future[None]] | None = None

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def start(self) -> None:
        """Start listening. After `stop`, the same port is reused."""
        if self._server_handle:
            return
        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, min(hard_limit, _BACKLOG)), hard_limit))
        listener = socket.create_server(("127.0.0.1", self.port), backlog=_BACKLOG)
        self.port = listener.getsockname()[1]
        stop_requested: Future[None] = Future()
        thread = Thread(
            target=lambda: uvloop.run(self._serve_requests(listener, stop_requested)), name="model", daemon=True
        )
        thread.start()
        self._server_handle = thread, stop_requested

    def stop(self) -> None:
        """Abort every connection and stop listening."""
        if self._server_handle:
            (thread, stop_requested), self._server_handle = self._server_handle, None
            stop_requested.set_result(None)
            thread.join()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    async def _serve_requests(self, listener: socket.socket, stop_requested: Future[None]) -> None:
        app = web.Application()
        app.add_routes([web.post("/v1/messages", self._handle_messages), web.get("/stats", self._handle_stats)])
        # Handler cancellation ends stalled streams. aiohttp treats shutdown_timeout=0 as no timeout.
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.001)
        await runner.setup()
        await web.SockSite(runner, listener, backlog=_BACKLOG).start()
        await asyncio.wrap_future(stop_requested)
        assert runner.server
        for connection in runner.server.connections:
            if connection.transport:
                connection.transport.abort()
        await runner.cleanup()

    async def _handle_stats(self, _: web.Request) -> web.Response:
        return web.json_response({name: getattr(self, name) for name in ("admitted", "limited", "refused", "tokens")})

    async def _handle_messages(self, http_request: web.Request) -> web.StreamResponse:
        headers = {"request-id": f"req_{token_hex(12)}"}
        try:
            request, history, input_tokens = await self._parse_request(http_request)
        except InvalidRequestError as rejection:
            return self._reject_request(rejection.error, headers)
        retry_after = self._admit_request(input_tokens)
        headers |= self._request_bucket.build_headers() | self._token_bucket.build_headers()
        if retry_after:
            error = Error(429, message="This request would exceed your rate limit", retry_after=retry_after)
            return _build_error_response(error, headers)
        try:
            reply = await self._run_script(request)
            if isinstance(reply, Error):
                self._token_bucket.level += input_tokens
                return _build_error_response(reply, headers)
            message = wire.build_message(reply, history, request.body["model"], input_tokens)
            before_delay, after_delay = (
                wire.format_stream(message, reply) if request.body.get("stream") else ("", wire.encode_json(message))
            )
            billed_tokens = sum(message["usage"].get(name) or 0 for name in _BILLED_USAGE_FIELDS)
        except Exception:
            return self._reject_request(Error(400, message=f"The script failed:\n{traceback.format_exc()}"), headers)
        self.tokens += billed_tokens
        self._token_bucket.level -= billed_tokens - input_tokens
        if history and reply.stop_reason == "pause_turn":
            self._pause_fingerprints.add(history.fingerprint_paused_turn(message["content"]))
        if reply.fault == "overlap":
            del headers["request-id"]
        if before_delay:
            return await _send_reply(
                http_request, reply, before_delay, after_delay, headers | {"content-type": "text/event-stream"}
            )
        if reply.fault == "error":
            return _build_error_response(Error(529, message="Overloaded"), headers)
        if reply.fault not in (None, "overlap"):
            after_delay = after_delay[: len(after_delay) // 2]
        return await _send_reply(http_request, reply, "", after_delay, headers | {"content-type": "application/json"})

    async def _parse_request(self, http_request: web.Request) -> tuple[Request, History | None, int]:
        try:
            raw_body = await http_request.clone(client_max_size=self.max_request_bytes).read()
            # Unlike `json`, this parser rejects lone surrogates, as the API does.
            body = from_json(raw_body, allow_inf_nan=False)
        except web.HTTPRequestEntityTooLarge:
            raise InvalidRequestError(
                Error(413, message="Request exceeds the maximum allowed number of bytes")
            ) from None
        except ValueError as error:
            raise InvalidRequestError(
                f"The request body is not valid JSON, or holds a lone surrogate: {error}"
            ) from None
        try:
            request = Request(body, http_request.headers, time.monotonic())
            attempt_key = hash((request.goal, request.turn))
            request.attempt = self._attempts[attempt_key]
            self._attempts[attempt_key] += 1
            if self.keep:
                self.requests.append(request)
            return (
                request,
                rules.validate_request(request, self._pause_fingerprints) if self.strict else None,
                wire.estimate_tokens(len(raw_body)),
            )
        except KeyError as error:
            raise InvalidRequestError(f"{error.args[0]}: Field required") from None
        except (AttributeError, TypeError) as error:
            raise InvalidRequestError(f"A field has the wrong type: {error}") from None

    def _reject_request(self, error: Error, headers: dict[str, str]) -> web.Response:
        self.refused.append(error.message)
        return _build_error_response(error, headers)

    def _admit_request(self, input_tokens: int) -> int:
        """Debit both buckets and return 0, or debit neither and return the seconds until a retry."""
        self._request_bucket.refill(self.requests_per_second)
        self._token_bucket.refill(self.tokens_per_second)
        if retry_after := max(self._request_bucket.wait(1), self._token_bucket.wait(input_tokens)):
            self.limited += 1
        else:
            self.admitted += 1
            self._request_bucket.level -= 1
            self._token_bucket.level -= input_tokens
        return math.ceil(retry_after)

    async def _run_script(self, request: Request) -> Reply | Error:
        script = self.script or ["Done."]
        result = script(request) if callable(script) else script[min(request.turn, len(script) - 1)]
        if inspect.isawaitable(result):
            result = await result
        if not isinstance(result, Reply | Error | str):
            raise TypeError(f"A script must return a Reply, an Error or a str, not {result!r}")
        return Reply(result) if isinstance(result, str) else result


def _build_error_response(error: Error, headers: dict[str, str]) -> web.Response:
    if error.retry_after is not None:
        headers = headers | {"retry-after": str(error.retry_after)}
    headers = headers | dict(error.headers or {})
    return web.json_response(error.body | {"request_id": headers["request-id"]}, status=error.status, headers=headers)


async def _send_reply(
    http_request: web.Request, reply: Reply, before_delay: str, after_delay: str, headers: dict[str, str]
) -> web.StreamResponse:
    if not reply.delay and reply.fault not in ("drop", "stall", "pings"):
        return web.Response(body=(before_delay + after_delay).encode(), headers=headers)
    response = web.StreamResponse(headers=headers)
    with suppress(ConnectionError):
        await response.prepare(http_request)
        await response.write(before_delay.encode())
        await asyncio.sleep(reply.delay)
        await response.write(after_delay.encode())
        if reply.fault == "drop" and http_request.transport:
            http_request.transport.close()
        while reply.fault == "pings" and before_delay:
            await asyncio.sleep(0.1)
            await response.write(wire.PING_EVENT.encode())
        if reply.fault in ("stall", "pings"):
            await asyncio.Event().wait()
    return response
