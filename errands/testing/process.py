"""`errands` commands as real processes. Each is forked from a fork server that preloads the slow imports."""

import json
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import httpx2
from prometheus_client.parser import text_string_to_metric_families

from errands import cli

_forkserver = multiprocessing.get_context("forkserver")
# A preloaded module must not start a thread, register a metric or read the environment on import.
_forkserver.set_forkserver_preload(
    [
        __name__,
        "errands.providers.messages_client",
        "errands.api.app",
        "errands.cli.local",
        "celery.worker",
        "kombu.transport.redis",
    ]
)
_exit_code_lock = threading.Lock()  # Only one thread may read an exit code, and starting a process reads them all.
_port_reservations: list[socket.socket] = []


def wait_until[T](condition: Callable[[], T | None], seconds: float = 60) -> T:
    """Poll `condition` and return its first truthy result. Raise TimeoutError after `seconds`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"The condition was still false after the timeout of {seconds:g} s.")
        time.sleep(0.02)
    return value


def allocate_port() -> int:
    """Return a free TCP port below the ephemeral port range.

    The UDP port with the same number stays bound for the next 100 calls, so that no other test process allocates the
    TCP port before a server has bound it.
    """
    _port_reservations.append(reservation := socket.socket(type=socket.SOCK_DGRAM))
    if len(_port_reservations) > 100:
        _port_reservations.pop(0).close()
    while True:
        with suppress(OSError), socket.create_server(("127.0.0.1", port := 10_000 + uuid.uuid4().int % 10_000)):
            reservation.bind(("127.0.0.1", port))
            return port


class Process:
    def __init__(self, arguments: Sequence[str], env: Mapping[str, str], *stdio_paths: Path) -> None:
        self._child = _forkserver.Process(target=_run_cli, args=(arguments, dict(env), stdio_paths))
        with _exit_code_lock:
            self._child.start()
        self.pid = self._child.pid or 0

    def poll(self) -> int | None:
        """Return the exit code, or None if the process is running."""
        with _exit_code_lock:
            return self._child.exitcode

    def wait(self, seconds: float = 60) -> int:
        wait_until(lambda: self.poll() is not None, seconds)
        return self.poll() or 0

    def send_signal(self, signal_number: int) -> None:
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal_number)

    def terminate(self) -> None:
        self.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        """Send SIGKILL to the process and its process group, which includes its child processes."""
        if self.poll() is None:
            self.send_signal(signal.SIGKILL)
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            self.wait()


class Server(Process):
    """An API or worker process."""

    def __init__(self, arguments: Sequence[str], env: Mapping[str, str], log: Path) -> None:
        self.arguments, self.log, self.metrics_port = tuple(arguments), log, allocate_port()
        log.touch()
        super().__init__([*arguments, "--metrics-port", str(self.metrics_port)], env, Path(os.devnull), log, log)

    def wait_until_ready(self) -> Self:
        wait_until(lambda: self.poll() is not None or b' ready"' in self.log.read_bytes())
        if self.poll() is not None:
            raise RuntimeError(
                f"`errands {self.arguments[0]}` exited with code {self.poll()} during startup:\n{self.log.read_text()}"
            )
        return self

    def read_logs(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self.log.read_bytes().split(b"\n")[:-1] if line.startswith(b"{")]

    def get_metric(self, name: str, **labels: str) -> float:
        """Return the sum of the series of metric `name` that match `labels`."""
        response = httpx2.get(
            f"http://127.0.0.1:{self.metrics_port}/metrics", trust_env=False, verify=False, timeout=30
        )
        samples = [*family.samples for family in text_string_to_metric_families(response.text)]
        if not (
            values := [
                sample.value for sample in samples if sample.name == name and labels.items() <= sample.labels.items()
            ]
        ):
            raise LookupError(f"No series of {name} matches labels={labels}.")
        return sum(values)


def _run_cli(arguments: Sequence[str], env: Mapping[str, str], stdio_paths: Sequence[Path]) -> None:
    os.setpgrp()
    for descriptor, path in enumerate(stdio_paths):
        with path.open("ab" if descriptor else "rb") as file:
            os.dup2(file.fileno(), descriptor)
    sys.stdin = os.fdopen(0, closefd=False)  # multiprocessing replaced sys.stdin with /dev/null.
    os.environ.clear()
    os.environ.update(env)
    sys.path[:0] = filter(None, env.get("PYTHONPATH", "").split(os.pathsep))
    sys.argv = ["errands", *arguments]
    cli.main()
