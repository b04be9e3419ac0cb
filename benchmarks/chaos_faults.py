"""Fault injection for the chaos benchmark. Workers recover in the background, so faults overlap."""

import math
import random
import signal
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import psutil
import redis

from benchmarks.chaos_agent import BLOCKING_SECONDS, BLOCKING_TOOLS, LEASE_SECONDS, SLOW_PAYMENT
from benchmarks.deployment import kill_worker
from benchmarks.processes import is_alive, list_children, signal_processes
from errands.errors import Unavailable
from errands.schemas.responses import Run
from errands.testing.deployment import Deployment
from errands.testing.process import Server, wait_until

# `kill` and `freeze` signal only the worker process. The `-machine` variants also signal its child processes.
FAULT_KINDS = (
    "kill",
    "kill-machine",
    "freeze",
    "freeze-machine",
    "terminate",
    "flush-redis",
    "restart-redis",
    "restart-postgres",
    *BLOCKING_TOOLS,
)
SLOW_PAYMENTS_PER_FAULT = 15
"""Enough that at least one is very likely to execute on the same worker as the blocking tool."""


def plan_faults(kinds: Sequence[str], fault_count: int, rng: random.Random) -> list[str]:
    """Return `fault_count` faults, as consecutive random permutations of `kinds`."""
    return [*rng.sample(kinds, len(kinds)) for _ in range(0, fault_count, len(kinds))][:fault_count]


class FaultInjector:
    def __init__(self, deployment: Deployment, rng: random.Random) -> None:
        self.outages: defaultdict[int, list[tuple[float, float]]] = defaultdict(list)
        """By worker pid, the (start, end) intervals in which a takeover of its runs is legitimate.

        A blocking tool adds no interval, so any `unknown_outcome` that it causes is reported as a violation.
        """
        self.blocking_runs: list[Run] = []
        """The runs submitted to call one of BLOCKING_TOOLS."""
        self.slow_payment_runs: list[Run] = []
        """The runs submitted to be in an unsafe call while a tool blocks. A takeover would make them dead letters."""
        self._deployment, self._rng = deployment, rng
        self._killed_workers: set[Server] = set()
        self._terminated_workers: set[Server] = set()
        self._orphans: list[psutil.Process] = []
        self._executor = ThreadPoolExecutor(len(deployment.workers))
        self._worker_futures = [self._executor.submit(worker.wait_until_ready) for worker in deployment.workers]

    def inject_fault(self, kind: str) -> None:
        match kind:
            case "kill" | "kill-machine":
                self._apply_to_random_worker(partial(self._kill_worker, include_children=kind == "kill-machine"))
            case "freeze" | "freeze-machine":
                self._apply_to_random_worker(partial(self._freeze_worker, include_children=kind == "freeze-machine"))
            case "terminate":
                self._apply_to_random_worker(self._terminate_worker)
            case "flush-redis":
                with redis.Redis.from_url(self._deployment.redis.url) as client:
                    client.flushall()
            case "restart-redis" | "restart-postgres":
                server = self._deployment.redis if kind == "restart-redis" else self._deployment.postgres
                (server.kill if self._rng.random() < 0.5 else server.stop)()
                time.sleep(self._rng.uniform(0, 1.5 * LEASE_SECONDS))
                server.start()
            case _ if kind in BLOCKING_TOOLS:
                self._submit_blocking_run(kind)
            case _:
                raise ValueError(f"kind must be one of {', '.join(FAULT_KINDS)}, not {kind!r}")

    def wait_for_recovery(self) -> None:
        for future in self._worker_futures:
            future.result()
        self._executor.shutdown()

    def find_unexpected_exits(self) -> list[str]:
        return [
            f"worker {worker.pid} exited with code {worker.poll()}"
            for worker in self._deployment.workers
            if worker not in self._killed_workers
            and worker.poll() != (0 if worker in self._terminated_workers else None)
        ]

    def kill_orphans(self) -> list[str]:
        """Kill and describe the child processes of killed workers that did not exit by themselves."""
        with suppress(TimeoutError):
            wait_until(lambda: not any(map(is_alive, self._orphans)), 2 * LEASE_SECONDS)
        survivors = list(filter(is_alive, self._orphans))
        signal_processes(survivors, signal.SIGKILL)
        return [f"process {process.pid} was still running" for process in survivors]

    def _submit_blocking_run(self, kind: str) -> None:
        """Use high priority, or a backlog would delay these runs until after the other faults."""
        client = self._deployment.client
        goal_suffix = f"{BLOCKING_SECONDS[kind]}:{len(self.blocking_runs)}"
        goals = [f"{SLOW_PAYMENT}:{goal_suffix}.{index}" for index in range(SLOW_PAYMENTS_PER_FAULT)]
        self.slow_payment_runs += [client.submit(goal, priority="high") for goal in goals]
        self.blocking_runs.append(client.submit(f"{kind}:{goal_suffix}", priority="high"))

    def _apply_to_random_worker(self, fault: Callable[[Server], Server]) -> None:
        index = self._rng.randrange(len(self._worker_futures))
        previous_fault: Future[Server] = self._worker_futures[index]
        self._worker_futures[index] = self._executor.submit(fault, previous_fault.result())

    def _kill_worker(self, worker: Server, *, include_children: bool) -> Server:
        if worker.poll() is None:  # An earlier exit must still be reported by `find_unexpected_exits`.
            self._killed_workers.add(worker)
            self.outages[worker.pid].append((time.time(), math.inf))
            self._orphans += kill_worker(worker, include_children=include_children)
        return self._deployment.start_worker()

    def _freeze_worker(self, worker: Server, *, include_children: bool) -> Server:
        """Resume `worker` just after its runs are taken over, when a stale write or call is most likely."""
        started_at = time.time()
        worker.send_signal(signal.SIGSTOP)
        children = list_children(worker.pid) if include_children else []
        signal_processes(children, signal.SIGSTOP)
        time.sleep(LEASE_SECONDS)
        with suppress(TimeoutError):  # All other workers may be down too.
            wait_until(lambda: self._holds_no_runs(worker), 2 * LEASE_SECONDS)
        signal_processes(children, signal.SIGCONT)
        worker.send_signal(signal.SIGCONT)
        self.outages[worker.pid].append((started_at, time.time() + LEASE_SECONDS))
        return worker

    def _terminate_worker(self, worker: Server) -> Server:
        self._terminated_workers.add(worker)
        worker.terminate()
        worker.wait(120)
        return self._deployment.start_worker()

    def _holds_no_runs(self, worker: Server) -> bool:
        time.sleep(0.2)
        query = "SELECT id FROM errands.runs WHERE holder IS NOT NULL AND split_part(holder, ':', 2) = :pid LIMIT 1"
        with suppress(Unavailable):
            return not self._deployment.execute_sql(query, pid=str(worker.pid))
        return False
