"""Measure the features that the peer comparison does not cover. Arguments select measurements by name."""

import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import psutil

from benchmarks import workloads
from benchmarks.deployment import run_measurements
from benchmarks.processes import get_cpu_seconds
from errands import tool
from errands.testing import Reply, Request, call
from errands.testing.deployment import Deployment
from errands.testing.process import wait_until

CONFIG = """
[agents.default]
tools = ["benchmarks.features:async_lookup", "benchmarks.features:sync_lookup", "benchmarks.features:unsafe_lookup"]
max_turns = 1000
max_cost_usd = 10000
[agents.unserved]
"""
async_lookup = tool(workloads.lookup, name="async", idempotent=True)
sync_lookup = tool(workloads.build_record, name="sync", idempotent=True)
unsafe_lookup = tool(workloads.build_record, name="unsafe")


def script(request: Request) -> Reply:
    """A goal has five fields: run number, turn count, tool name, calls per turn and answer length."""
    run_number, turn_count, name, call_count, answer_length = request.goal.split()
    if request.turn < int(turn_count) - 1:
        return Reply(
            *(
                call(name, {"key": f"{run_number}-{request.turn}-{index}", "size": 1000})
                for index in range(int(call_count))
            )
        )
    return Reply(workloads.build_record(run_number, int(answer_length)), chunk=4)


@dataclass
class ResourceUsage:
    seconds: float = 0
    cpu_ms: float = 0
    """The total CPU time of the API, the worker, Postgres and Redis."""


@contextmanager
def measure_usage(deployment: Deployment) -> Iterator[ResourceUsage]:
    pids = [deployment.api.pid, deployment.workers[-1].pid, deployment.postgres.pid, deployment.redis.pid]
    usage, initial_cpu, started_at = ResourceUsage(), get_cpu_seconds(pids), time.perf_counter()
    yield usage
    usage.seconds, usage.cpu_ms = time.perf_counter() - started_at, 1000 * (get_cpu_seconds(pids) - initial_cpu)


def run_command(deployment: Deployment, *arguments: str, input: str = "", **env: str) -> str:
    """Run `errands ARGUMENTS` in a new interpreter. The test kit's fork server would exclude the startup time."""
    command_line = [sys.executable, "-Pm", "errands", *arguments]
    return subprocess.run(
        command_line, env=deployment.env | env, input=input, capture_output=True, text=True, check=True
    ).stdout


def execute_runs(deployment: Deployment, run_count: int, goal_parameters: str) -> None:
    runs = deployment.client.submit_many(f"{index} {goal_parameters}" for index in range(run_count))
    deployment.client.wait(runs[-1])
    wait_until(lambda: not (agent := deployment.client.status().agents[0]).queued and not agent.running)
    assert not deployment.client.status().agents[0].dead


def measure_submissions(deployment: Deployment) -> Iterator[str]:
    for thread_count in (1, 16):
        with measure_usage(deployment) as usage, ThreadPoolExecutor(thread_count) as pool:
            list(pool.map(lambda index: deployment.client.submit(f"Goal {index}", agent="unserved"), range(1000)))
        yield f"single submissions, {thread_count} threads: {1000 / usage.seconds:,.0f} per second"
    with measure_usage(deployment) as usage:
        deployment.client.submit_many((f"Goal {index}" for index in range(20_000)), agent="unserved")
    yield f"batches through the client: {20_000 / usage.seconds:,.0f} runs per second"
    lines = "".join(f'"Goal {index}"\n' for index in range(20_000))
    with measure_usage(deployment) as usage:
        run_command(deployment, "submit", "--file", "-", "--agent", "unserved", input=lines)
    yield f"errands submit --file: {20_000 / usage.seconds:,.0f} runs per second"
    with measure_usage(deployment) as usage:
        count = deployment.client.cancel_all({"agent": "unserved"}).count
    yield f"bulk cancel: {count / usage.seconds:,.0f} runs per second"


def measure_tool_calls(deployment: Deployment) -> Iterator[str]:
    for name in ("async", "sync", "unsafe"):
        with measure_usage(deployment) as usage:
            execute_runs(deployment, 600, f"5 {name} 3 20")
        yield f"{name} tools, 3 calls per turn: {usage.cpu_ms / 3000:.2f} ms of CPU per turn"
    with measure_usage(deployment) as usage:
        execute_runs(deployment, 1, "21 async 100 20")
    yield f"a turn with 100 calls: {usage.cpu_ms / 20:.1f} ms of CPU"
    with measure_usage(deployment) as usage:
        execute_runs(deployment, 20, "1 none 0 100000")
    yield f"a reply of 100 kB in 25,000 deltas: {usage.cpu_ms / 20:.0f} ms of CPU"


def measure_resume(deployment: Deployment) -> Iterator[str]:
    run = deployment.client.submit("0 501 async 3 20", limits={"max_turns": 500})
    assert deployment.wait_until_settled(run).turns == 500
    with measure_usage(deployment) as usage:
        deployment.client.wait(deployment.client.redrive(run))
    yield f"a 500-turn run, from redrive to answer: {1000 * usage.seconds:.0f} ms"
    with measure_usage(deployment) as usage:
        steps = deployment.client.steps(run)
    yield f"reading its {len(steps):,} steps: {1000 * usage.seconds:.0f} ms"


def measure_audit(deployment: Deployment) -> Iterator[str]:
    execute_runs(deployment, 3000, "5 async 3 20")
    step_count = deployment.execute_sql("SELECT count(*) FROM errands.steps")[0][0]
    export_file = deployment.directory / "export.jsonl"
    with measure_usage(deployment) as usage:
        export = run_command(deployment, "export")
    export_file.write_text(export)
    yield f"errands export: {step_count / usage.seconds:,.0f} steps per second"
    for options in ([], ["--file", str(export_file)]):
        with measure_usage(deployment) as usage:
            run_command(deployment, "verify", *options)
        yield f"errands verify {' '.join(options[:1])}: {step_count / usage.seconds:,.0f} steps per second"


def measure_command_startup(deployment: Deployment) -> Iterator[str]:
    local_env = {name: "" for name in deployment.env if name.startswith("ERRANDS_") and name.endswith(("_URL", "_KEY"))}
    for arguments, env in ((["--help"], {}), (["list"], {}), (["run", "0 2 async 1 20"], local_env)):
        durations = []
        for _ in range(6):
            with measure_usage(deployment) as usage:
                run_command(deployment, *arguments, **env)
            durations.append(usage.seconds)
        label = f"errands {arguments[0]}{', including server startup' * bool(env)}"
        yield f"{label}: {statistics.median(durations[1:]):.2f} s"


def measure_idle_cpu(deployment: Deployment) -> Iterator[str]:
    time.sleep(3)
    initial_cpu = get_cpu_seconds([deployment.workers[0].pid])
    time.sleep(30)
    yield f"an idle worker: {(get_cpu_seconds([deployment.workers[0].pid]) - initial_cpu) / 30:.1%} of a core"


def measure_memory(deployment: Deployment) -> Iterator[str]:
    processes = [psutil.Process(deployment.workers[0].pid), psutil.Process(deployment.api.pid)]
    for run_count in range(5000, 100_001, 5000):
        execute_runs(deployment, 5000, "2 sync 1 20")
        if run_count in (10_000, 50_000, 100_000):
            worker, api = (process.memory_info().rss / 1e6 for process in processes)
            yield f"after {run_count:,} runs: worker {worker:.0f} MB, API {api:.0f} MB"


if __name__ == "__main__":
    measurements = {
        "submissions": measure_submissions,
        "tools": measure_tool_calls,
        "resuming": measure_resume,
        "audit": measure_audit,
        "commands": measure_command_startup,
        "idle": measure_idle_cpu,
        "memory": measure_memory,
    }
    run_measurements(measurements, CONFIG, "benchmarks.features:script")
