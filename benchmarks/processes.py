"""Process startup and CPU accounting."""

import asyncio
import os
import signal
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parent.parent


class BenchmarkError(Exception):
    """An implementation crashed, timed out or returned an incorrect result."""


@dataclass(frozen=True)
class Launcher:
    directory: Path
    env: dict[str, str]

    @asynccontextmanager
    async def start(self, *arguments: str, pipe_stdout: bool = False) -> AsyncIterator[Process]:
        """Run Python with `arguments`, and kill its process group when the context exits."""
        # Inherit few variables: a real API key, a proxy or a tracing setting would send requests elsewhere.
        inherited_env = {name: os.environ[name] for name in ("PATH", "HOME", "LANG") if name in os.environ}
        with open(self.directory / "log", "ab") as log:
            process = await asyncio.create_subprocess_exec(
                sys.executable,
                *arguments,
                stdin=PIPE,
                stdout=PIPE if pipe_stdout else log,
                stderr=log,
                cwd=self.directory,
                env=inherited_env | {"PYTHONPATH": str(ROOT)} | self.env,
                start_new_session=True,
                limit=2**24,
            )
        try:
            yield process
        finally:
            if process.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            await process.wait()

    async def read_line(self, process: Process) -> str:
        assert process.stdout
        if line := await process.stdout.readline():
            return line.decode().strip()
        raise self.build_error(f"Process {process.pid} closed its stdout unexpectedly")

    def build_error(self, message: str) -> BenchmarkError:
        log_tail = (self.directory / "log").read_text(errors="replace").splitlines()[-30:]
        return BenchmarkError("\n".join([f"{message}. Last lines of the log:", *(line[:300] for line in log_tail)]))


def get_cpu_seconds(pids: list[int]) -> float:
    """Return the total CPU time of `pids` and their descendants, including those that have exited."""
    while True:
        processes = [
            process for root in map(psutil.Process, pids) for process in (root, *root.children(recursive=True))
        ]
        # The CPU time of a child that exits during the read is added to its parent's, so read all processes again.
        with suppress(psutil.NoSuchProcess):
            times = [process.cpu_times() for process in processes]
            return sum(entry.user + entry.system + entry.children_user + entry.children_system for entry in times)


def list_children(pid: int) -> list[psutil.Process]:
    """Return all descendants of `pid`, or an empty list if it has exited."""
    try:
        return psutil.Process(pid).children(recursive=True)
    except psutil.NoSuchProcess:
        return []


def signal_processes(processes: Iterable[psutil.Process], signal_number: int) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signal_number)


def is_alive(process: psutil.Process) -> bool:
    """A zombie counts as exited, because a container's init process may never reap orphans."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
