"""Comparison of the trails with the call log after fault injection. Each check yields its violations."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path

from benchmarks.chaos_agent import compute_expected_answer
from errands.schemas.responses import Run
from errands.store.database import Row
from errands.testing.deployment import Deployment

Outages = Mapping[int, Sequence[tuple[float, float]]]


class InvariantChecker:
    def __init__(self, deployment: Deployment, call_log: Path) -> None:
        self.runs = {run.id: run for run in deployment.client.runs()}
        self.attempts = [
            (tool_name, name, int(pid)) for tool_name, name, pid in map(str.split, call_log.read_text().splitlines())
        ]
        query = """
            SELECT CAST(run_id AS text), at, CAST(kind AS text), tool_use_id, body FROM errands.steps
            WHERE kind IN ('action', 'observation') OR body ~ '^[{]"type":"(claim|takeover)"' ORDER BY run_id, seq"""
        self.trails = {
            run_id: list(steps) for run_id, steps in groupby(deployment.execute_sql(query), lambda step: step.run_id)
        }

    def find_unfinished_runs(self, accepted_runs: Sequence[Run]) -> Iterator[str]:
        for run in accepted_runs:
            if not (stored_run := self.runs.get(run.id)) or stored_run.state not in ("succeeded", "dead"):
                yield f"run {run.id} is {stored_run.state if stored_run else 'lost'}"

    def find_failed_blocking_runs(self, blocking_runs: Sequence[Run]) -> Iterator[str]:
        """The blocking tools are idempotent, so their runs must succeed even after a takeover."""
        for run in blocking_runs:
            if not (stored_run := self.runs.get(run.id)) or stored_run.state != "succeeded":
                yield f"run {run.id} ({run.goal}) is {stored_run.state if stored_run else 'lost'}"

    def find_duplicate_runs(self) -> Iterator[str]:
        goal_counts = Counter(run.goal for run in self.runs.values())
        return (f"{count} runs have the goal {goal}" for goal, count in goal_counts.items() if count > 1)

    def find_incorrect_answers(self) -> Iterator[str]:
        for run in self.runs.values():
            if run.state == "succeeded" and run.answer != compute_expected_answer(run.goal):
                yield f"run {run.id} answered {run.answer!r}"

    def find_repeated_effects(self) -> Iterator[str]:
        payment_counts = Counter(name for tool_name, name, _ in self.attempts if tool_name == "make_payment")
        return (f"{name} was paid {count} times" for name, count in payment_counts.items() if count > 1)

    def find_unjustified_attempts(self) -> Iterator[str]:
        """A worker may attempt a call once per claim that it held between the action and its observation."""
        allowed_attempts = Counter(
            attempt for trail in self.trails.values() for attempt in _iterate_allowed_attempts(trail)
        )
        extra_attempts = Counter((name, pid) for _, name, pid in self.attempts) - allowed_attempts
        return (
            f"worker {pid} executed {name} more often than the trail allows" for name, pid in extra_attempts.elements()
        )

    def find_unexpected_dead_letters(self, outages: Outages) -> Iterator[str]:
        for run in self.runs.values():
            if run.state == "dead" and not (
                run.reason == "unknown_outcome" and self._was_taken_over_in_outage(run, outages)
            ):
                yield f"run {run.id} is dead ({run.reason}: {run.detail})"

    def _was_taken_over_in_outage(self, run: Run, outages: Outages) -> bool:
        """Return whether `run` was taken over from a killed or frozen worker in its last turn."""
        for step in reversed(self.trails[run.id]):
            if step.kind == "action":
                break
            if lost_worker := json.loads(step.body).get("lost"):
                taken_over_at = step.at.timestamp()
                if any(
                    started_at < taken_over_at < ended_at
                    for started_at, ended_at in outages.get(_parse_pid(lost_worker), ())
                ):
                    return True
        return False


def _iterate_allowed_attempts(trail: Sequence[Row]) -> Iterator[tuple[str, int]]:
    """Yield (call name, pid) for each worker that held the run while the call had no observation."""
    worker_pid, open_calls = 0, {}
    for step in trail:
        body = json.loads(step.body)
        if step.kind == "action":
            open_calls[step.tool_use_id] = body["input"]["name"]
            yield open_calls[step.tool_use_id], worker_pid
        elif step.kind == "observation":
            open_calls.pop(step.tool_use_id, None)
        elif body["type"] == "claim":
            worker_pid = _parse_pid(body["worker"])
            yield from ((name, worker_pid) for name in open_calls.values())


def _parse_pid(worker_id: str) -> int:
    return int(worker_id.split(":")[-2])
