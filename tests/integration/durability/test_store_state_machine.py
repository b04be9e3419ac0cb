"""A stateful property test of the store: any order of submits, claims, writes, expiries, cancels and redrives."""

import asyncio
import uuid
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from functools import partial

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from errands.broker.notifications import Broker
from errands.domain import events
from errands.domain.steps import StepRecord, build_event_step
from errands.domain.types import Usage
from errands.errors import Conflict
from errands.local.servers import Redis
from errands.migrations import migrate
from errands.schemas.requests import RedriveRequest, Submission
from errands.services.audit import verify_runs
from errands.services.cancellation import cancel_snapshot
from errands.services.redrive import redrive_snapshot
from errands.store.database import Database
from errands.store.dispatch import PRIORITY_RANKS, load_claimable_runs, select_next_runs
from errands.store.lease_renewal import Lease, renew_lease
from errands.store.leases import list_dead_workers, list_orphaned_runs
from errands.store.snapshots import RunSnapshot, find_snapshot
from errands.store.submissions import NewRun, RunInserter
from errands.store.tables import runs
from errands.store.trail_writer import NO_CHANGE, CancelRequestedError, StaleWriteError, StateChange, TrailWriter

AUDIT_KEYS, ACTOR, LEASE_SECONDS = ["an audit key"], {"by": "operator"}, 3600
USAGE = dict.fromkeys(Usage.model_fields, 0) | {"output_tokens": 1}
LIMITS = {"max_turns": 1}
STATE_CHANGES = {
    "retry": NO_CHANGE,
    "start": NO_CHANGE,
    "handoff": StateChange("handoff"),
    "approval_request": StateChange("approval_request"),
    "death": StateChange("death", "internal_error"),
    "answer": StateChange("answer"),
}
EXPECTED_STATES = {
    "claim": "running",
    "handoff": "queued",
    "takeover": "queued",
    "redrive": "queued",
    "approval_request": "waiting",
    "death": "dead",
    "answer": "succeeded",
    "cancel": "cancelled",
}
EVENTS = {
    "claim": events.Claim(worker="a worker"),
    "interrupted": events.Interrupted(usage=USAGE),
    "retry": events.Retry(cause="server", wait=0, error="an error"),
    "start": events.CallStart(),
    "handoff": events.Handoff(cause="shutdown"),
    "takeover": events.Takeover(worker="sweeper", lost="a worker"),
    "approval_request": events.ApprovalRequest(),
    "death": events.Death(reason="internal_error", detail=""),
    "cancel": events.Cancel(**ACTOR),
}
INDEXES = st.integers(0, 5)


@dataclass
class ExpectedRun:
    """The reference model of one run."""

    id: str
    state: str = "queued"
    holder: str | None = None
    cancelling: bool = False
    output_tokens: int = 0
    events: list[str] = field(default_factory=lambda: ["submit"])

    def apply_event(self, type, change):
        self.events.append(type)
        if change.trigger:
            self.state, self.holder, self.cancelling = EXPECTED_STATES[type], change.holder, False


@dataclass
class RunClaim:
    """A worker's view of a run, which becomes stale after a takeover."""

    run: ExpectedRun
    snapshot: RunSnapshot

    @property
    def is_current(self):
        return self.snapshot.seq == len(self.run.events) + 1


def build_step(type):
    return StepRecord.from_data("answer", {"blocks": []}) if type == "answer" else build_event_step(EVENTS[type])


def select_item(items, index):
    return items[-1 - index % len(items)]


class StoreStateMachine(RuleBasedStateMachine):
    def __init__(self, store, run_coroutine):
        super().__init__()
        self.store, self.database, self.run_coroutine = store, store.database, run_coroutine
        self.agent = uuid.uuid4().hex
        self.workers = [f"{self.agent}:{number}" for number in range(2)]
        self.runs, self.claims = {}, []

    def append(self, run_claim, type, change):
        """The write must be rejected exactly when the model predicts it. A cancel replaces a rejected state change."""

        async def write_event():
            # The first step carries usage, which must be counted only if the write is accepted.
            await self.store.append(run_claim.snapshot, [build_step("interrupted"), build_step(type)], change)

        run = run_claim.run
        if not run_claim.is_current:
            with pytest.raises(StaleWriteError):
                self.run_coroutine(write_event())
        elif run.cancelling and type not in ("retry", "cancel"):
            with pytest.raises(CancelRequestedError):
                self.run_coroutine(write_event())
            if change.trigger:
                self.append(run_claim, "cancel", StateChange("cancel"))
        else:
            self.run_coroutine(write_event())
            run.apply_event("interrupted", NO_CHANGE)
            run.apply_event(type, change)
            run.output_tokens += 1

    def apply_run_action(self, run, action):
        self.run_coroutine(action(self.run_coroutine(find_snapshot(self.database, run.id))))

    def renew_worker_lease(self, worker):
        async def renew_on_raw_connection():
            async with self.database.engine.connect() as connection:
                raw_connection = await connection.get_raw_connection()
                await renew_lease(raw_connection.driver_connection, Lease(worker, [], 1, LEASE_SECONDS))

        self.run_coroutine(renew_on_raw_connection())

    @initialize()
    def create_workers_and_first_run(self):
        for worker in ["sweeper", *self.workers]:
            self.renew_worker_lease(worker)
        self.run_coroutine(
            self.database.fetch_rows("UPDATE errands.workers SET unbroken_since = 'epoch' WHERE id = 'sweeper'")
        )
        self.submit_run(0)
        self.claim_run(0, [0])

    @rule(key=st.integers(0, 3))
    def submit_run(self, key):
        submission = Submission(goal="a goal", agent=self.agent, idempotency_key=f"{self.agent} {key}")
        new_run = NewRun(
            submission,
            None,
            "a model",
            LIMITS,
            b"same",
            [StepRecord.from_data("goal", {"type": "text"}), build_event_step(events.Submit(**ACTOR, limits=LIMITS))],
        )
        assert self.run_coroutine(RunInserter(self.store).insert_runs([new_run])) == [
            self.runs.setdefault(key, ExpectedRun(new_run.id)).id
        ]

    @rule(index=INDEXES, worker_indexes=st.lists(st.integers(0, 1), min_size=1, max_size=3))
    def claim_run(self, index, worker_indexes):
        """Several workers load the run and then claim it, as when a selection expires before its claim."""
        run = select_item(sorted(self.runs.values(), key=lambda run: run.state == "queued"), index // 3)
        snapshots = [
            self.run_coroutine(load_claimable_runs(self.database, self.workers[worker_index], [run.id]))[0]
            for worker_index in worker_indexes
        ]
        assert all(snapshots) if run.state == "queued" else not any(snapshots)
        for snapshot, worker_index in zip(filter(None, snapshots), worker_indexes, strict=False):
            self.append(
                run_claim := RunClaim(run, snapshot), "claim", StateChange("claim", holder=self.workers[worker_index])
            )
            if snapshot.state == "running":
                self.claims.append(run_claim)

    @precondition(lambda self: self.claims)
    @rule(index=INDEXES, type=st.sampled_from(list(STATE_CHANGES)))
    def write_event(self, index, type):
        self.append(run_claim := select_item(self.claims, index), type, STATE_CHANGES[type])
        if run_claim.snapshot.state != "running":
            self.claims.remove(run_claim)

    @precondition(lambda self: self.claims)
    @rule()
    def write_all_in_one_commit(self):
        """Each claim makes two concurrent writes. A rejected write must not fail the others."""

        async def write_event():
            appends = [self.store.append(run_claim.snapshot, [build_step(type)]) for run_claim, type in writes]
            return await asyncio.gather(*appends, return_exceptions=True)

        writes = [(run_claim, type) for run_claim in self.claims for type in ("start", "retry")]
        expected_errors = [
            StaleWriteError
            if not run_claim.is_current
            else CancelRequestedError
            if run_claim.run.cancelling and type == "start"
            else None
            for run_claim, type in writes
        ]
        assert [error and error.__class__ for error in self.run_coroutine(write_event())] == expected_errors
        for (run_claim, type), expected_error in zip(writes, expected_errors, strict=True):
            if not expected_error:
                run_claim.run.apply_event(type, NO_CHANGE)

    @rule(index=INDEXES, is_renewed=st.booleans())
    def expire_lease(self, index, is_renewed):
        worker = select_item(self.workers, index)
        held_runs = {run.id: run for run in self.runs.values() if run.holder == worker}
        self.run_coroutine(
            self.database.fetch_rows("UPDATE errands.workers SET expires_at = now() WHERE id = :id", id=worker)
        )
        assert self.run_coroutine(list_dead_workers(self.database, "sweeper", LEASE_SECONDS)) == [worker] * bool(
            held_runs
        )
        if not is_renewed:
            for snapshot in self.run_coroutine(list_orphaned_runs(self.database, worker)):
                self.append(RunClaim(held_runs.pop(snapshot.id), snapshot), "takeover", StateChange("takeover"))
            assert not held_runs
        self.renew_worker_lease(worker)
        assert self.run_coroutine(list_orphaned_runs(self.database, worker)) == []

    @precondition(lambda self: any(run.holder for run in self.runs.values()))
    @rule()
    def expire_all_leases(self):
        """Every lease expires, and the first worker to reconnect must not consider the others dead."""
        query = "UPDATE errands.workers SET expires_at = now(), unbroken_since = 'epoch' WHERE id = ANY (:ids)"
        self.run_coroutine(self.database.fetch_rows(query, ids=self.workers))
        for worker in self.workers:
            assert self.run_coroutine(list_dead_workers(self.database, worker, LEASE_SECONDS)) == []
            self.renew_worker_lease(worker)
            assert self.run_coroutine(list_dead_workers(self.database, worker, LEASE_SECONDS)) == []

    @rule(index=INDEXES)
    def cancel(self, index):
        run = select_item([*self.runs.values()], index)
        cancel_run = partial(cancel_snapshot, self.store, ACTOR, None)
        if run.state == "succeeded":
            with pytest.raises(Conflict):
                self.apply_run_action(run, cancel_run)
            return
        self.apply_run_action(run, cancel_run)
        if run.state == "running":
            run.cancelling = True
        elif run.state != "cancelled":
            run.apply_event("cancel", StateChange("cancel"))

    @rule(index=INDEXES)
    def redrive(self, index):
        run = select_item(sorted(self.runs.values(), key=lambda run: run.state == "dead"), index // 3)
        redrive_run = partial(redrive_snapshot, self.store, ACTOR, RedriveRequest())
        if run.state == "dead":
            self.apply_run_action(run, redrive_run)
            run.apply_event("redrive", StateChange("redrive"))
        with pytest.raises(Conflict):
            self.apply_run_action(run, redrive_run)

    @invariant()
    def check_runs_match_the_model_and_verify(self):
        async def load_runs():
            query = "SELECT CAST(id AS text), holder, output_tokens FROM errands.runs WHERE agent = :agent"
            rows = {row.id: row for row in await self.database.fetch_rows(query, agent=self.agent)}
            actual_runs = {}
            async for snapshot, fault in verify_runs(self.database, [runs.c.agent == self.agent], AUDIT_KEYS):
                assert fault is None
                row = rows[snapshot.id]
                step_types = [step.data.get("type", step.kind) for step in snapshot.steps[1:]]
                actual_runs[snapshot.id] = ExpectedRun(
                    snapshot.id, snapshot.state, row.holder, bool(snapshot.cancel), row.output_tokens, step_types
                )
            return actual_runs

        assert self.run_coroutine(load_runs()) == {run.id: run for run in self.runs.values()}

    @invariant()
    def check_only_running_runs_have_one_writer(self):
        writers = [run_claim.run.id for run_claim in self.claims if run_claim.is_current]
        assert sorted(writers) == sorted(run.id for run in self.runs.values() if run.state == "running")

    @invariant()
    def check_exactly_the_queued_runs_are_selectable(self):
        max_ranks = {self.agent: PRIORITY_RANKS["low"]}
        ids = [run.id for run in self.run_coroutine(select_next_runs(self.database, "sweeper", max_ranks, 100, ""))]
        assert sorted(ids) == sorted(run.id for run in self.runs.values() if run.state == "queued")
        release_query = "UPDATE errands.runs SET offered_at = now() WHERE id = ANY (CAST(:ids AS uuid[]))"
        self.run_coroutine(self.database.fetch_rows(release_query, ids=ids))


@pytest.fixture
def store(errands_postgres, tmp_path):
    """Yields a `TrailWriter`, and a function that runs a coroutine on its event loop."""

    async def create_store(name):
        async with Database(errands_postgres.url) as server:
            await server.fetch_rows(f"CREATE DATABASE {name}")
            await server.fetch_rows(f"ALTER DATABASE {name} SET synchronous_commit = off")
        database = await stack.enter_async_context(Database(f"{errands_postgres.url.rpartition('/')[0]}/{name}"))
        await migrate(database)
        return TrailWriter(database, await stack.enter_async_context(Broker(redis.url)), AUDIT_KEYS)

    stack = AsyncExitStack()
    with Redis(tmp_path / "redis") as redis, asyncio.Runner() as runner:
        yield runner.run(create_store(f"machine_{uuid.uuid4().hex}")), runner.run
        runner.run(stack.aclose())


def test_store_maintains_its_invariants(store):
    options = settings(max_examples=25, stateful_step_count=30, deadline=None, suppress_health_check=list(HealthCheck))
    options_without_shrinking = settings(
        options, phases=[Phase.generate]
    )  # On a real database, shrinking would take many minutes.
    run_state_machine_as_test(seed(1)(lambda: StoreStateMachine(*store)), settings=options_without_shrinking)
