"""Each step is committed exactly once, wherever a Postgres connection drops."""

from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

from errands.testing import Reply
from errands.testing.process import allocate_port, wait_until
from support.cluster import CONFIG, build_call  # noqa: F401
from support.postgres_fault_proxy import PostgresFaultProxy

OPTIONS = {"workers": 0}
EXPECTED_STEP_TYPES = [
    "goal",
    "submit",
    "claim",
    "version",
    "reply",
    "action",
    "start",
    "observation",
    "reply",
    "answer",
]


@pytest.fixture(scope="module", autouse=True)
def proxy(module_deployment):
    """A fault proxy that both the API and the worker connect through."""
    deployment, _ = module_deployment
    with PostgresFaultProxy(deployment.database_url) as proxy:
        deployment.env["ERRANDS_DATABASE_URL"] = proxy.url
        deployment.api.kill()
        worker = deployment.start_process("worker")
        deployment.start_api()
        worker.wait_until_ready()
        yield proxy


def list_step_types(deployment, run):
    return [step.content["type"] if step.kind == "event" else step.kind for step in deployment.client.steps(run)]


@pytest.mark.parametrize("mode", ["before", "after", "late"])
@pytest.mark.parametrize("marker", ['"submit"', '"claim"', '"tool_use"', '"start"', '"tool_result"', "Done."])
def test_connection_drop_at_any_commit_records_each_step_once(deployment, model, runner, proxy, marker, mode):
    fault = proxy.inject_fault(marker, mode)
    run = runner.submit(Reply(build_call("send_message", "a")), "Done.")

    assert runner.wait_for_outcomes(run) == ["succeeded"]
    assert fault.triggered.is_set()
    if mode == "late":
        fault.released.set()
        wait_until(fault.completed.is_set)

    assert list_step_types(deployment, run) == EXPECTED_STEP_TYPES
    assert (runner.call_log.list_names(), len(model.requests)) == (["a"], 2)
    output_tokens = [reply["usage"]["output_tokens"] for reply in runner.list_events(run, "reply")]
    assert [listed_run.usage.output_tokens for listed_run in deployment.client.runs(metadata=run.metadata)] == [
        sum(output_tokens)
    ]


@pytest.mark.parametrize("mode", ["before", "after"])
def test_connection_drop_at_a_redrive_records_it_once(deployment, runner, proxy, mode):
    run = runner.submit(Reply(build_call("send_message", "a")), limits={"max_turns": 1})
    assert runner.wait_for_outcomes(run) == ["max_turns"]
    fault = proxy.inject_fault('"redrive"', mode)

    deployment.client.redrive(run)

    assert fault.triggered.is_set()
    assert runner.wait_for_outcomes(run) == ["succeeded"]
    assert len(runner.list_events(run, "redrive")) == 1


def test_run_starts_when_the_api_dies_between_commit_and_publish(deployment, runner, proxy):
    api = deployment.start_process("api", "--port", str(port := allocate_port())).wait_until_ready()
    submission, headers = runner.build_submission(), {"authorization": f"Bearer {deployment.env['ERRANDS_API_KEY']}"}
    fault = proxy.inject_fault('"submit"', "slow")
    with ThreadPoolExecutor() as executor, httpx2.Client(headers=headers, trust_env=False, timeout=60) as http:
        response_future = executor.submit(http.post, f"http://127.0.0.1:{port}/v1/runs", json=submission)
        wait_until(fault.triggered.is_set)
        api.kill()
        fault.released.set()
        assert isinstance(response_future.exception(), httpx2.TransportError)

    assert runner.wait_for_outcomes(*deployment.client.runs(metadata=submission["metadata"])) == ["succeeded"]
