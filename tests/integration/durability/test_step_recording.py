"""A step is committed before it takes effect, and a rejected write fails only its own run."""

import pytest

from errands.testing import Reply
from errands.testing.process import wait_until
from support.cluster import CONFIG, build_call  # noqa: F401
from support.postgres_fault_proxy import PostgresFaultProxy
from support.scripted_runner import GatedReply

OPTIONS = {"workers": 0}


@pytest.fixture(scope="module", autouse=True)
def proxy(module_deployment):
    deployment, _ = module_deployment
    with PostgresFaultProxy(deployment.database_url) as proxy:
        deployment.start_worker(ERRANDS_DATABASE_URL=proxy.url)
        yield proxy


@pytest.mark.parametrize(
    ("tool", "marker", "expected_calls"),
    [("read_record", '"tool_use"', []), ("send_message", '"start"', []), ("send_message", '"tool_result"', ["a"])],
)
def test_run_does_not_proceed_until_its_commit_is_confirmed(
    deployment, runner, cluster, proxy, tool, marker, expected_calls
):
    fault = proxy.inject_fault(marker, "slow")
    run = runner.submit(Reply(build_call(tool, "a")))
    wait_until(fault.triggered.is_set)

    cluster.wait_for_lease_renewals(deployment.workers[0], seconds=0.3)
    assert (runner.call_log.list_names(), len(runner.get_requests(run))) == (expected_calls, 1)

    fault.released.set()
    assert runner.wait_for_outcomes(run) == ["succeeded"]


@pytest.mark.parametrize(
    "rejected_reply", [Reply(build_call("send_message", "rejected")), "rejected"], ids=["action", "answer"]
)
def test_step_rejected_by_postgres_fails_only_its_own_run(deployment, model, runner, rejected_reply):
    deployment.execute_sql("ALTER TABLE errands.steps ADD CHECK (body NOT LIKE '%\"rejected\"%') NOT VALID")
    runs = [runner.submit(GatedReply(rejected_reply if n == 3 else "Done.")) for n in range(7)]
    wait_until(lambda: all(map(runner.get_requests, runs)))

    runner.gate.open()

    assert runner.wait_for_outcomes(*runs) == [*["succeeded"] * 3, "internal_error", *["succeeded"] * 3]
    assert (len(model.requests), runner.call_log.list_names()) == (7, [])


def test_worker_releases_a_run_that_it_holds_but_is_not_executing(deployment, runner):
    run = runner.submit(not_before="2999-01-01T00:00:00Z")

    query = "UPDATE errands.runs SET state = 'running', holder = (SELECT id FROM errands.workers) WHERE id = :id"
    deployment.execute_sql(query, id=run.id)

    assert runner.wait_for_outcomes(run) == ["succeeded"]
