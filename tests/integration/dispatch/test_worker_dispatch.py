"""The order in which a worker starts runs, and their Celery tasks."""

import asyncio

from errands.broker.notifications import Broker
from errands.domain.events import EVENT_CLASSES
from errands.domain.steps import StepRecord
from errands.store.database import Database
from errands.store.snapshots import find_snapshot
from errands.store.trail_writer import TrailWriter
from errands.testing.process import wait_until
from support.cluster import CONFIG  # noqa: F401
from support.scripted_runner import ENDLESS_REPLY

OPTIONS = {"workers": 0, "env": {"LEASE_SECONDS": "5"}}


def wait_for_requests(runner, runs):
    wait_until(lambda: all(map(runner.get_requests, runs)))


async def append_unknown_event(deployment, run):
    async with Database(deployment.database_url) as database, Broker(deployment.redis.url) as broker:
        step = StepRecord.from_data("event", {"type": "from_a_later_release"})
        await TrailWriter(database, broker, []).append(await find_snapshot(database, run.id), [step])


def test_batch_starts_in_submission_order(runner, cluster, model):
    cluster.ensure_single_worker("--concurrency", "1")
    runs = runner.submit_sequences(30, "Done.")

    assert set(runner.wait_for_outcomes(*runs)) == {"succeeded"}
    assert [request.goal for request in model.requests] == [run.goal for run in runs]


def test_trail_with_an_unknown_event_stays_queued_and_unchanged(deployment, runner, cluster):
    cluster.kill_workers()
    run = runner.submit()
    asyncio.run(append_unknown_event(deployment, run))
    original_run, original_steps = runner.get_run(run), runner.client.steps(run)

    worker = deployment.start_worker("--concurrency", "1")
    wait_until(lambda: any(line.get("type") == "from_a_later_release" for line in worker.read_logs()))
    runner.assert_succeeds(runner.submit())

    assert deployment.execute_sql("SELECT min_event_types FROM errands.runs WHERE id = :id", id=run.id) == [
        (len(EVENT_CLASSES) + 1,)
    ]
    deployment.execute_sql("UPDATE errands.runs SET offered_at = now() WHERE id = :id", id=run.id)
    runner.assert_succeeds(runner.submit())
    assert sum(line.get("type") == "from_a_later_release" for line in worker.read_logs()) == 1
    assert original_run.state == "queued"
    assert (runner.get_run(run), runner.client.steps(run)) == (original_run, original_steps)


def test_new_tenant_gets_the_next_free_slot_despite_a_backlog(runner, cluster, model):
    cluster.ensure_single_worker("--concurrency", "3")
    backlog = runner.submit_sequences(50, ENDLESS_REPLY, tenant="a")
    wait_for_requests(runner, backlog[:3])
    run = runner.submit(ENDLESS_REPLY, tenant="b")

    runner.client.cancel(backlog[0])
    wait_until(lambda: len(model.requests) > 3)

    assert [request.goal for request in model.requests[3:]] == [run.goal]


def test_every_running_run_is_an_active_celery_task(runner, cluster):
    cluster.ensure_single_worker("--concurrency", "3")
    runs = runner.submit_sequences(5, ENDLESS_REPLY)
    wait_for_requests(runner, runs[:3])

    assert sorted(cluster.list_active_run_ids()) == [run.id for run in runs[:3]]


def test_run_started_during_a_redis_outage_is_an_active_celery_task(deployment, runner, cluster):
    cluster.ensure_single_worker("--concurrency", "3")
    cluster.inspect_worker("ping")
    deployment.redis.kill()
    try:
        run = runner.submit(ENDLESS_REPLY)
        wait_for_requests(runner, [run])
    finally:
        deployment.redis.start()

    assert cluster.list_active_run_ids() == [run.id]
