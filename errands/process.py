"""Process setup that the API and the worker share: resource limits, signals, listeners and readiness."""

import asyncio
import json
import os
import resource
import signal
import socket
import sys
import threading
from contextlib import suppress

from prometheus_client import start_http_server

from errands.config.settings import Settings
from errands.errors import ConfigError


def prepare_process() -> None:
    with suppress(ValueError, OSError):  # Each run and each waiting client has a socket.
        hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (2**16 if hard_limit == resource.RLIM_INFINITY else hard_limit, hard_limit)
        )
    if Settings().has_parent_socket:
        # This process starts before Postgres and Redis, so the parent sends their URLs on stdin.
        os.environ.update(json.loads(sys.stdin.readline() or sys.exit()))
        threading.Thread(target=_exit_with_parent, daemon=True).start()


def report_ready() -> None:
    if Settings().has_parent_socket:
        os.write(0, b".")


def install_shutdown_handlers() -> asyncio.Event:
    shutdown_requested = asyncio.Event()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(signal_number, shutdown_requested.set)
    return shutdown_requested


def create_listener(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=4096
        )
    except (OSError, OverflowError) as error:
        raise ConfigError(f"cannot listen on {host}:{port}: {error}") from None


def serve_metrics(host: str, port: int) -> None:
    try:
        start_http_server(port, host)
    except (OSError, OverflowError) as error:
        raise ConfigError(f"cannot serve metrics on {host}:{port}: {error}") from None


def _exit_with_parent() -> None:
    with suppress(OSError):
        os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)
    threading.Event().wait(3)  # Postgres and Redis are also stopping, so a longer wait would save nothing.
    os._exit(1)
