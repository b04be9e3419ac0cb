"""A worker's capacity, with and without blocked runs."""

import asyncio
import uuid
from contextlib import ExitStack

import pytest

from errands.store.dispatch import PRIORITY_RANKS, SelectedRun
from errands.worker import slots
from errands.worker.slots import Capacity, SlotTable

SLOT_COUNT = 3
HIGH, NORMAL, LOW = (PRIORITY_RANKS[priority] for priority in ("high", "normal", "low"))
ALL_RANKS = {"a": LOW, "b": LOW}


@pytest.fixture
def table():
    return SlotTable(["a", "b"], SLOT_COUNT)


@pytest.fixture
def start_wait(table, monkeypatch):
    """Starts a wait of a run, and returns the ExitStack that ends it."""

    async def enter_wait(run_id, threshold_seconds):
        monkeypatch.setattr(slots, "_BLOCKED_AFTER_SECONDS", threshold_seconds)
        wait = waits.enter_context(ExitStack())
        wait.enter_context(table.track_wait(run_id))
        await asyncio.sleep(0.001)  # Timers fire in deadline order, so a threshold of 0 has passed after this.
        return wait

    with asyncio.Runner() as runner, ExitStack() as waits:
        yield lambda run_id, threshold_seconds=0: runner.run(enter_wait(run_id, threshold_seconds))


def acquire_slots(table, run_count, agent="a", rank=NORMAL):
    run_ids = [uuid.uuid4().hex for _ in range(run_count)]
    for run_id in run_ids:
        table.acquire(SelectedRun(run_id, agent, rank, ""))
    return run_ids


@pytest.mark.parametrize(("run_count", "free_count"), [(0, 3), (1, 2), (3, 0), (4, 0)])
def test_each_run_occupies_one_slot(table, run_count, free_count):
    acquire_slots(table, run_count)
    assert table.get_capacity() == Capacity(free_count, ALL_RANKS, False)


def test_release_frees_the_slot(table):
    released_id, *other_ids = acquire_slots(table, SLOT_COUNT)
    table.release(released_id)
    assert (table.get_capacity().run_count, table.run_ids) == (1, other_ids)


def test_release_signals_a_capacity_change(table):
    table.release(*acquire_slots(table, 1))
    assert table.capacity_changed.is_set()


def test_blocked_run_signals_a_capacity_change(table, start_wait):
    start_wait(*acquire_slots(table, 1))
    assert table.capacity_changed.is_set()


def test_wait_below_the_threshold_keeps_the_slot(table, start_wait):
    start_wait(acquire_slots(table, SLOT_COUNT)[0], threshold_seconds=3600)
    assert table.get_capacity() == Capacity(0, ALL_RANKS, False)


def test_blocked_run_lends_its_slot_to_other_agents_and_better_ranks(table, start_wait):
    start_wait(acquire_slots(table, SLOT_COUNT)[0])
    assert table.get_capacity() == Capacity(1, {"a": NORMAL - 1, "b": LOW}, True)


def test_run_occupies_its_slot_again_after_its_wait(table, start_wait):
    start_wait(acquire_slots(table, SLOT_COUNT)[0]).close()
    assert table.get_capacity() == Capacity(0, ALL_RANKS, False)


def test_parallel_waits_of_one_run_free_one_slot(table, start_wait):
    run_id = acquire_slots(table, SLOT_COUNT)[0]
    start_wait(run_id)
    start_wait(run_id)
    assert table.get_capacity().run_count == 1


def test_run_is_blocked_until_its_last_wait_ends(table, start_wait):
    run_id = acquire_slots(table, SLOT_COUNT)[0]
    start_wait(run_id)
    start_wait(run_id).close()
    assert table.get_capacity().run_count == 1


def test_capacity_cannot_take_an_agent_with_blocked_runs_past_slot_count(table, start_wait):
    for run_id in acquire_slots(table, SLOT_COUNT - 1):
        start_wait(run_id)
    assert table.get_capacity() == Capacity(1, ALL_RANKS, False)


def test_agent_with_twice_slot_count_runs_is_excluded_at_every_rank(table, start_wait):
    for run_id in acquire_slots(table, SLOT_COUNT) + acquire_slots(table, SLOT_COUNT, rank=HIGH):
        start_wait(run_id)
    assert table.get_capacity() == Capacity(SLOT_COUNT, {"a": -1, "b": LOW}, True)
