"""Counting a worker's slots (`--concurrency`).

A blocked run, such as one that waits for a rate limit or a tool's `concurrency`, gives its slot to other agents. It
still counts against its own agent, which may hold `slot_count` runs, or twice that if the new runs have a better rank.
"""

import asyncio
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from errands.store.dispatch import PRIORITY_RANKS, SelectedRun

_BLOCKED_AFTER_SECONDS = 0.5


@dataclass(slots=True)
class _Slot:
    run: SelectedRun
    blocked_wait_count: int = 0
    """Its parallel calls may wait at the same time."""


class Capacity(NamedTuple):
    run_count: int
    max_ranks: dict[str, int]
    """By agent, the worst rank that may be admitted."""
    is_restricted: bool
    """Whether an agent has reached its bound, so that some of its runs are excluded."""


class SlotTable:
    def __init__(self, agents: Sequence[str], slot_count: int) -> None:
        self.slot_count = slot_count
        self.capacity_changed = asyncio.Event()
        self._slots: dict[str, _Slot] = {}
        self._run_counts = dict.fromkeys(agents, 0)
        self._blocked_counts = {agent: Counter[int]() for agent in agents}
        """By agent and rank."""

    @property
    def run_ids(self) -> list[str]:
        return list(self._slots)

    def __contains__(self, run_id: str) -> bool:
        return run_id in self._slots

    def __len__(self) -> int:
        return len(self._slots)

    def acquire(self, run: SelectedRun) -> None:
        self._slots[run.id] = _Slot(run)
        self._run_counts[run.agent] += 1

    def release(self, run_id: str) -> None:
        self._run_counts[self._slots.pop(run_id).run.agent] -= 1
        self.capacity_changed.set()

    def get_capacity(self) -> Capacity:
        free_count = self.slot_count - len(self) + sum(counts.total() for counts in self._blocked_counts.values())
        max_ranks = dict.fromkeys(self._run_counts, PRIORITY_RANKS["low"])
        is_restricted = False
        for agent, run_count in self._run_counts.items():
            if not (blocked_ranks := +self._blocked_counts[agent]):
                continue
            if run_count < self.slot_count:
                free_count = min(free_count, self.slot_count - run_count)
            elif run_count < 2 * self.slot_count:
                free_count = min(free_count, 2 * self.slot_count - run_count)
                max_ranks[agent], is_restricted = max(blocked_ranks) - 1, True
            else:
                max_ranks[agent], is_restricted = -1, True
        return Capacity(max(free_count, 0), max_ranks, is_restricted)

    @contextmanager
    def track_wait(self, run_id: str) -> Iterator[None]:
        """The run counts as blocked once this wait has lasted `_BLOCKED_AFTER_SECONDS`."""
        slot, is_counted = self._slots[run_id], False

        def count_wait() -> None:
            nonlocal is_counted
            is_counted = True
            self._add_blocked_waits(slot, 1)
            self.capacity_changed.set()

        timer = asyncio.get_running_loop().call_later(_BLOCKED_AFTER_SECONDS, count_wait)
        try:
            yield
        finally:
            timer.cancel()
            if is_counted:
                self._add_blocked_waits(slot, -1)

    def _add_blocked_waits(self, slot: _Slot, change: int) -> None:
        was_blocked = slot.blocked_wait_count > 0
        slot.blocked_wait_count += change
        self._blocked_counts[slot.run.agent][slot.run.rank] += (slot.blocked_wait_count > 0) - was_blocked
