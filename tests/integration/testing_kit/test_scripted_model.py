"""The scripted Messages API's replies, faults and rate limits, through the real SDK."""

import asyncio
import subprocess
import sys
import time
from datetime import datetime

import anthropic
import httpx2
import pytest
from scripted_model_helpers import (
    BODY,
    CITATION,
    GOAL,
    SEARCH_CALL,
    SEARCH_RESULT,
    make_assistant_message,
    make_result,
    make_text,
    make_user_message,
    open_event_stream,
    post_message,
    stream_message,
)

from errands.testing import Error, Reply, call, thinking


@pytest.fixture(params=["streaming", "non-streaming"])
def send_messages(request, model, client):
    """Send messages to a script that makes two calls and then answers."""
    model.script = [Reply(thinking("Two sums \0 é"), call("add", {"a": "é" * 40}), call("add"), chunk=3), "Three"]

    def send_messages(*messages):
        if request.param == "streaming":
            return stream_message(client, messages=messages)
        return client.messages.create(**BODY | {"messages": messages})

    return send_messages


def build_history(reply):
    _, first_call, second_call = reply.content
    results = make_user_message(
        make_result(second_call.id), make_result(first_call.id), make_text("And"), make_text("then?")
    )
    return [GOAL, make_assistant_message(*reply.content), results]


def test_reply_contains_the_scripted_calls(send_messages):
    reply = send_messages(GOAL)
    _, first_call, second_call = reply.content
    assert (reply.stop_reason, first_call.input, second_call.input) == ("tool_use", {"a": "é" * 40}, {})


def test_call_ids_are_unique_across_replies(send_messages):
    _, first_call, second_call = send_messages(GOAL).content
    assert len({first_call.id, second_call.id, send_messages(GOAL).content[1].id}) == 3


def test_last_script_entry_answers_all_later_turns(send_messages):
    history = build_history(send_messages(GOAL))
    reply = send_messages(*history)
    assert (reply.stop_reason, reply.content[0].text) == ("end_turn", "Three")
    assert send_messages(*history, make_assistant_message(*reply.content), GOAL).content[0].text == "Three"


def test_request_exposes_goal_text_results_and_headers(model, send_messages):
    history = build_history(send_messages(GOAL))
    send_messages(*history)
    request = model.requests[-1]
    assert (request.goal, request.text, request.results) == ("Go", "And\nthen?", history[-1]["content"][:2])
    assert request.headers["Content-Type"] == "application/json"


def test_requests_are_counted_by_turn_and_attempt(model, send_messages):
    history = build_history(send_messages(GOAL))
    send_messages(GOAL)
    reply = send_messages(*history)
    send_messages(*history, make_assistant_message(*reply.content), GOAL)
    assert [(request.turn, request.attempt) for request in model.requests] == [(0, 0), (0, 1), (1, 0), (2, 0)]
    assert (model.admitted, model.limited, model.refused) == (4, 0, [])


def test_blocks_usage_and_stop_details_are_returned_as_scripted(model, client):
    blocks = [{"type": "redacted_thinking", "data": "x"}, SEARCH_CALL, SEARCH_RESULT, {"type": "novel", "value": None}]
    blocks.append(make_text("It is tall") | {"citations": [CITATION]})
    usage = {"input_tokens": 7, "output_tokens": 9, "cache_read_input_tokens": 100}
    details = {"type": "refusal", "category": "cyber"}
    model.script = [Reply(*blocks, stop_reason="refusal", usage=usage, delta={"stop_details": details})]
    assert post_message(client)["content"] == blocks
    message = stream_message(client)
    assert [block.to_dict(warnings=False) for block in message.content] == blocks
    assert message.usage.to_dict().items() >= usage.items()
    assert (message.stop_reason, message.stop_details.category, model.tokens) == ("refusal", "cyber", 32)


def test_stream_has_a_request_id(client):
    with open_event_stream(client) as stream:
        assert stream.response.headers["request-id"].startswith("req_")


def test_delay_postpones_the_end_of_the_stream(model, client):
    model.script = [Reply("abcde", delay=0.2)]
    list(open_event_stream(client))
    assert time.monotonic() - model.requests[0].at > 0.19


def test_chunk_sets_the_delta_length(model, client):
    model.script = [Reply("abcde", chunk=2)]
    _, _, *deltas, _, _, _ = open_event_stream(client)
    assert [event.delta.text for event in deltas] == ["ab", "cd", "e"]


def test_stream_starts_and_ends_with_message_events(client):
    message_start, *_, message_delta, message_stop = open_event_stream(client)
    assert message_start.message.usage.input_tokens == message_delta.usage.input_tokens > 0
    assert (message_start.message.stop_reason, message_stop.type) == (None, "message_stop")


def test_async_script_is_awaited(model, client):
    async def script(request):
        await asyncio.sleep(0)
        return request.goal

    model.script = script
    assert post_message(client)["content"] == [make_text("Go")]


@pytest.mark.parametrize("script", [lambda _: 1 / 0, lambda _: None, lambda _: Reply(fault="typo")])
def test_script_failure_returns_400_with_the_traceback(model, client, script):
    model.script = script
    with pytest.raises(anthropic.BadRequestError, match="Traceback"):
        post_message(client)
    assert "Traceback" in model.refused[0]


def test_scripted_error_sets_status_body_and_headers(model, client):
    model.script = [Error(429, message="Spent", code="spent", retry_after=3, headers={"x-should-retry": "false"})]
    with pytest.raises(anthropic.RateLimitError) as exc_info:
        stream_message(client)
    error = exc_info.value
    assert (error.type, error.error_code, error.api_message) == ("rate_limit_error", "spent", "Spent")
    assert (error.response.headers["retry-after"], error.response.headers["x-should-retry"]) == ("3", "false")
    assert error.request_id
    assert not model.refused


def test_eof_fault_omits_message_stop(model, client):
    model.script = [Reply("Hello", fault="eof")]
    assert list(open_event_stream(client))[-1].type == "message_delta"


@pytest.mark.parametrize("send", [stream_message, post_message])
@pytest.mark.parametrize(
    ("fault", "error"),
    [("drop", anthropic.APIConnectionError), ("stall", anthropic.APITimeoutError), ("error", anthropic.APIStatusError)],
)
def test_fault_raises_the_matching_sdk_error(model, client, send, fault, error):
    model.script = [Reply("Hello", fault=fault)]
    with pytest.raises(error) as exc_info:
        send(client.with_options(timeout=0.3 if fault == "stall" else 10))
    if fault == "error":
        assert (exc_info.value.status_code, exc_info.value.type) == (
            200 if send is stream_message else 529,
            "overloaded_error",
        )
    else:
        assert exc_info.type is error


def test_pings_fault_sends_only_pings(model, client):
    model.script = [Reply(fault="pings")]
    with open_event_stream(client) as stream:
        raw_events = anthropic.Stream.raw_events(stream.response)
        assert [next(raw_events).event for _ in range(4)] == ["message_start", "ping", "ping", "ping"]


def test_overlap_fault_imitates_a_gateway_stream(model, client):
    model.script = [Reply("Hello", call("add", {"a": 1}), fault="overlap")]
    stream = open_event_stream(client)
    start, *blocks, _, _ = (event.to_dict() for event in stream)
    assert "request-id" not in stream.response.headers
    assert start["message"]["usage"].keys() == {"input_tokens", "output_tokens"}
    assert "input" not in blocks[2]["content_block"]
    assert [(event["type"], event["index"]) for event in blocks[-2:]] == [("content_block_stop", n) for n in (0, 1)]


def test_script_is_cancelled_when_the_client_disconnects(model, client):
    async def script(request):
        if request.attempt:
            await cancelled.wait()
            return "Gone"
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    cancelled, model.script = asyncio.Event(), script
    while not model.requests:
        with pytest.raises(anthropic.APITimeoutError):
            post_message(client.with_options(timeout=1))
    assert post_message(client)["content"] == [make_text("Gone")]


@pytest.mark.parametrize("fault", ["stall", "pings"])
def test_stop_aborts_streams_and_closes_the_port(model, client, fault):
    model.script = [Reply("Hello", fault=fault)]
    stream = open_event_stream(client)
    model.stop()
    with pytest.raises(anthropic.APIConnectionError):
        list(stream)
    with pytest.raises(anthropic.APIConnectionError):
        post_message(client)


@pytest.mark.parametrize("fault", ["stall", "pings"])
def test_restart_reuses_the_port(model, client, fault):
    model.script = [Reply("Hello", fault=fault)]
    with open_event_stream(client):
        model.stop()
    model.script = None
    model.start()
    assert post_message(client)["stop_reason"] == "end_turn"


@pytest.mark.parametrize(("limit", "rate"), [("requests", 0.1), ("tokens", 10)])
def test_rate_limit_returns_429_until_it_is_removed(model, client, limit, rate):
    model.script = [Reply("Hello", usage={"input_tokens": 60, "output_tokens": 40})]
    setattr(model, f"{limit}_per_second", rate)
    post_message(client)
    with pytest.raises(anthropic.RateLimitError) as exc_info:
        post_message(client)
    headers = exc_info.value.response.headers
    assert 5 < int(headers["retry-after"]) <= 10
    assert int(headers[f"anthropic-ratelimit-{limit}-limit"]) == rate * 60
    assert headers[f"anthropic-ratelimit-{limit}-remaining"] == "0"
    assert datetime.fromisoformat(headers[f"anthropic-ratelimit-{limit}-reset"]).timestamp() > time.time()
    setattr(model, f"{limit}_per_second", None)
    post_message(client)
    assert (model.admitted, model.limited, model.tokens, model.refused) == (2, 1, 200, [])


def test_command_serves_a_script_until_sigterm(tmp_path):
    (tmp_path / "replies.py").write_text("script = ['Hello']")
    command = [sys.executable, "-m", "errands.testing", "replies:script", "--requests-per-second", "0.01"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().strip()
            with anthropic.Anthropic(api_key="test", base_url=url, max_retries=0) as client:
                usage = stream_message(client).usage
                with pytest.raises(anthropic.RateLimitError):
                    post_message(client)
            tokens = usage.input_tokens + usage.output_tokens
            assert httpx2.get(f"{url}/stats").json() == {"admitted": 1, "limited": 1, "refused": [], "tokens": tokens}
        finally:
            process.terminate()
    assert process.returncode == 0
