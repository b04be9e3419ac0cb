"""Opening, outages and closing of toolsets."""

import pytest

from errands.testing.process import wait_until
from errands.testing.script import call

STOCK_CALL = call("count_stock", {"sku": "S-1"}, "only")


@pytest.fixture
def pool_worker(start_worker, tmp_path):
    """A worker whose toolset is available from the start."""
    (tmp_path / "available").touch()
    return start_worker("pooled", POOL_DIRECTORY=str(tmp_path), POOL_KEY="pool-canary")


def test_unavailable_toolset_delays_only_its_agents_until_it_opens(deployment, model, runner, start_worker, tmp_path):
    worker = start_worker("pooled", "plain", POOL_DIRECTORY=str(tmp_path), POOL_KEY="pool-canary")
    delayed_run = runner.submit_calls(STOCK_CALL, agent="pooled")
    detail = wait_until(lambda: (run := deployment.client.get(delayed_run)).state == "queued" and run.detail)
    assert detail == "A toolset is down. pool: ConnectionError: no connection with [secret]"
    assert model.requests == []
    model.script = ["Hello."]
    assert deployment.run("Say hello.", agent="plain").answer == "Hello."

    second_run = runner.submit_calls(STOCK_CALL, agent="pooled")
    (tmp_path / "available").touch()
    deployment.wait_until_settled(second_run)
    assert runner.wait_for_results(delayed_run) == runner.wait_for_results(second_run) == {"only": ("3 of S-1", False)}
    assert "canary" not in worker.log.read_text()


def test_toolset_options_apply_to_its_tools(model, runner, pool_worker):
    run = runner.submit_calls(STOCK_CALL, agent="pooled")
    runner.wait_for_results(run)
    assert model.requests[-1].body["tools"][0]["description"] == "The warehouse.\n\nCount an item."
    assert runner.list_event_steps(run, "start") == []  # The config sets idempotent = true.


def test_toolset_is_opened_once_and_closed_at_shutdown(runner, pool_worker, tmp_path):
    for _ in range(2):
        runner.wait_for_results(runner.submit_calls(STOCK_CALL, agent="pooled"))
    assert (tmp_path / "lifecycle.log").read_text() == "opened\n"
    pool_worker.terminate()
    assert pool_worker.wait() == 0
    assert (tmp_path / "lifecycle.log").read_text() == "opened\nclosed\n"
    assert "canary" not in pool_worker.log.read_text()


def test_toolset_outage_beyond_outage_seconds_is_a_redrivable_dead_letter(deployment, runner, start_worker, tmp_path):
    env = {"POOL_DIRECTORY": str(tmp_path), "POOL_KEY": "pool-canary"}
    start_worker("pooled_outage", OUTAGE_SECONDS="1", **env)
    run = runner.run_calls(STOCK_CALL, agent="pooled_outage")
    assert (run.state, run.reason, run.turns) == ("dead", "tools_unavailable", 0)
    assert run.detail == "pool: ConnectionError: no connection with [secret]"
    (tmp_path / "available").touch()
    wait_until((tmp_path / "lifecycle.log").exists)
    assert runner.wait_for_results(deployment.client.redrive(run)) == {"only": ("3 of S-1", False)}
