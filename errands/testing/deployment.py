"""An Errands deployment of real processes, Postgres and Redis, in which only the model is scripted."""

import asyncio
import os
import subprocess
import uuid
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Self

from errands.client import Client
from errands.domain.types import ACTIVE_STATES, Role
from errands.local.servers import Postgres, Redis
from errands.schemas.responses import Run
from errands.store.database import Database, Row
from errands.store.keys import ApiKey, create_key
from errands.testing.process import Process, Server, allocate_port, wait_until


class Deployment:
    """A dedicated database, an API and workers. Concurrent deployments need separate Redis servers.

    A script that creates one outside pytest needs `if __name__ == "__main__"`, as for `multiprocessing`.

    Args:
        config: The path of an errands.toml.
        directory: The directory for log files and ERRANDS_HOME.
        workers: The number of workers to start.
        env: Additional environment variables for every process.
    """

    def __init__(
        self,
        config: Path,
        model_url: str,
        postgres: Postgres,
        redis: Redis,
        directory: Path,
        *,
        workers: int = 1,
        env: Mapping[str, str] | None = None,
    ) -> None:
        self.postgres, self.redis, self.directory, self._initial_worker_count = postgres, redis, directory, workers
        self._database_name, self.port = f"errands_{uuid.uuid4().hex}", allocate_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.database_url = f"{postgres.url.rpartition('/')[0]}/{self._database_name}"
        self.env = {
            **{name: value for name, value in os.environ.items() if not name.startswith(("ANTHROPIC_", "ERRANDS_"))},
            "ERRANDS_DATABASE_URL": self.database_url,
            "ERRANDS_REDIS_URL": redis.url,
            "ERRANDS_URL": self.url,
            "ERRANDS_CONFIG": str(Path(config).resolve()),
            "ERRANDS_HOME": str(directory / "home"),
            "ANTHROPIC_BASE_URL": model_url,
            "ANTHROPIC_API_KEY": "key-for-the-scripted-model",
            **(env or {}),
        }
        self.workers: list[Server] = []
        self._processes: list[Server] = []

    def __enter__(self) -> Self:
        run_with_database(
            self.postgres.url, lambda database: database.fetch_rows(f"CREATE DATABASE {self._database_name}")
        )
        run_with_database(self.database_url, resolve_name("errands.migrations:migrate"))
        self.env["ERRANDS_API_KEY"] = self.create_key("operator", name="operator")
        self.client = Client(self.url, self.env["ERRANDS_API_KEY"])
        try:
            self.api = self.start_process("api", "--port", str(self.port))
            self.workers = [self.start_process("worker") for _ in range(self._initial_worker_count)]
            for process in self._processes:
                process.wait_until_ready()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.client.close()
        for process in self._processes:
            process.kill()

    def start_process(self, *arguments: str, **env: str) -> Server:
        """Start `errands ARGUMENTS` without waiting until it is ready."""
        log_path = self.directory / f"{arguments[0]}-{self._database_name[-6:]}-{len(self._processes)}.log"
        self._processes.append(Server(arguments, self.env | env, log_path))
        return self._processes[-1]

    def start_api(self) -> Server:
        """Start an API process on the same port, to replace one that has exited."""
        self.api = self.start_process("api", "--port", str(self.port))
        return self.api.wait_until_ready()

    def start_worker(self, *options: str, **env: str) -> Server:
        self.workers.append(self.start_process("worker", *options, **env))
        return self.workers[-1].wait_until_ready()

    def create_key(
        self, role: Role, tenant: str | None = None, agents: Sequence[str] = (), name: str | None = None
    ) -> str:
        key = ApiKey(name or f"{role}-{uuid.uuid4().hex[:6]}", role, tenant, agents)
        return str(run_with_database(self.database_url, lambda database: create_key(database, key)))

    def run_command(self, *arguments: str, input: str = "", **env: str) -> subprocess.CompletedProcess[str]:
        """Run `errands ARGUMENTS` and wait for it to exit."""
        stdin, *output_paths = stdio_paths = [
            self.directory / f"{uuid.uuid4().hex}.{name}" for name in ("in", "out", "err")
        ]
        stdin.write_text(input)
        process = Process(arguments, self.env | env, *stdio_paths)
        try:
            exit_code = process.wait(120)
        finally:
            process.kill()
        return subprocess.CompletedProcess(arguments, exit_code, *(path.read_text() for path in output_paths))

    def execute_sql(self, statement: str, **parameters: Any) -> list[Row]:
        return list(run_with_database(self.database_url, lambda database: database.fetch_rows(statement, **parameters)))

    def run(self, goal: str, **options: Any) -> Run:
        return self.wait_until_settled(self.client.submit(goal, **options))

    def wait_until_settled(self, run: Run | str) -> Run:
        """Return the run once it has succeeded, is dead, is cancelled or is waiting for an approval."""
        return wait_until(
            lambda: latest if (latest := self.client.get(run, wait=5)).state not in ACTIVE_STATES else None
        )


def run_with_database(url: str, operation: Callable[[Database], Any]) -> Any:
    async def connect_and_run() -> Any:
        async with Database(url, timeout=None) as database:
            return await operation(database)

    with ThreadPoolExecutor(1) as executor:  # The calling thread may already be running an event loop.
        return executor.submit(asyncio.run, connect_and_run()).result()
