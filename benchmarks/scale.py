"""Time each operation with 10,000 runs stored, and again with 1,000,000 runs and 10,000,000 steps.

Also time the selection of 200 runs from 1,000,000 queued runs.
"""

import asyncio
import re
import statistics
import sys
import time
from argparse import ArgumentParser
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime, timedelta
from functools import partial

import httpx2

from benchmarks.deployment import start_deployment
from benchmarks.peers import format_table
from errands.broker.notifications import Broker
from errands.domain.events import Claim
from errands.domain.steps import build_event_step
from errands.store.database import Database
from errands.store.dispatch import PRIORITY_RANKS, load_claimable_runs, promote_deferred_runs, select_next_runs
from errands.store.lease_renewal import Lease, renew_lease
from errands.store.leases import list_cancel_requests, list_dead_workers, list_held_runs
from errands.store.pauses import list_pauses
from errands.store.trail_writer import StateChange, TrailWriter
from errands.testing import Reply, Request, call, thinking
from errands.testing.deployment import Deployment
from errands.toolkit.postgres import connect_to_postgres

AGENTS = ["default", "reports", "rare"]
CONFIG = "".join(f'[agents.{name}]\ntools = ["benchmarks.implementations.tools:lookup"]\n' for name in AGENTS)
WORKER_ID = "benchmark"
MAX_RANKS = dict.fromkeys(AGENTS, PRIORITY_RANKS["low"])
SELECTION_SIZE, SELECTION_COUNT, SELECTION_TARGET_MS = 200, 50, 20
TENANT_COUNTS, RUNNING_COUNTS = (10_000, 1), (0, 1000)
MIN_RUN_COUNT = len(RUNNING_COUNTS) * (SELECTION_COUNT + 1) * SELECTION_SIZE + max(RUNNING_COUNTS)
# Copies of a queued run, without its steps. Ids ascend in submission order, and tenants alternate.
QUEUE_RUNS_SQL = """
    INSERT INTO errands.runs (id, agent, tenant, priority, rank, seq, hash, model, limits, metadata, created_at,
        due_at, offered_at)
    SELECT CAST(lpad(to_hex(n), 32, '0') AS uuid), agent, 'tenant-' || n % :tenant_count, priority, rank, seq, hash,
        model, limits, metadata, created_at, due_at, offered_at
    FROM errands.runs, generate_series(1, CAST(:count AS integer)) AS n WHERE id = :id"""
START_RUNS_SQL = """
    UPDATE errands.runs SET state = 'running', holder = :holder
    WHERE id = ANY (ARRAY(SELECT id FROM errands.runs WHERE state = 'queued' ORDER BY id LIMIT :count))"""
FINISH_RUNS_SQL = """
    UPDATE errands.runs SET state = 'cancelled', finished_at = now() WHERE id = ANY (CAST(:ids AS uuid[]))"""
# Copies of a real run, spread over 30 days, 200 tenants and 50 batches. Their chains do not verify.
COPY_RUN_SQL = """
    WITH copies AS (
        INSERT INTO errands.runs
        SELECT copy.* FROM errands.runs AS run, generate_series(1, CAST(:count AS integer)) AS n,
            LATERAL (SELECT now() - interval '30 days' * (1 - n / CAST(:count AS float)) AS at) AS made,
            lpad(to_hex(CAST(extract(epoch FROM at) * 1000 AS bigint)), 12, '0') AS prefix,
            jsonb_populate_record(run, jsonb_build_object(
                'id', prefix || left(md5(random() || ''), 20), 'idempotency_key', gen_random_uuid(),
                'created_at', at, 'finished_at', at, 'tenant', 'tenant-' || n % 200,
                'agent', CASE WHEN n % 1000 = 0 THEN 'rare' WHEN n % 3 = 0 THEN 'reports' ELSE 'default' END,
                'metadata', jsonb_build_object(
                    'batch', 'batch-' || n * 50 / :count, 'campaign', n * 50 / :count, 'source', 'web', 'order', n)
            )) AS copy
        WHERE run.id = :id RETURNING id
    )
    INSERT INTO errands.steps SELECT id, at, seq, turn, kind, is_error, tool_use_id, tool, salt, digest, hash, body
    FROM copies, errands.steps WHERE run_id = :id ORDER BY id, seq"""


def script(send_request: Request) -> Reply | str:
    lookup_call = call("lookup", {"key": "order", "size": 100})
    return "It has shipped." if send_request.turn else Reply(thinking("I will look."), "Looking it up.", lookup_call)


def populate_database(deployment: Deployment, run_count: int) -> str:
    """Store `run_count` runs, of which 10% are queued and 5% dead. Return the id of a succeeded run."""
    succeeded_run, dead_run = deployment.run("Where is it?"), deployment.run("Where is it?", limits={"max_turns": 1})
    deployment.workers[0].terminate()
    deployment.execute_sql(COPY_RUN_SQL, id=succeeded_run.id, count=run_count * 85 // 100)
    deployment.execute_sql(COPY_RUN_SQL, id=dead_run.id, count=run_count * 5 // 100)
    deployment.client.submit_many(f"Goal {index}" for index in range(run_count // 10))
    deployment.execute_sql("VACUUM ANALYZE")  # As autovacuum would have, over those 30 days.
    return succeeded_run.id


def list_urls(run_id: str) -> list[str]:
    day = datetime.now(UTC).date() - timedelta(days=20)
    filters = [
        *(f"state={state}" for state in ("queued", "running", "succeeded", "dead", "cancelled")),
        *("agent=default", "agent=rare", "reason=max_turns", "reason=refusal", "tenant=tenant-7", "tenant=nobody"),
        *(f"since={day}T00:00:00Z", f"until={day}T00:00:00Z"),
        *("metadata.source=web", "metadata.batch=batch-3", "metadata.campaign=3"),
        *("metadata.order=77", "metadata.order=none"),
        *("agent=rare&state=dead", "agent=reports&state=queued", "tenant=tenant-7&state=dead&agent=default"),
    ]
    return [
        *("/v1/runs", *(f"/v1/runs?{filter}" for filter in filters), f"/v1/runs/{run_id}/steps"),
        *("/v1/summary?metadata.batch=batch-3", "/v1/dead-letters", "/v1/status"),
        *("/console", "/console/runs", "/console/runs?state=dead", f"/console/runs/{run_id}"),
        *("/console/dead-letters", "/console/approvals"),
    ]


async def acquire_lease(database_url: str) -> None:
    """Only a worker with a lease can select or claim runs."""
    connection = await connect_to_postgres(database_url, apply_schema=False)
    try:
        await renew_lease(connection, Lease(WORKER_ID, AGENTS, SELECTION_SIZE, 3600))
    finally:
        await connection.close()


async def measure_selections(database_url: str) -> list[float]:
    """Return the milliseconds of each selection, except the first, which also connects and plans the queries."""
    await acquire_lease(database_url)
    durations, previous_tenant = [], ""
    async with Database(database_url) as database:
        for _ in range(SELECTION_COUNT + 1):
            started_at = time.perf_counter()
            runs = await select_next_runs(database, WORKER_ID, MAX_RANKS, SELECTION_SIZE, previous_tenant)
            durations.append(1000 * (time.perf_counter() - started_at))
            assert len(runs) == SELECTION_SIZE, f"selected {len(runs)} runs, expected {SELECTION_SIZE}"
            previous_tenant = runs[-1].tenant
            await database.fetch_rows(FINISH_RUNS_SQL, ids=[run.id for run in runs])
    return durations[1:]


async def measure_operations(deployment: Deployment, run_id: str) -> dict[str, float]:
    key = deployment.env["ERRANDS_API_KEY"]
    await acquire_lease(deployment.database_url)
    async with (
        httpx2.AsyncClient(base_url=deployment.url, headers={"authorization": f"Bearer {key}"}, timeout=60) as http,
        Database(deployment.database_url) as database,
        Broker(deployment.redis.url) as broker,
    ):
        csrf_token = re.findall(r'name="csrf" value="([^"]+)"', (await http.get("/console/login")).text)[0]
        await http.post("/console/login", data={"key": key, "csrf": csrf_token})
        writer = TrailWriter(database, broker, [])
        queued_ids = [run.id for run in await select_next_runs(database, WORKER_ID, MAX_RANKS, 100, "")]

        async def send_request(url: str, body: object = None) -> None:
            (await http.request("POST" if body else "GET", url, json=body)).raise_for_status()

        async def claim_run() -> None:
            (snapshot,) = await load_claimable_runs(database, WORKER_ID, [queued_ids.pop()])
            assert snapshot
            claim = build_event_step(Claim(worker=WORKER_ID))
            await writer.append(snapshot, [claim], StateChange("claim", holder=WORKER_ID))

        async def run_maintenance_queries() -> None:
            await list_cancel_requests(database, WORKER_ID)
            await list_dead_workers(database, WORKER_ID, 5)
            await list_held_runs(database, WORKER_ID)
            await promote_deferred_runs(database)
            await list_pauses(database)

        operations: dict[str, Callable[[], Awaitable[None]]] = {
            "submission": partial(send_request, "/v1/runs", {"goal": "One more", "metadata": {"source": "web"}}),
            "claim": claim_run,
            "maintenance": run_maintenance_queries,
            "scrape": partial(send_request, f"http://127.0.0.1:{deployment.api.metrics_port}/metrics"),
            **{
                re.sub(r"[\da-f-]{36}|\d{4}-[^&]*Z", "...", url): partial(send_request, url)
                for url in list_urls(run_id)
            },
        }
        return {name: await measure_median_ms(operation) for name, operation in operations.items()}


async def measure_median_ms(operation: Callable[[], Awaitable[None]]) -> float:
    """Return the median duration of `operation`, excluding the first repeats, in which Postgres changes its plan."""
    durations = []
    for _ in range(15):
        started_at = time.perf_counter()
        await operation()
        durations.append(1000 * (time.perf_counter() - started_at))
    return statistics.median(durations[7:])


def report_selection(run_count: int) -> bool:
    """Print a table, and return whether every median meets the target."""
    rows = []
    for tenant_count in TENANT_COUNTS:
        with start_deployment(CONFIG, "benchmarks.scale:script", workers=0) as deployment:
            run_id = deployment.client.submit("Where is it?").id
            deployment.execute_sql(QUEUE_RUNS_SQL, id=run_id, count=run_count, tenant_count=tenant_count)
            deployment.client.cancel(run_id)
            for running_count in RUNNING_COUNTS:
                deployment.execute_sql(START_RUNS_SQL, holder=WORKER_ID, count=running_count)
                deployment.execute_sql("VACUUM ANALYZE errands.runs")
                durations = asyncio.run(measure_selections(deployment.database_url))
                median_ms = statistics.median(durations)
                rows.append(
                    {
                        "tenants": f"{tenant_count:,}",
                        "running": f"{running_count:,}",
                        "median ms": f"{median_ms:.1f}",
                        "worst ms": f"{max(durations):.1f}",
                        "target": "met" if median_ms < SELECTION_TARGET_MS else "MISSED",
                    }
                )
    print(f"{SELECTION_COUNT} selections of {SELECTION_SIZE} runs from {run_count:,} queued runs")
    print(format_table(rows), flush=True)
    return all(row["target"] == "met" for row in rows)


def report_operations(max_run_count: int) -> bool:
    """Print a table, and return whether every operation meets its target."""
    results = []
    for run_count in (max_run_count // 100, max_run_count):
        with start_deployment(CONFIG, "benchmarks.scale:script") as deployment:
            run_id = populate_database(deployment, run_count)
            print(
                f"{run_count:,} runs, {deployment.execute_sql('SELECT count(*) FROM errands.steps')[0][0]:,} steps",
                flush=True,
            )
            results.append(asyncio.run(measure_operations(deployment, run_id)))
    small_latencies, large_latencies = results
    meets_target = {name: large_latencies[name] <= max(2 * small_latencies[name], 100) for name in small_latencies}
    rows = [
        {
            "operation": f"`{name}`",
            "small ms": f"{small_latencies[name]:.1f}",
            "large ms": f"{large_latencies[name]:.1f}",
        }
        | {"target": "met" if meets_target[name] else "MISSED"}
        for name in small_latencies
    ]
    print(format_table(rows))
    return all(meets_target.values())


def main() -> None:
    reports = {"selection": report_selection, "operations": report_operations}
    parser = ArgumentParser(prog="python -m benchmarks.scale", description=__doc__)
    parser.add_argument("--runs", type=int, default=1_000_000, help="the larger run count; needs 5 kB of disk per run")
    parser.add_argument("--only", choices=reports, help="run one of the two measurements")
    options = parser.parse_args()
    if options.runs < MIN_RUN_COUNT:
        parser.error(f"--runs must be at least {MIN_RUN_COUNT}, not {options.runs}")
    results = [report(options.runs) for name, report in reports.items() if options.only in (None, name)]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
