"""`select_next_runs` on Postgres, compared with a reference model of the dispatch policy."""

import asyncio
import json
import random
import uuid
from collections import Counter, defaultdict
from dataclasses import asdict, dataclass

import pytest

from errands.migrations import migrate
from errands.store.database import Database
from errands.store.dispatch import promote_deferred_runs, select_next_runs
from errands.testing.deployment import run_with_database
from support.row_locks import lock_run_rows

AGENTS, RANKS = ["a", "b", "c"], [0, 3, 6, 9]
TENANTS = ["", "Acme", "Zed", "acme", "acme 2", "acme2", "b", "é"]
ALL_RANKS = dict.fromkeys(AGENTS, 9)
INSERT_RUNS = """
    INSERT INTO errands.runs (id, agent, tenant, priority, rank, state, holder, seq, hash, model, limits, metadata,
        created_at, due_at, offered_at, is_deferred)
    SELECT id, agent, nullif(tenant, ''), 'normal', rank,
        CAST(CASE WHEN status IN ('running', 'waiting') THEN status ELSE 'queued' END AS errands.state),
        CASE status WHEN 'running' THEN 'other' END, 2, '', 'model', '{}', '{}', now(),
        now() + CASE status WHEN 'deferred' THEN interval '1 hour' ELSE '0' END,
        now() + CASE WHEN status IN ('deferred', 'offered') THEN interval '1 hour' ELSE '0' END, status = 'deferred'
    FROM json_to_recordset(CAST(CAST(:runs AS text) AS json))
        AS run (id uuid, agent text, tenant text, rank smallint, status text)"""


@dataclass(frozen=True)
class RunRow:
    id: str
    agent: str = "a"
    tenant: str = ""
    rank: int = 6
    status: str = "ready"
    """Or running, waiting, deferred, offered (selected by another worker) or locked (by another transaction)."""


class Store:
    """Synchronous access to a migrated database, in which the worker named `worker` has a lease."""

    def __init__(self, url, runner, database):
        self.url, self.run_coroutine, self.database = url, runner.run, database

    def execute_sql(self, statement, **parameters):
        return self.run_coroutine(self.database.fetch_rows(statement, **parameters))

    def reset(self, runs, paused_agents=()):
        for table in ("runs", "pauses", "workers"):
            self.execute_sql(f"DELETE FROM errands.{table}")
        self.execute_sql("INSERT INTO errands.workers VALUES ('worker', '{}', 1, now(), now(), 'infinity')")
        self.execute_sql(INSERT_RUNS, runs=json.dumps(list(map(asdict, runs))))
        for agent in paused_agents:
            self.execute_sql("INSERT INTO errands.pauses VALUES (:agent, 'operator', '')", agent=agent)

    def select_runs(self, limit, max_ranks=ALL_RANKS, previous_tenant=""):
        return self.run_coroutine(select_next_runs(self.database, "worker", max_ranks, limit, previous_tenant))


@pytest.fixture(scope="module")
def store(errands_postgres):
    name = f"dispatch_{uuid.uuid4().hex}"
    url = f"{errands_postgres.url.rpartition('/')[0]}/{name}"
    run_with_database(errands_postgres.url, lambda database: database.fetch_rows(f"CREATE DATABASE {name}"))
    run_with_database(url, migrate)
    with asyncio.Runner() as runner:
        yield Store(url, runner, database := Database(url))
        runner.run(database.engine.dispose())


def build_id(index):
    return str(uuid.UUID(int=index + 1))


def generate_runs(rng):
    """In random order, so that the order of insertion differs from submission order."""
    tenants, ranks = rng.sample(TENANTS, rng.randint(1, len(TENANTS))), rng.sample(RANKS, rng.randint(1, 3))
    weights = [rng.choice([1, 3, 10]) for _ in tenants]
    statuses = ["ready"] * 8 + ["running"] * rng.choice([0, 1, 4]) + ["waiting", "deferred", "offered", "locked"]
    runs = [
        RunRow(
            build_id(index), rng.choice(AGENTS), *rng.choices(tenants, weights), rng.choice(ranks), rng.choice(statuses)
        )
        for index in range(rng.choice([5, 30, 100]))
    ]
    return rng.sample(runs, len(runs))


def compute_expected_runs(runs, paused_agents, max_ranks, previous_tenant):
    """All selectable runs in policy order. Within a rank, each selected run adds to the load of its tenant."""
    running_counts, queue_lengths, sort_keys = (
        Counter(run.tenant for run in runs if run.status == "running"),
        Counter(),
        {},
    )
    for run in sorted(runs, key=lambda run: run.id):
        if run.status == "ready" and run.agent not in paused_agents and run.rank <= max_ranks.get(run.agent, -1):
            load = running_counts[run.tenant] + queue_lengths[run.rank, run.tenant]
            queue_lengths[run.rank, run.tenant] += 1
            sort_keys[run] = run.rank, load, run.tenant <= previous_tenant, run.tenant
    return sorted(sort_keys, key=sort_keys.get)


def group_by_queue(runs):
    ids_by_queue = defaultdict(list)
    for run in runs:
        ids_by_queue[run.rank, run.tenant].append((run.id, run.agent))
    return dict(ids_by_queue)


@pytest.mark.parametrize("seed", range(100))
def test_selection_matches_the_reference_model(store, seed):
    rng = random.Random(seed)
    runs, paused_agents = generate_runs(rng), rng.sample(AGENTS, rng.choice([0, 0, 1]))
    max_ranks = {agent: rng.choice([9, 9, 9, 9, 5, -1]) for agent in rng.sample(AGENTS, rng.choice([2, 3, 3]))}
    limit, previous_tenant = rng.choice([1, 2, 3, 5, 8, 13, 21, 200]), rng.choice(TENANTS)
    store.reset(runs, paused_agents)

    with lock_run_rows(store.url, *(run.id for run in runs if run.status == "locked")):
        selected_runs = store.select_runs(limit, max_ranks, previous_tenant)

    expected_runs = compute_expected_runs(runs, paused_agents, max_ranks, previous_tenant)[:limit]
    assert group_by_queue(selected_runs) == group_by_queue(expected_runs)
    assert [run.rank for run in selected_runs] == [run.rank for run in expected_runs]


def test_successive_selections_rotate_through_the_tenants(store):
    store.reset([RunRow(build_id(index), tenant=tenant) for index, tenant in enumerate(["", "", *"aabb"])])
    tenants = [""]
    for _ in range(6):
        tenants += [run.tenant for run in store.select_runs(1, previous_tenant=tenants[-1])]
    assert tenants[1:] == ["a", "b", "", "a", "b", ""]


@pytest.mark.parametrize(
    "statement",
    [
        pytest.param("DELETE FROM errands.workers", id="released"),
        pytest.param("UPDATE errands.workers SET expires_at = now()", id="expired"),
    ],
)
def test_worker_without_a_lease_selects_nothing(store, statement):
    store.reset([RunRow(build_id(0))])
    store.execute_sql(statement)
    assert store.select_runs(10) == []


def test_promotion_makes_only_due_deferred_runs_selectable(store):
    store.reset([RunRow(build_id(index), status="deferred") for index in range(2)])
    store.execute_sql("UPDATE errands.runs SET due_at = now(), offered_at = now() WHERE id = :id", id=build_id(1))
    store.run_coroutine(promote_deferred_runs(store.database))
    assert [run.id for run in store.select_runs(10)] == [build_id(1)]


@pytest.mark.parametrize("tenant_count", [1, 7])
def test_eight_concurrent_selectors_get_full_disjoint_selections(store, tenant_count):
    async def run_eight_selectors(limit):
        selections = (select_next_runs(store.database, "worker", ALL_RANKS, limit, "") for _ in range(8))
        return await asyncio.gather(*selections)

    store.reset([RunRow(build_id(index)) for index in range(8)])
    store.run_coroutine(run_eight_selectors(1))  # Opens the connections, since a selection expires after two seconds.
    store.reset([RunRow(build_id(i), AGENTS[i % 3], TENANTS[i % tenant_count]) for i in range(80)])

    selections = store.run_coroutine(run_eight_selectors(10))

    assert sorted(run.id for selection in selections for run in selection) == list(map(build_id, range(80)))
