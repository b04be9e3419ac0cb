"""Startup of implementations, and the handle through which the benchmark uses one."""

import json
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, replace

from benchmarks.processes import Launcher


@dataclass(frozen=True)
class Implementation:
    pids: list[int]
    """The processes whose CPU time and memory are measured."""
    run_goals: Callable[[list[str]], Awaitable[list[str | None]]]
    """Submit goals and wait for their answers."""
    get_takeover_count: Callable[[], Awaitable[int]] | None = None


Starter = Callable[[Launcher, int], AbstractAsyncContextManager[Implementation]]
"""The int argument is the number of concurrent runs."""


def make_peer_starter(module: str, *options: str) -> Starter:
    @asynccontextmanager
    async def start_peer(launcher: Launcher, concurrency: int) -> AsyncIterator[Implementation]:
        command = "-m", f"benchmarks.implementations.{module}", str(concurrency), *options
        async with launcher.start(*command, pipe_stdout=True) as process:

            async def run_goals(goals: list[str]) -> list[str | None]:
                assert process.stdin
                process.stdin.write(json.dumps(goals).encode() + b"\n")
                return list(json.loads(await launcher.read_line(process)))

            yield Implementation([process.pid], run_goals)

    return start_peer


@asynccontextmanager
async def start_celery(launcher: Launcher, concurrency: int) -> AsyncIterator[Implementation]:
    """Only the worker is measured: the other process only submits tasks and waits for results."""
    command = "-m", "celery", "--app=benchmarks.implementations.celery", "worker", f"--concurrency={concurrency}"
    options = "--pool=threads", "--without-gossip", "--without-mingle", "--without-heartbeat"
    async with (
        launcher.start(*command, *options) as worker,
        make_peer_starter("celery")(launcher, concurrency) as submitter,
    ):
        yield replace(submitter, pids=[worker.pid])
