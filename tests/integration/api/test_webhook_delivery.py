"""Webhook delivery. The receiver records only requests that the Standard Webhooks library has verified."""

from datetime import UTC, datetime, timedelta

import pytest

from errands import Client
from errands.errors import Invalid
from errands.testing.process import wait_until


def wait_for_webhooks(receiver, run, count=1):
    wait_until(lambda: len(receiver.received[run.id]) >= count)
    return sorted(receiver.received[run.id], key=lambda body: body["seq"])


def find_failing_delivery(deployment, run):
    return next((delivery for delivery in deployment.client.failing_webhooks() if delivery.run_id == run.id), None)


def list_pending_deliveries(deployment, run):
    return deployment.execute_sql("SELECT * FROM errands.deliveries WHERE run_id = :id", id=run.id)


def test_each_webhook_type_carries_a_snapshot_of_the_run(deployment, receiver):
    waiting = deployment.run("refund é\0😀", webhook="billing")
    succeeded = deployment.wait_until_settled(deployment.client.approve(waiting, "toolu_1"))
    dead = deployment.run("wire", webhook="billing")
    cancelled = deployment.client.cancel(dead)
    bodies = wait_for_webhooks(receiver, waiting, 2) + wait_for_webhooks(receiver, dead, 2)
    assert [body["type"] for body in bodies] == ["run.waiting", "run.succeeded", "run.dead", "run.cancelled"]
    runs = [waiting, succeeded, dead, cancelled]
    assert [(body["seq"], body["run"]) for body in bodies] == [(run.seq, run.model_dump(mode="json")) for run in runs]
    assert len({body["id"] for body in bodies}) == 4


def test_delivery_is_queued_in_the_state_change_transaction(deployment, receiver, tenant):
    receiver.statuses_by_goal[tenant] = 500
    run = deployment.client.cancel(deployment.client.submit(tenant, agent="unassigned", webhook="billing"))
    assert [delivery.created_at for delivery in list_pending_deliveries(deployment, run)] == [run.finished_at]
    del receiver.statuses_by_goal[tenant]


def test_run_without_a_webhook_queues_no_delivery(deployment, receiver):
    run = deployment.run("Say hello")
    assert list_pending_deliveries(deployment, run) == receiver.received[run.id] == []


def test_tenant_endpoint_rejects_runs_of_other_tenants(deployment, tenant):
    with (
        Client(deployment.url, deployment.create_key("service", tenant)) as client,
        pytest.raises(Invalid, match="webhook"),
    ):
        client.submit("x", webhook="acme")


def test_tenant_endpoint_receives_runs_of_its_tenant(deployment, receiver):
    run = deployment.run("Say hello", tenant="acme", webhook="acme")
    assert [body["path"] for body in wait_for_webhooks(receiver, run)] == ["/acme"]


@pytest.mark.parametrize(
    ("status", "expected_error"), [(500, "HTTP 500"), (307, "HTTP 307"), (None, "ServerDisconnectedError")]
)
def test_failed_delivery_is_reported_and_retried_with_the_same_id(deployment, receiver, tenant, status, expected_error):
    def get_failure_count():
        return deployment.workers[0].get_metric("errands_webhook_deliveries_total", webhook="billing", outcome="failed")

    initial_failure_count, receiver.statuses_by_goal[tenant] = get_failure_count(), status
    run = deployment.run(tenant, webhook="billing")
    delivery = wait_until(lambda: find_failing_delivery(deployment, run))
    assert (delivery.webhook, delivery.type, delivery.error) == ("billing", "run.succeeded", expected_error)
    assert get_failure_count() > initial_failure_count
    assert deployment.api.get_metric("errands_failing_webhooks", webhook="billing", state="retrying") >= 1
    del receiver.statuses_by_goal[tenant]
    wait_until(lambda: not list_pending_deliveries(deployment, run))
    assert {(body["id"], body["path"]) for body in wait_for_webhooks(receiver, run, 2)} == {(delivery.id, "/billing")}


def backdate_delivery(deployment, run, hours):
    statement = """
        UPDATE errands.deliveries SET attempts = 30, created_at = now() - :hours * interval '1 hour', due_at = now()
        WHERE run_id = :id"""
    deployment.execute_sql(statement, id=run.id, hours=hours)


@pytest.fixture
def undelivered_run(deployment, receiver, tenant):
    """A run whose webhook has failed, and keeps failing while its goal is in `receiver.statuses_by_goal`."""
    receiver.statuses_by_goal[tenant] = 500
    run = deployment.run(tenant, webhook="billing")
    wait_until(lambda: find_failing_delivery(deployment, run))
    yield run
    receiver.statuses_by_goal.pop(tenant, None)
    deployment.execute_sql("DELETE FROM errands.deliveries WHERE run_id = :id", id=run.id)


def test_retry_backoff_is_capped_at_one_hour(deployment, undelivered_run):
    run = undelivered_run
    backdate_delivery(deployment, run, hours=23)
    wait_until(
        lambda: (
            timedelta(minutes=55)
            < find_failing_delivery(deployment, run).next_attempt_at - datetime.now(UTC)
            < timedelta(minutes=75)
        )
    )


def test_retries_stop_after_a_day_until_an_operator_retries(deployment, receiver, tenant, undelivered_run):
    run = undelivered_run
    backdate_delivery(deployment, run, hours=25)
    wait_until(lambda: find_failing_delivery(deployment, run).next_attempt_at is None)
    assert deployment.api.get_metric("errands_failing_webhooks", webhook="billing", state="given_up") == 1
    del receiver.statuses_by_goal[tenant]
    assert deployment.client.retry_webhooks("billing").count >= 1
    wait_until(lambda: not list_pending_deliveries(deployment, run))


def test_overdue_delivery_without_a_worker_is_reported(deployment):
    run = deployment.client.cancel(deployment.client.submit("x", agent="unassigned"))
    statement = """
        INSERT INTO errands.deliveries (run_id, webhook, run, due_at)
        SELECT id, 'removed', to_jsonb(runs), now() - interval '6 minutes' FROM errands.runs WHERE id = :id"""
    deployment.execute_sql(statement, id=run.id)
    assert "No worker has tried it" in find_failing_delivery(deployment, run).error
    assert deployment.api.get_metric("errands_failing_webhooks", webhook="removed", state="retrying") == 1


def test_slow_receiver_delays_neither_runs_nor_other_endpoints(deployment, receiver, tenant):
    slow_runs = deployment.client.submit_many(["x"] * 100, agent="unassigned", webhook="slow", tenant=tenant)
    deployment.client.cancel_all({"tenant": tenant})
    wait_until(lambda: any(receiver.received[run.id] for run in slow_runs))
    assert wait_for_webhooks(receiver, deployment.run("Say hello", webhook="billing"))[0]["type"] == "run.succeeded"
    assert deployment.workers[0].get_metric("errands_webhook_deliveries_total", webhook="slow") == 0
    receiver.slow_endpoint_released.set()
    wait_until(lambda: all(receiver.received[run.id] for run in slow_runs))
