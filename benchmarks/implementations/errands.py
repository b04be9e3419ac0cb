"""A complete Errands deployment: an API and a worker, with submission over HTTP, logging and metrics."""

import asyncio
import sysconfig
import time
from asyncio.subprocess import Process
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import httpx2
from prometheus_client.parser import text_string_to_metric_families

import errands
from benchmarks.implementations.startup import Implementation
from benchmarks.processes import Launcher
from benchmarks.workloads import MODEL, SYSTEM_PROMPT
from errands.testing.process import allocate_port

COMMAND = str(Path(sysconfig.get_path("scripts"), "errands"))
CONFIG = f"""
[agents.default]
model = "{MODEL}"
system = "{SYSTEM_PROMPT}"
tools = ["benchmarks.implementations.tools:lookup"]
max_turns = 1000
max_cost_usd = 10000
"""
PAGE_SIZE = 1000


@dataclass(frozen=True)
class _Submitter:
    client: errands.AsyncClient
    http: httpx2.AsyncClient
    metrics_url: str

    async def run_goals(self, goals: list[str]) -> list[str | None]:
        if len(goals) == 1:
            run = await self.client.submit(goals[0])
            return [(await self.client.wait(run.id)).answer]
        runs = []
        for offset in range(0, len(goals), PAGE_SIZE):
            runs += await self.client.submit_many([{"goal": goal} for goal in goals[offset : offset + PAGE_SIZE]])
        await self.client.wait(runs[-1].id)
        while any(group.state in ("queued", "running") for group in await self.client.summary(by=["state"])):
            await asyncio.sleep(0.05)
        answers = await self._fetch_latest_answers(len(runs))
        return [answers[run.id] for run in runs]

    async def get_takeover_count(self) -> int:
        families = text_string_to_metric_families((await self.http.get(self.metrics_url)).text)
        samples = [*family.samples for family in families]
        (total,) = (sample.value for sample in samples if sample.name == "errands_takeovers_total")
        return int(total)

    async def _fetch_latest_answers(self, run_count: int) -> dict[str, str | None]:
        """Return the answers of the latest `run_count` runs, by run id."""
        answers: dict[str, str | None] = {}
        query = {"limit": min(run_count, PAGE_SIZE)}
        while len(answers) < run_count:
            page = (await self.http.get("/v1/runs", params=query)).raise_for_status().json()
            answers |= {run["id"]: run["answer"] for run in page["runs"]}
            query["cursor"] = page["next_cursor"]
        return answers


@asynccontextmanager
async def start_errands(launcher: Launcher, concurrency: int) -> AsyncIterator[Implementation]:
    config = launcher.directory / "errands.toml"
    config.write_text(CONFIG)
    launcher = replace(launcher, env=launcher.env | {"ERRANDS_CONFIG": str(config)})
    await _run_command(launcher, "migrate")
    key = await _run_command(launcher, "keys", "create", "bench", "--role", "operator")
    port, api_metrics_port, worker_metrics_port = (str(allocate_port()) for _ in range(3))
    url, headers = f"http://127.0.0.1:{port}", {"authorization": f"Bearer {key}"}
    async with (
        launcher.start(COMMAND, "api", "--port", port, "--metrics-port", api_metrics_port) as api,
        launcher.start(
            COMMAND, "worker", "--concurrency", str(concurrency), "--metrics-port", worker_metrics_port
        ) as worker,
        httpx2.AsyncClient(base_url=url, headers=headers, timeout=60, trust_env=False) as http,
        errands.AsyncClient(url, key) as client,
    ):
        await _wait_until_ready(launcher, http, [api, worker])
        submitter = _Submitter(client, http, f"http://127.0.0.1:{worker_metrics_port}/metrics")
        yield Implementation([worker.pid, api.pid], submitter.run_goals, submitter.get_takeover_count)


async def _run_command(launcher: Launcher, *arguments: str) -> str:
    async with launcher.start(COMMAND, *arguments, pipe_stdout=True) as process:
        output, _ = await process.communicate()
    if process.returncode:
        raise launcher.build_error(f"`errands {arguments[0]}` exited with code {process.returncode}")
    return output.decode().strip()


async def _wait_until_ready(launcher: Launcher, http: httpx2.AsyncClient, processes: list[Process]) -> None:
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline and all(process.returncode is None for process in processes):
        with suppress(httpx2.TransportError):
            if (await http.get("/readyz")).is_success and (await http.get("/v1/status")).json().get("workers"):
                return
        await asyncio.sleep(0.1)
    raise launcher.build_error("The API or the worker exited, or was not ready within 60 s")
