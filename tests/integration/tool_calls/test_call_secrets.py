"""Secrets and content stay out of the trail, the model's requests and the logs."""

import json

import pytest

from errands.testing.process import wait_until
from errands.testing.script import call


@pytest.mark.parametrize("mode", ["return", "raise", "repr"])
@pytest.mark.parametrize("variable", ["SHOP_ACCESS", "POOL_KEY", "UNUSED_URL", "ANTHROPIC_API_KEY"])
def test_secret_is_masked_in_trail_request_and_log(deployment, model, runner, variable, mode):
    run = runner.submit_calls(call("leak_variable", {"variable": variable, "mode": mode}, "only"))
    assert "[secret]" in runner.wait_for_results(run)["only"][0]
    all_output = str([deployment.client.steps(run), model.requests[-1].body, deployment.workers[0].log.read_text()])
    assert "canary" not in all_output and deployment.env["ANTHROPIC_API_KEY"] not in all_output


def test_output_of_a_tool_and_its_subprocesses_becomes_log_lines(deployment, runner):
    runner.call_tool("print_output")
    worker = deployment.workers[0]
    expected_lines = {"from the tool", "from its stderr", "from a child: [secret]", "\ufffd unfinished"}
    wait_until(lambda: expected_lines <= {line["text"] for line in worker.read_logs() if line["event"] == "output"})
    assert all(json.loads(line)["event"] for line in worker.log.read_text().split("\n")[:-1])


def test_call_is_logged_with_ids_and_without_content(deployment, runner):
    run = runner.submit_calls(call("echo_truncated", {"text": "confidential"}, "logged"))
    runner.wait_for_results(run)
    [line] = [
        line for line in deployment.workers[0].read_logs() if line.get("run_id") == run.id and line["event"] == "call"
    ]
    assert {"tool_use_id": "logged", "tool": "echo_truncated", "turn": 1, "outcome": "ok"}.items() <= line.items()
    assert "confidential" not in deployment.workers[0].log.read_text()
