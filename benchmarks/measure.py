"""Measurement of one implementation on one workload."""

import asyncio
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import asyncpg
import httpx2
import psutil

from benchmarks.implementations.startup import Implementation, Starter
from benchmarks.model_script import compute_expected_answer
from benchmarks.processes import Launcher, get_cpu_seconds
from benchmarks.workloads import Workload
from errands.local.servers import Postgres, Redis

_STORAGE_QUERY = """
    SELECT coalesce(sum(pg_total_relation_size(oid)), 0)::bigint FROM pg_class
    WHERE relkind IN ('r', 'm') AND relnamespace::regnamespace::text NOT IN ('pg_catalog', 'information_schema')
"""


@dataclass(frozen=True)
class Result:
    runs: int
    """Zero if the implementation exceeded the workload's timeout."""
    turns: int
    seconds: float
    implementation_cpu: float
    server_cpu: float
    model_cpu: float
    peak_memory: list[int]
    """The peak resident bytes of each of its processes."""
    storage_bytes: int
    takeovers: int | None

    @property
    def cpu_per_turn(self) -> float:
        return (self.implementation_cpu + self.server_cpu) / max(self.turns, 1)

    @property
    def turns_per_second(self) -> float:
        return self.turns / self.seconds

    @property
    def storage_per_run(self) -> float:
        return self.storage_bytes / self.runs


@dataclass(frozen=True)
class Servers:
    """Postgres, Redis and the scripted model, shared by all implementations."""

    directory: Path
    postgres: Postgres
    redis: Redis
    model_url: str
    model_pid: int

    @classmethod
    @asynccontextmanager
    async def start(cls) -> AsyncIterator[Self]:
        async with AsyncExitStack() as stack:
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="errands-bench-")))
            postgres = stack.enter_context(Postgres(directory / "postgres"))
            redis = stack.enter_context(Redis(directory / "redis"))
            launcher = Launcher(directory, {})
            command = "-m", "errands.testing", "benchmarks.model_script:script", "--lenient"
            model = await stack.enter_async_context(launcher.start(*command, pipe_stdout=True))
            yield cls(directory, postgres, redis, await launcher.read_line(model), model.pid)

    @asynccontextmanager
    async def reset_stores(self) -> AsyncIterator[Launcher]:
        """Empty the database and Redis, and yield a launcher that is configured for them."""
        env = {
            "ERRANDS_DATABASE_URL": self.postgres.url.removesuffix("postgres") + "bench",
            "ERRANDS_REDIS_URL": self.redis.url,
            "ANTHROPIC_BASE_URL": self.model_url,
            "ANTHROPIC_API_KEY": "scripted-model-key",
        }
        await _fetch_value(self.postgres.url, "DROP DATABASE IF EXISTS bench WITH (FORCE)")
        await _fetch_value(self.postgres.url, "CREATE DATABASE bench")
        self.redis.stop()
        self.redis.start()
        with tempfile.TemporaryDirectory(dir=self.directory) as directory:
            yield Launcher(Path(directory), env)

    async def get_request_count(self) -> int:
        async with httpx2.AsyncClient(trust_env=False, timeout=60) as http:
            return int((await http.get(f"{self.model_url}/stats")).json()["admitted"])


@dataclass
class _LoadGenerator:
    """Submits goals and waits for their answers, while sampling memory."""

    implementation: Implementation
    launcher: Launcher
    answers: dict[str, str | None] = field(default_factory=dict)
    peak_memory: dict[int, int] = field(default_factory=dict)

    async def run_workload(self, workload: Workload, min_seconds: float) -> bool:
        """Return whether the workload finished within `workload.timeout`."""
        submit_task = asyncio.create_task(self._submit_batches(workload, min_seconds))
        deadline = time.monotonic() + workload.timeout
        try:
            while not submit_task.done() and time.monotonic() < deadline:
                await asyncio.wait([submit_task], timeout=0.2)
                self._sample_memory()
            if submit_task.done():
                submit_task.result()
            return submit_task.done()
        finally:
            submit_task.cancel()

    def check_answers(self) -> None:
        for goal, answer in self.answers.items():
            if answer != compute_expected_answer(goal):
                raise self.launcher.build_error(
                    f"Goal {goal!r} returned {answer!r}, expected {compute_expected_answer(goal)!r}"
                )

    async def _submit_batches(self, workload: Workload, min_seconds: float) -> None:
        deadline = time.monotonic() + min_seconds
        while not self.answers or time.monotonic() < deadline:
            goals = workload.build_goals(start_index=len(self.answers))
            self.answers.update(zip(goals, await self.implementation.run_goals(goals), strict=True))

    def _sample_memory(self) -> None:
        for pid in self.implementation.pids:
            if not psutil.pid_exists(pid):
                raise self.launcher.build_error(f"Process {pid} exited unexpectedly")
            self.peak_memory[pid] = max(self.peak_memory.get(pid, 0), psutil.Process(pid).memory_info().rss)


async def measure_workload(servers: Servers, start: Starter, workload: Workload) -> Result:
    async with servers.reset_stores() as launcher, start(launcher, workload.concurrency) as implementation:
        warm_up, load = _LoadGenerator(implementation, launcher), _LoadGenerator(implementation, launcher)
        if not await warm_up.run_workload(workload.build_warm_up(), min_seconds=0):
            raise launcher.build_error("The warm-up timed out")
        warm_up.check_answers()
        database_url = launcher.env["ERRANDS_DATABASE_URL"]
        # Otherwise flushing the previous implementation's writes could be counted in this one's CPU time.
        await _fetch_value(database_url, "CHECKPOINT")
        storage_bytes, initial_request_count = (
            await _fetch_value(database_url, _STORAGE_QUERY),
            await servers.get_request_count(),
        )
        pid_groups = implementation.pids, [servers.postgres.pid, servers.redis.pid], [servers.model_pid]

        cpu_before, started_at = [get_cpu_seconds(pids) for pids in pid_groups], time.monotonic()
        finished = await load.run_workload(workload, workload.min_seconds)
        seconds, cpu_after = time.monotonic() - started_at, [get_cpu_seconds(pids) for pids in pid_groups]

        turns, runs = await servers.get_request_count() - initial_request_count, len(load.answers) if finished else 0
        takeovers = await implementation.get_takeover_count() if implementation.get_takeover_count else None
        load.check_answers()
        # A takeover repeats requests. The table reports takeovers, and repeated requests do not count as turns.
        if finished and turns != runs * workload.turns and not takeovers:
            raise launcher.build_error(f"The model received {turns} requests, expected {runs * workload.turns}")
        implementation_cpu, server_cpu, model_cpu = (
            final - initial for initial, final in zip(cpu_before, cpu_after, strict=True)
        )
        return Result(
            runs=runs,
            turns=runs * workload.turns,
            seconds=seconds,
            implementation_cpu=implementation_cpu,
            server_cpu=server_cpu,
            model_cpu=model_cpu,
            peak_memory=list(load.peak_memory.values()),
            storage_bytes=await _fetch_value(database_url, _STORAGE_QUERY) - storage_bytes,
            takeovers=takeovers,
        )


async def _fetch_value(url: str, statement: str) -> int:
    connection = await asyncpg.connect(url)
    try:
        return await connection.fetchval(statement) or 0
    finally:
        await connection.close()
