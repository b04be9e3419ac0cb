"""Control of a deployment's workers, Redis and Celery for the durability tests, with its fixtures."""

import asyncio
import uuid
from pathlib import Path

import celery
import pytest
import redis

from errands.services.audit import verify_runs
from errands.store.database import Database
from errands.testing import Reply, call
from errands.testing.process import wait_until

CONFIG = Path(__file__).with_name("durability.toml")
QUEUED_CHANNEL = "errands.queued.0"


def build_call(tool_name, name, **input):
    """A call to one of `durability_tools`. `name` is both its tool_use_id and its name in the call log."""
    return call(tool_name, {"name": name, **input}, id=name)


class ClusterController:
    def __init__(self, runner):
        self._runner, self._deployment = runner, runner.deployment
        self.redis = redis.Redis.from_url(self._deployment.redis.url)
        self.celery = celery.Celery(broker=self._deployment.redis.url, set_as_current=False)

    def ensure_single_worker(self, *options):
        """Return a worker with `options`, reusing a live one if possible, and kill all other workers."""
        live_workers = [worker for worker in self._deployment.workers if worker.poll() is None]
        reused_worker = next((worker for worker in live_workers if worker.arguments[1:] == options), None)
        for worker in live_workers:
            if worker is not reused_worker:
                worker.kill()
        return reused_worker or self._deployment.start_worker(*options)

    def kill_workers(self):
        for worker in self._deployment.workers:
            worker.kill()

    def restart_exited_worker(self):
        """Start a new worker if the newest has exited, as a process supervisor would."""
        if self._deployment.workers[-1].poll() is not None:
            self._deployment.workers.append(self._deployment.start_process("worker"))

    def wait_for_lease_renewals(self, worker, seconds):
        """Wait until `worker` has held its lease continuously for `seconds` more."""
        query = """
            SELECT id FROM errands.workers WHERE split_part(id, ':', 2) = :pid AND expires_at > now()
                AND now() > greatest(unbroken_since, :since) + :seconds * interval '1 second'"""
        execute_sql = self._deployment.execute_sql
        [(since,)] = execute_sql("SELECT now()")
        wait_until(lambda: execute_sql(query, pid=str(worker.pid), since=since, seconds=float(seconds)))

    def wait_until_notification_is_published(self):
        """Submit runs until Redis relays the API's notification of one, and return them."""
        runs = []
        with self.redis.pubsub() as subscription:
            subscription.subscribe(QUEUED_CHANNEL)
            assert subscription.get_message(timeout=30)["type"] == "subscribe"
            message = wait_until(lambda: runs.append(self._runner.submit()) or subscription.get_message(timeout=1))
        assert message["data"] == b"default"
        return runs

    def wait_until_worker_uses_redis(self):
        """Wait until the only worker has subscribed to notifications and has consumed a Celery message."""
        wait_until(lambda: self.redis.pubsub_numsub(QUEUED_CHANNEL)[0][1] == 1)
        self.deliver_messages(str(uuid.uuid4()))

    def deliver_messages(self, *run_ids):
        """Publish a Celery message for each run id, and wait until the only worker has received them all."""

        def count_received():
            return sum(self.inspect_worker("stats").get("total", {}).values())

        initial_count = count_received()
        for run_id in run_ids:
            self.celery.send_task("errands.work", [run_id], queue="errands.default")
        wait_until(lambda: count_received() >= initial_count + len(run_ids))

    def inspect_worker(self, command):
        """The only worker's reply to a Celery `inspect` command."""
        with self.celery.connection() as connection:
            inspect = self.celery.control.inspect(limit=1, connection=connection)
            return next(iter(wait_until(getattr(inspect, command)).values()))

    def list_active_run_ids(self):
        return [task["args"][0] for task in self.inspect_worker("active")]

    def fill_slots(self, slot_count):
        """Start `slot_count` endless runs, and assert that each executes in a Celery task."""
        runs = [self._runner.submit(Reply("Still thinking.", fault="pings")) for _ in range(slot_count)]
        wait_until(lambda: all(map(self._runner.get_requests, runs)))
        assert {run.id for run in runs} <= set(self.list_active_run_ids())
        return runs


async def list_trail_faults(database_url):
    async with Database(database_url) as database:
        return [fault async for _, fault in verify_runs(database, [], []) if fault]


@pytest.fixture
def runner(runner):
    """After the test, cancels its runs and verifies that no trail has a missing or duplicate step."""
    yield runner
    runner.gate.open()
    runner.client.cancel_all({"metadata": runner.metadata})
    assert asyncio.run(list_trail_faults(runner.deployment.database_url)) == []


@pytest.fixture
def cluster(runner):
    cluster = ClusterController(runner)
    yield cluster
    cluster.redis.close()
