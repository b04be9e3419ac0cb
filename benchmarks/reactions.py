"""Measure latencies at default settings. Arguments select measurements by name."""

import socket
import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack
from datetime import UTC, datetime

from benchmarks import workloads
from benchmarks.deployment import kill_worker, run_measurements
from benchmarks.processes import get_cpu_seconds
from errands import Run, tool
from errands.process import prepare_process
from errands.testing import Reply, Request, call
from errands.testing.deployment import Deployment
from errands.testing.process import wait_until

CONFIG = """
[agents.default]
tools = ["benchmarks.reactions:lookup_with_approval", "benchmarks.implementations.tools:lookup"]
[agents.unserved]
"""
lookup_with_approval = tool(workloads.lookup, name="approved", approval=True)


def script(request: Request) -> Reply:
    if request.goal == "endless":
        return Reply("Let me think about that for a while.", fault="pings")
    if request.goal in ("approved", "lookup") and not request.turn:
        return Reply(call(request.goal, {"key": "order", "size": 100}))
    return Reply("Done.", delay=0.05)


def count_runs(deployment: Deployment, state: str) -> int:
    time.sleep(0.1)
    return sum(group.count for group in deployment.client.summary(agent="default") if group.state == state)


def start_streaming_runs(deployment: Deployment, run_count: int) -> list[Run]:
    runs = deployment.client.submit_many(["endless"] * run_count)
    wait_until(lambda: count_runs(deployment, "running") == run_count)
    time.sleep(1)
    return runs


def get_last_claim_time(deployment: Deployment, run: Run) -> datetime:
    return [
        step.at for step in deployment.client.steps(run) if step.kind == "event" and step.content["type"] == "claim"
    ][-1]


def format_latencies(latencies: list[float]) -> str:
    return (
        f"median {1000 * statistics.median(latencies):,.0f} ms, max {1000 * max(latencies):,.0f} ms of {len(latencies)}"
    )


def measure_takeover(deployment: Deployment) -> Iterator[str]:
    runs = start_streaming_runs(deployment, 200)

    def time_takeover(include_children: bool) -> float:
        target_worker = deployment.workers[-1]
        deployment.start_worker()
        time.sleep(6)  # A worker takes over runs only after it has been up for `lease_seconds`.
        killed_at = datetime.now(UTC)
        kill_worker(target_worker, include_children=include_children)
        wait_until(lambda: min(get_last_claim_time(deployment, run) for run in runs[::20]) > killed_at)
        wait_until(lambda: count_runs(deployment, "running") == len(runs))
        return (max(get_last_claim_time(deployment, run) for run in runs) - killed_at).total_seconds()

    for label, include_children in (("a worker", False), ("a worker and its child processes", True)):
        latencies = [time_takeover(include_children) for _ in range(3)]
        yield f"from kill -9 of {label} until its 200 runs are claimed again: {format_latencies(latencies)}"


def measure_cancellation(deployment: Deployment) -> Iterator[str]:
    latencies = []
    for run in start_streaming_runs(deployment, 20):
        started_at = time.perf_counter()
        assert deployment.client.cancel(run).state == "cancelled"
        latencies.append(time.perf_counter() - started_at)
    yield f"cancelling a run that is streaming: {format_latencies(latencies)}"


def measure_notification(deployment: Deployment) -> Iterator[str]:
    wait_latencies, stream_latencies = [], []
    for _ in range(50):
        run = deployment.client.wait(deployment.client.submit("answer"))
        assert run.finished_at
        wait_latencies.append((datetime.now(UTC) - run.finished_at).total_seconds())
        steps = deployment.client.stream(deployment.client.submit("lookup"))
        stream_latencies += [(datetime.now(UTC) - step.at).total_seconds() for step in steps if step.kind == "answer"]
    yield f"from the commit until `wait` returns: {format_latencies(wait_latencies)}"
    yield f"from the answer until a stream shows it: {format_latencies(stream_latencies)}"


def measure_submission_with_waiters(deployment: Deployment) -> Iterator[str]:
    def time_submission() -> float:
        started_at = time.perf_counter()
        deployment.client.submit("answer", agent="unserved")
        return time.perf_counter() - started_at

    yield f"a submission: {format_latencies([time_submission() for _ in range(500)])}"
    with ExitStack() as connections:
        for index, run in enumerate(deployment.client.submit_many(["answer"] * 2000, agent="unserved")):
            path = f"/v1/runs/{run.id}" + ("/stream" if index % 2 else "?wait=60")
            request = (
                f"GET {path} HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {deployment.env['ERRANDS_API_KEY']}\r\n\r\n"
            )
            connections.enter_context(socket.create_connection(("127.0.0.1", deployment.port))).sendall(
                request.encode()
            )
        time.sleep(8)
        latencies = [time_submission() for _ in range(500)]
        yield f"with 1,000 open long polls and 1,000 open streams: {format_latencies(latencies)}"


def measure_high_priority(deployment: Deployment) -> Iterator[str]:
    deployment.client.submit_many(["answer"] * 50_000)
    deployment.client.submit_many(["answer"] * max(50_000 - count_runs(deployment, "queued"), 1))
    runs = [deployment.client.wait(deployment.client.submit("answer", priority="high")) for _ in range(5)]
    latencies = [(get_last_claim_time(deployment, run) - run.created_at).total_seconds() for run in runs]
    queued_count = count_runs(deployment, "queued")
    yield f"until a high run is claimed, behind {queued_count:,} normal ones: {format_latencies(latencies)}"


def measure_cpu_with_pending_approvals(deployment: Deployment) -> Iterator[str]:
    deployment.client.submit_many(["approved"] * 10_000)
    wait_until(lambda: count_runs(deployment, "waiting") == 10_000, 300)
    time.sleep(6)
    initial_cpu = get_cpu_seconds([deployment.workers[0].pid])
    time.sleep(15)
    cpu_share = (get_cpu_seconds([deployment.workers[0].pid]) - initial_cpu) / 15
    yield f"a worker with 10,000 waiting runs: {cpu_share:.1%} of a core"


def measure_redrive(deployment: Deployment) -> Iterator[str]:
    deployment.client.submit_many(["lookup"] * 500, limits={"max_turns": 1})
    wait_until(lambda: count_runs(deployment, "dead") == 500)
    started_at = time.perf_counter()
    deployment.client.redrive_all({"reason": "max_turns"})
    wait_until(lambda: count_runs(deployment, "succeeded") == 500)
    yield f"500 dead letters, from a bulk redrive to their answers: {time.perf_counter() - started_at:.1f} s"


if __name__ == "__main__":
    prepare_process()
    measurements = {
        "takeover": measure_takeover,
        "cancel": measure_cancellation,
        "waking": measure_notification,
        "waiters": measure_submission_with_waiters,
        "priority": measure_high_priority,
        "approvals": measure_cpu_with_pending_approvals,
        "redrive": measure_redrive,
    }
    run_measurements(measurements, CONFIG, "benchmarks.reactions:script")
