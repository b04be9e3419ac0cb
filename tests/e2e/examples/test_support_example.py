"""The agent in examples/support, from a request to its result."""

import json
import runpy
import uuid

import pytest

from errands.testing.script import Reply, call
from support.example_shop import copy_example, list_refunds

REQUEST = "The teapot in order A-1001 arrived broken."
RESULT = {"order": "A-1001", "decision": "refunded", "refunded_cents": 3400, "reply": "We have refunded it in full."}


@pytest.fixture
def example_directory(tmp_path):
    return copy_example(tmp_path)


def test_request_yields_a_typed_result_after_an_approval(example_directory, deploy, scripted_model):
    scripted_model.script = [
        Reply(
            call("orders", {"query": "SELECT item, total_cents FROM orders WHERE id = 'A-1001'"}),
            call("handbook", {"query": "arrived broken"}),
        ),
        Reply(call("refund", {"order": "A-1001", "cents": 3400})),
        json.dumps(RESULT),
    ]
    deployment, prompts = deploy(example_directory / "errands.toml"), []

    def approve_prompt(question):
        prompts.append((question, list_refunds(example_directory)))
        return "y"

    ask_module = runpy.run_path(f"{example_directory}/ask.py", {"input": approve_prompt})
    assert ask_module["resolve"](deployment.client, REQUEST) == ask_module["Resolution"](**RESULT)

    assert prompts == [("Approve refund {'order': 'A-1001', 'cents': 3400}? [y/N] ", [])]
    order, rule = (result["content"] for result in scripted_model.requests[1].results)
    assert "Glass teapot,3400" in order and "refunded in full" in rule
    [(key, *refund_fields)] = list_refunds(example_directory)
    assert uuid.UUID(key) and refund_fields == ["A-1001", 3400]


def test_agent_applies_its_configured_output_schema(example_directory, deploy, scripted_model):
    deployment = deploy(example_directory / "errands.toml")
    scripted_model.script = [json.dumps(RESULT)]
    assert deployment.run(REQUEST, agent="support").output == RESULT
