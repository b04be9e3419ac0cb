"""Daily budgets under concurrency, and the spend that `status` reports."""

import asyncio
from pathlib import Path
from threading import Event

import pytest

from errands import Client
from errands.testing import Reply
from errands.testing.process import wait_until
from support.trail_queries import count_states

CONFIG = Path(__file__).with_name("errands.toml")


@pytest.mark.parametrize(
    "usage", [{"input_tokens": 40_000, "output_tokens": 16_000}, {"input_tokens": 120_000, "output_tokens": 0}], ids=str
)
def test_daily_budget_is_enforced_across_two_workers(deploy, scripted_model, usage):
    scripted_model.script = [Reply("Done.", usage=usage, delay=1)]  # $0.24
    deployment = deploy(CONFIG, workers=2)
    deployment.client.submit_many(["Answer."] * 500, agent="budgeted")
    wait_until(
        lambda: (
            deployment.api.get_metric("errands_paused", cause="daily_budget")
            and "running" not in count_states(deployment)
        )
    )
    assert 5 <= 0.24 * len(scripted_model.requests) < 8
    assert count_states(deployment).keys() == {"queued", "succeeded"}


def test_budget_reservations_delay_runs_and_are_released_when_their_worker_dies(deploy, scripted_model):
    may_answer = Event()

    async def script(_):
        while not may_answer.is_set():
            await asyncio.sleep(0.02)
        return "Done."

    scripted_model.script = script
    deployment = deploy(CONFIG)
    runs = deployment.client.submit_many(["Answer."] * 100, agent="budgeted")
    # Before the first reply, each reserves $0.25.
    wait_until(lambda: count_states(deployment) == {"running": 100} and len(scripted_model.requests) == 20)
    delayed_run = next(
        run
        for run in runs
        if not deployment.execute_sql("SELECT reserved_usd FROM errands.runs WHERE id = :id", id=run.id)[0][0]
    )
    deployment.client.cancel(delayed_run)
    assert deployment.wait_until_settled(delayed_run).state == "cancelled"
    assert len(scripted_model.requests) == 20 and not deployment.api.get_metric("errands_paused")
    deployment.workers[0].kill()
    may_answer.set()
    deployment.start_worker()
    wait_until(lambda: count_states(deployment) == {"succeeded": 99, "cancelled": 1})
    assert deployment.execute_sql("SELECT count(reserved_usd) FROM errands.runs") == [(0,)]


@pytest.fixture
def deployment_with_spend(deploy, scripted_model):
    scripted_model.script = [Reply("Done.", usage={"input_tokens": 125_000, "output_tokens": 0})]  # $0.25
    deployment = deploy(CONFIG)
    for tenant, agent in [("acme", "default"), ("acme", "default"), ("globex", "default"), ("globex", "other")]:
        deployment.run("Answer.", tenant=tenant, agent=agent)
    return deployment


def test_status_shows_a_tenant_only_its_own_spend(deployment_with_spend):
    deployment = deployment_with_spend
    with Client(deployment.url, deployment.create_key("viewer", tenant="acme")) as tenant_client:
        assert [(agent.name, agent.cost_usd_today) for agent in tenant_client.status().agents] == [("default", 0.5)]


def test_status_includes_the_spend_of_a_removed_agent(deployment_with_spend, tmp_path):
    deployment = deployment_with_spend
    (tmp_path / "errands.toml").write_text("[agents.default]")
    deployment.api.kill()
    deployment.env["ERRANDS_CONFIG"] = str(tmp_path / "errands.toml")
    deployment.start_api()
    costs = {agent.name: agent.cost_usd_today for agent in deployment.client.status().agents}
    assert costs == {group.agent: group.usage.cost_usd for group in deployment.client.summary("agent")}
    assert (
        sum(hour.cost_usd for hour in deployment.client.status().hours)
        == deployment.api.get_metric("errands_cost_usd_today")
        == 1
    )
