"""Which exceptions of real client libraries mean that a request may have taken effect."""

import asyncio
import ftplib
import http.client
import imaplib
import smtplib
import socket
import struct
import subprocess
import threading
import urllib.request
from contextlib import ExitStack, suppress

import aiohttp
import anthropic
import asyncpg
import httpx2
import psycopg
import pytest
import redis
import requests

from errands import ToolError, UnknownOutcome
from errands.testing.process import allocate_port
from errands.toolkit.tool_errors import may_have_taken_effect

TIMEOUT = 0.3


async def post_with_aiohttp(port):
    timeout = aiohttp.ClientTimeout(sock_connect=TIMEOUT, sock_read=TIMEOUT)
    async with aiohttp.ClientSession(timeout=timeout) as session, session.post(f"http://127.0.0.1:{port}") as response:
        await response.read()


async def post_with_async_httpx(port):
    async with httpx2.AsyncClient(timeout=TIMEOUT, trust_env=False, verify=False) as client:
        await client.post(f"http://127.0.0.1:{port}")


def post_with_http_client(port):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=TIMEOUT)
    connection.request("POST", "/")
    connection.getresponse().read()


def post_with_sdk(port):
    with anthropic.Anthropic(
        api_key="test", base_url=f"http://127.0.0.1:{port}", max_retries=0, timeout=TIMEOUT
    ) as sdk:
        sdk.post("/", body={}, cast_to=object)


HTTP_CLIENTS = {
    "requests": lambda port: requests.post(f"http://127.0.0.1:{port}", timeout=TIMEOUT),
    "httpx": lambda port: httpx2.post(f"http://127.0.0.1:{port}", timeout=TIMEOUT, trust_env=False, verify=False),
    "async httpx": lambda port: asyncio.run(post_with_async_httpx(port)),
    "aiohttp": lambda port: asyncio.run(post_with_aiohttp(port)),
    "urllib": lambda port: urllib.request.urlopen(f"http://127.0.0.1:{port}", b"x", TIMEOUT).read(),
    "http.client": post_with_http_client,
    "sdk": post_with_sdk,
}
CLIENTS = HTTP_CLIENTS | {
    "redis": lambda port: redis.Redis("127.0.0.1", port, socket_timeout=TIMEOUT, retry=None).incr("n"),
    "ftplib": lambda port: ftplib.FTP().connect("127.0.0.1", port, TIMEOUT),
    "imaplib": lambda port: imaplib.IMAP4("127.0.0.1", port, TIMEOUT),
    "smtplib": lambda port: smtplib.SMTP("127.0.0.1", port, "localhost", TIMEOUT),
}


@pytest.fixture
def start_server():
    """Starts a server that reads a request and then fails in the given way. Returns its port."""
    with ExitStack() as sockets:

        def serve(listener, failure):
            connection = sockets.enter_context(listener.accept()[0])
            connection.settimeout(TIMEOUT / 3)
            with suppress(TimeoutError):
                while connection.recv(2**16):
                    pass
            if failure == "reset":
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            if failure in ("truncate", "gateway timeout"):
                status, length = ("200 OK", 100) if failure == "truncate" else ("504 Gateway Timeout", 2)
                connection.sendall(f"HTTP/1.1 {status}\r\nContent-Length: {length}\r\n\r\n{{}}".encode())
            if failure != "stall":
                connection.close()

        def start_server(failure):
            listener = sockets.enter_context(socket.create_server(("127.0.0.1", 0)))
            threading.Thread(target=serve, args=(listener, failure), daemon=True).start()
            return listener.getsockname()[1]

        yield start_server


def capture_exception(function, *arguments):
    with pytest.raises(Exception) as exception_info:
        function(*arguments)
    return exception_info.value


def with_cause(outer, cause):
    outer.__cause__ = cause
    return outer


@pytest.mark.parametrize("failure", ["stall", "close", "reset"])
@pytest.mark.parametrize("client", CLIENTS)
def test_lost_response_may_have_taken_effect(start_server, client, failure):
    error = capture_exception(CLIENTS[client], start_server(failure))
    assert may_have_taken_effect(error), repr(error)
    assert may_have_taken_effect(ExceptionGroup("tasks", [ValueError(), with_cause(RuntimeError(), error)]))
    assert not may_have_taken_effect(with_cause(ToolError("It was not sent."), error))


@pytest.mark.parametrize("client", HTTP_CLIENTS)
def test_truncated_response_may_have_taken_effect(start_server, client):
    assert may_have_taken_effect(capture_exception(CLIENTS[client], start_server("truncate")))


@pytest.mark.parametrize("client", ["requests", "httpx", "urllib", "sdk"])
def test_gateway_timeout_status_may_have_taken_effect(start_server, client):
    port = start_server("gateway timeout")
    assert may_have_taken_effect(capture_exception(lambda: CLIENTS[client](port).raise_for_status()))


@pytest.mark.parametrize("client", CLIENTS)
def test_refused_connection_has_not_taken_effect(client):
    assert not may_have_taken_effect(capture_exception(CLIENTS[client], allocate_port()))


@pytest.mark.parametrize("client", ["requests", "httpx", "async httpx", "aiohttp", "sdk"])
def test_connect_timeout_has_not_taken_effect(client):
    with (
        socket.create_server(("127.0.0.1", 0), backlog=0) as listener,
        socket.create_connection(listener.getsockname()),
    ):
        error = capture_exception(CLIENTS[client], listener.getsockname()[1])
    assert not may_have_taken_effect(error), repr(error)


@pytest.mark.parametrize("client", HTTP_CLIENTS)
def test_refused_retry_does_not_hide_the_timeout_of_the_first_attempt(start_server, client):
    def post_with_retry():
        try:
            CLIENTS[client](start_server("stall"))
        except Exception:
            CLIENTS[client](allocate_port())

    assert may_have_taken_effect(capture_exception(post_with_retry))


def execute_with_asyncpg(url, statement):
    async def execute():
        connection = await asyncpg.connect(url)
        try:
            await connection.execute(statement)
        finally:
            connection.terminate()

    asyncio.run(execute())


def execute_with_psycopg(url, statement):
    with psycopg.connect(url) as connection:
        connection.execute(statement)


@pytest.mark.parametrize("execute", [execute_with_psycopg, execute_with_asyncpg])
def test_terminated_database_connection_may_have_taken_effect(errands_postgres, execute):
    statement = "SELECT pg_terminate_backend(pg_backend_pid())"
    assert may_have_taken_effect(capture_exception(execute, errands_postgres.url, statement))


@pytest.mark.parametrize("execute", [execute_with_psycopg, execute_with_asyncpg])
def test_rejected_statement_has_not_taken_effect(errands_postgres, execute):
    assert not may_have_taken_effect(capture_exception(execute, errands_postgres.url, "SELECT * FROM missing_table"))


@pytest.mark.parametrize("execute", [execute_with_psycopg, execute_with_asyncpg])
def test_refused_database_connection_has_not_taken_effect(execute):
    assert not may_have_taken_effect(capture_exception(execute, f"postgresql://127.0.0.1:{allocate_port()}", ""))


def test_unrelated_exceptions_have_not_taken_effect():
    cyclic_error = with_cause(ValueError(), KeyError())
    cyclic_error.__cause__.__cause__ = cyclic_error
    assert not any(map(may_have_taken_effect, [KeyError("timeout"), FileNotFoundError(), cyclic_error]))


def test_unknown_outcome_subprocess_timeout_and_connection_error_may_have_taken_effect():
    wrapped_error = with_cause(RuntimeError(), UnknownOutcome())
    assert all(map(may_have_taken_effect, [wrapped_error, subprocess.TimeoutExpired("deploy", 1), ConnectionError()]))
