"""A worker subprocess owned by a command."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from typing import Self

import structlog

from errands.errors import ErrandsError


class WorkerProcess:
    """The worker exits when its socket to this process closes, even if this process is killed."""

    def __init__(self, *options: str, log_level: str) -> None:
        self._command = [sys.executable, "-Pm", "errands", "worker", *options]
        self._env = {"ERRANDS_LOG_LEVEL": log_level, **os.environ, "ERRANDS_PARENT_SOCKET": "1"}
        self._spawn_process()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._process.terminate()
            self._process.wait(4)
        except subprocess.TimeoutExpired:
            print("Waiting for unsafe calls to finish. Ctrl-C leaves their outcomes unknown.", file=sys.stderr)
            self._process.wait()
        finally:
            self._kill_process_group()

    def wait_until_ready(self) -> None:
        """Send the store URLs to the worker. It replies "." when ready, or "!" and an error message."""
        store_urls = {name: os.environ.get(name, "") for name in ("ERRANDS_DATABASE_URL", "ERRANDS_REDIS_URL")}
        status_byte = b""
        with suppress(ConnectionError):
            self._parent_socket.sendall(json.dumps(store_urls).encode() + b"\n")
            status_byte = self._parent_socket.recv(1)
        if status_byte != b".":
            message = self._parent_socket.recv(2**16).decode(errors="replace") if status_byte else ""
            raise ErrandsError(message or f"the worker exited during startup with status {self._process.wait()}")

    def restart_if_exited(self) -> None:
        """Without a restart, a run that crashed the worker would never be recovered or become a dead letter."""
        if (status := self._process.poll()) is not None:
            structlog.get_logger().error("the worker exited unexpectedly; restarting it", status=status)
            self._kill_process_group()
            self._spawn_process()
            self.wait_until_ready()

    def _spawn_process(self) -> None:
        self._parent_socket, child_socket = socket.socketpair()
        with child_socket:
            self._process = subprocess.Popen(
                self._command,
                stdin=child_socket.fileno(),
                stdout=sys.stderr,  # Stdout is reserved for the run's answer.
                env=self._env,
                start_new_session=True,
            )

    def _kill_process_group(self) -> None:
        """Kill the worker and the subprocesses of its tools."""
        with self._parent_socket, suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
