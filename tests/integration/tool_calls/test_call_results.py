"""How return values and exceptions become observations."""

import base64
import re

import pytest
from call_tools import PDF, PNG

from errands.testing.process import wait_until
from errands.testing.script import Reply, call
from support.call_log import Gate
from support.sample_replies import build_calls


def build_media_block(type, media_type, data):
    source = {"type": "base64", "media_type": media_type, "data": base64.b64encode(data).decode()}
    return {"type": type, "source": source}


def test_calls_that_finish_in_reverse_order_keep_their_results(runner, tmp_path):
    run = runner.submit_calls(
        *build_calls("wait_for_gate", a={"gate": "first"}, b={"gate": "broken"}, c={"gate": "third"})
    )
    for id, gate in [("c", "third"), ("b", "broken"), ("a", "first")]:
        Gate(tmp_path, gate).open()
        wait_until(lambda id=id: id in runner.get_observations(run))
    assert runner.wait_for_results(run) == {
        "a": ("first", False),
        "b": ("ValueError: the call failed", True),
        "c": ("third", False),
    }
    assert list(runner.get_observations(run)) == ["c", "b", "a"]


@pytest.mark.parametrize(
    ("value_name", "content"),
    [
        ("none", "(no output)"),
        ("empty", "(no output)"),
        ("blank", "(no output)"),
        ("false", "false"),
        ("decimal", "1.10"),
        ("datetime", "2030-01-02T03:04:00Z"),
        ("model", '{"sku":"é","count":1}'),
        ("nested", '{"total":"2.50","speeds":["fast"]}'),
        ("surrogate", "a?b"),
        ("image", [build_media_block("image", "image/png", PNG)]),
        ("bytes of an image", [build_media_block("image", "image/png", PNG)]),
        (
            "text and a PDF",
            [{"type": "text", "text": "The invoice:"}, build_media_block("document", "application/pdf", PDF)],
        ),
    ],
)
def test_return_value_is_converted_to_an_observation(runner, value_name, content):
    assert runner.call_tool("return_value", {"value_name": value_name}) == (content, False)


@pytest.mark.parametrize(("value_name", "type_name"), [("binary", "bytes"), ("unprintable", "Unprintable")])
def test_result_without_a_json_form_is_an_error_that_reports_completion(runner, value_name, type_name):
    content, is_error = runner.call_tool("return_value", {"value_name": value_name})
    assert is_error and content.startswith("The call completed") and f"of type {type_name}, has no JSON form" in content


def test_exception_is_logged_with_type_and_stack_but_no_message(deployment, runner):
    run = runner.run_calls(call("raise_error", {"mode": "key"}))
    [line] = [
        line for line in deployment.workers[0].read_logs() if line.get("run_id") == run.id and "exception" in line
    ]
    assert line["exception"].endswith(" in raise_error\nKeyError") and "sku" not in str(line)


@pytest.mark.parametrize(
    ("mode", "content"),
    [
        ("no message", "ValueError"),
        ("blank", "ToolError"),
        ("for the model", "No such order."),
        ("key", "KeyError: 'sku'"),
        ("exit", "SystemExit: 3"),
        ("interrupt", "KeyboardInterrupt"),
        ("cancelled", "CancelledError"),
        ("stop", "RuntimeError: the tool raised StopIteration"),
        ("unprintable", "Unprintable"),
        ("group", "ValueError: one\nOSError: two"),
    ],
)
def test_exception_becomes_a_non_empty_error_observation(runner, mode, content):
    assert runner.call_tool("raise_error", {"mode": mode}) == (content, True)


def test_nul_character_is_stored_and_returned_unchanged(deployment, model):
    model.script = [Reply("a\0thought", call("echo_truncated", {"text": "a\0result"})), "an\0answer"]
    run = deployment.run("a\0goal")
    assert (run.goal, run.answer) == ("a\0goal", "an\0answer")
    contents = [step.content for step in deployment.client.steps(run) if step.kind != "event"]
    assert contents == ["a\0goal", "a\0thought", {"text": "a\0result"}, "a\0result", "an\0answer"]
    assert (model.requests[-1].goal, model.requests[-1].results[0]["content"]) == ("a\0goal", "a\0result")


@pytest.mark.parametrize(
    ("name", "input", "length", "max_chars"),
    [
        ("return_value", {"value_name": "huge"}, 20_000_008, 100_000),
        ("echo_truncated", {"text": f"start{'x' * 193}end"}, 201, 200),
    ],
)
def test_long_result_is_truncated_in_the_middle_with_a_count(runner, name, input, length, max_chars):
    content, is_error = runner.call_tool(name, input)
    start, omitted_count, end = re.fullmatch(
        r"(startx+)\n\[\.\.\. ([\d,]+) characters cut \.\.\.]\n(x+end)", content
    ).groups()
    assert len(start) + int(omitted_count.replace(",", "")) + len(end) == length
    assert max_chars / 2 < len(content) <= max_chars and not is_error


def test_result_at_max_chars_is_not_truncated(runner):
    assert runner.call_tool("echo_truncated", {"text": "x" * 200}) == ("x" * 200, False)
