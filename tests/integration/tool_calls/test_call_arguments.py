"""Tool schemas, and the validation of a call's arguments."""

import json

import pytest

from errands.testing.script import call
from support.sample_replies import build_calls


@pytest.mark.parametrize(
    ("name", "input", "expected_message"),
    [
        ("lookupp", {"key": "a", "size": 1}, "There is no tool 'lookupp'; did you mean lookup?"),
        ("python", {"code": "1"}, "There is no tool 'python'"),
        ("lookup", {"key": "a", "size": "1"}, "size: Input should be a valid integer"),
        ("lookup", {"key": "a", "size": True}, "size: Input should be a valid integer"),
        ("lookup", {"key": None, "size": 1}, "key: Input should be a valid string"),
        ("lookup", {"key": "a"}, "size: Field required"),
        ("lookup", {"key": "a", "size": 1, "colour": "red"}, "colour: Extra inputs are not permitted"),
        ("get_call", {"call": {"tenant": "other"}}, "call: Extra inputs are not permitted"),
        ("book_delivery", {"order": {"lines": [{}]}}, "order.lines.0.sku: Field required"),
        ("book_delivery", {"order": {"lines": []}, "speed": "warp"}, "speed: Input should be 'slow' or 'fast'"),
        ("refund", {"order": 1, "amount": 500}, "order: Input should be a valid string"),
    ],
)
def test_invalid_call_is_not_executed_and_returns_the_validation_error(runner, name, input, expected_message):
    content, is_error = runner.call_tool(name, input)
    assert is_error and expected_message in content
    assert runner.call_log.list_names() == []


@pytest.mark.parametrize(
    ("extra_input", "expected_suffix"), [({}, "SLOW, None"), ({"speed": "fast", "remark": "ring"}, "FAST, ring")]
)
def test_arguments_are_converted_to_their_annotated_types(runner, extra_input, expected_suffix):
    order = {"lines": [{"sku": "S-1"}], "due": "2030-03-01"}
    assert runner.call_tool("book_delivery", {"order": order} | extra_input) == (
        f"1 S-1, 01 March, {expected_suffix}",
        False,
    )


def test_tool_schema_has_types_and_docstring_but_no_call_parameter(deployment, model):
    deployment.run("Hello.")
    tools = {tool["name"]: tool for tool in model.requests[0].body["tools"]}
    assert tools["lookup"] == {
        "name": "lookup",
        "description": "Look a key up.",
        "input_schema": {
            "type": "object",
            "properties": {"key": {"type": "string"}, "size": {"type": "integer"}},
            "required": ["key", "size"],
            "additionalProperties": False,
        },
    }
    schema = tools["book_delivery"]["input_schema"]
    assert (tools["book_delivery"]["description"], schema["required"]) == ("Book a delivery.", ["order"])
    assert schema["properties"]["speed"] == {"$ref": "#/$defs/Speed", "default": "slow", "description": "How soon."}
    assert schema["$defs"]["Speed"]["enum"] == ["slow", "fast"]
    assert tools["get_call"]["input_schema"]["properties"] == {}


def test_call_has_its_run_context_and_a_unique_idempotency_key(runner):
    keys = set()
    for _ in range(2):
        run = runner.submit_calls(*build_calls("get_call", a={}, b={}), tenant="tenant-1")
        for content, _ in runner.wait_for_results(run).values():
            context = json.loads(content)
            keys.add(context.pop("idempotency_key"))
            assert context == {"run_id": run.id, "tenant": "tenant-1", "metadata": run.metadata}
    assert len(keys) == 4


def test_calls_beyond_256_per_turn_are_errors_and_not_executed(runner):
    results = runner.wait_for_results(
        runner.submit_calls(*(call("lookup", {"key": str(n), "size": 1}, f"c{n}") for n in range(258)))
    )
    limit_error = ("Not run: a turn may have 256 calls at most.", True)
    assert results == {f"c{n}": (str(n), False) if n < 256 else limit_error for n in range(258)}
    assert runner.call_log.list_names() == sorted(f"lookup {n}" for n in range(256))


def test_tools_command_prints_the_definitions_sent_to_the_model(deployment, model, worker_env):
    deployment.run("Hello.")
    process = deployment.run_command("tools", "--agent", "default", "--json", **worker_env)
    assert json.loads(process.stdout) == {"default": model.requests[0].body["tools"]}


def test_tools_command_prints_idempotency_timeout_and_approval(deployment):
    lines = deployment.run_command("tools", "--agent", "refunds").stdout.splitlines()
    assert {"Agent refunds", "lookup (idempotent, 120 s)", "refund (unsafe, 120 s, needs an approval sometimes)"} < {
        *lines
    }
