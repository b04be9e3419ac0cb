"""The scripted Messages API's validation of parameters, messages, headers and thinking signatures."""

import anthropic
import httpx2
import pytest
from scripted_model_helpers import (
    BODY,
    CACHE_CONTROL,
    GOAL,
    HISTORY_WITH_CALL,
    IMAGE,
    SEARCH_CALL,
    SEARCH_RESULT,
    TOOL,
    make_assistant_message,
    make_result,
    make_text,
    make_user_message,
    post_message,
    stream_message,
)

from errands.testing import Reply, call, thinking


def make_output_config(schema):
    return {"output_config": {"format": {"type": "json_schema", "schema": schema}}}


def make_closed_schema(**properties):
    return {"type": "object", "properties": properties, "additionalProperties": False}


@pytest.mark.parametrize(
    ("expected_message", "fields"),
    [
        ("temperature", {"temperature": 1}),
        ("top_p", {"top_p": 1}),
        ("top_k", {"top_k": 1}),
        ("Extra inputs", {"colour": "red"}),
        ("system: must not be null", {"system": None}),
        ("max_tokens", {"max_tokens": 0}),
        ("max_tokens", {"max_tokens": 128_001}),
        ("budget_tokens", {"thinking": {"type": "enabled", "budget_tokens": 1024}}),
        ("effort", {"output_config": {"effort": "huge"}}),
        ("tool_choice", {"tools": [TOOL], "tool_choice": {"type": "any"}}),
        ("tool_choice", {"tools": [TOOL], "tool_choice": {"type": "tool", "name": "add"}}),
        ("pattern", {"tools": [TOOL | {"name": "a.b"}]}),
        ("unique", {"tools": [TOOL, TOOL]}),
        ("input_schema: Field required", {"tools": [{"name": "add"}]}),
        ("input_schema.type", {"tools": [TOOL | {"input_schema": {}}]}),
        ("additionalProperties", {"tools": [TOOL | {"strict": True}]}),
        (
            "additionalProperties",
            make_output_config(make_closed_schema(rows={"type": "array", "items": {"anyOf": [{"type": "object"}]}})),
        ),
        (
            "Found 5",
            {"system": [make_text("Hi") | CACHE_CONTROL] * 3, "tools": [TOOL | CACHE_CONTROL], **CACHE_CONTROL},
        ),
        ("non-whitespace", {"system": [make_text("")]}),
    ],
)
def test_invalid_parameters_are_rejected(model, client, expected_message, fields):
    with pytest.raises(anthropic.BadRequestError, match=expected_message) as exc_info:
        post_message(client, **fields)
    assert (model.refused, model.admitted, len(model.requests)) == ([exc_info.value.api_message], 0, 1)


@pytest.mark.parametrize(
    ("expected_message", "messages"),
    [
        ("at least one", []),
        ("wrong type", ["Go"]),
        ("role", [{"role": "system", "content": "Go"}]),
        ("non-empty", [GOAL, make_assistant_message(), GOAL]),
        ("non-whitespace", [make_user_message(make_text(" \n"))]),
        ("non-whitespace", [*HISTORY_WITH_CALL, make_user_message(make_result("a", [make_text("")]))]),
        ("surrogate", [make_user_message(make_text("\ud800"))]),
        ("citations: must not be null", [make_user_message(make_text("Go") | {"citations": None})]),
        ("600 images", [make_user_message(*[IMAGE] * 601)]),
        ("prefill", [GOAL, make_assistant_message(make_text("Well,"))]),
        ("final block", [GOAL, make_assistant_message(thinking("Hm")), GOAL]),
        (
            "must be an object",
            [GOAL, make_assistant_message(call("add", "{", id="a")), make_user_message(make_result("a"))],
        ),
        ("immediately after: a", HISTORY_WITH_CALL),
        ("immediately after: a", [*HISTORY_WITH_CALL, GOAL]),
        ("immediately after: a", [*HISTORY_WITH_CALL, make_user_message(make_text("Here"), make_result("a"))]),
        (
            "immediately after: b",
            [*HISTORY_WITH_CALL, make_assistant_message(call("add", id="b")), make_user_message(make_result("a"))],
        ),
        ("matches no", [*HISTORY_WITH_CALL, make_user_message(make_result("a"), make_result("b"))]),
        ("twice", [*HISTORY_WITH_CALL, make_user_message(make_result("a"), make_result("a"))]),
        (
            "unique",
            [
                *HISTORY_WITH_CALL,
                make_user_message(make_result("a")),
                HISTORY_WITH_CALL[1],
                make_user_message(make_result("a")),
            ],
        ),
        ("only be in user", [*HISTORY_WITH_CALL, make_assistant_message(make_result("a")), GOAL]),
        ("only be in assistant", [make_user_message(call("add", id="a"))]),
        (
            "srvtoolu_1 has no result",
            [
                *HISTORY_WITH_CALL,
                make_assistant_message(SEARCH_CALL),
                make_user_message(make_result("a"), make_text("And?")),
            ],
        ),
        ("must follow", [GOAL, make_assistant_message(SEARCH_RESULT), GOAL]),
        ("cannot be empty", [*HISTORY_WITH_CALL, make_user_message(make_result("a", "", is_error=True))]),
        ("must be type `text`", [*HISTORY_WITH_CALL, make_user_message(make_result("a", [IMAGE], is_error=True))]),
        ("both", [*HISTORY_WITH_CALL, make_user_message(make_result("a", is_error=True, status="failed"))]),
    ],
)
def test_invalid_messages_are_rejected(model, client, expected_message, messages):
    with pytest.raises(anthropic.BadRequestError, match=expected_message):
        post_message(client, messages=messages)
    assert len(model.refused) == 1


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": [GOAL, *HISTORY_WITH_CALL, make_user_message(make_result("a", "")), GOAL]},
        {
            "messages": [
                *HISTORY_WITH_CALL,
                make_assistant_message(SEARCH_CALL),
                make_user_message(make_result("a", [IMAGE])),
                make_assistant_message(SEARCH_RESULT),
                GOAL,
            ]
        },
        {"tools": [TOOL, {"type": "web_search_20260318", "name": "web_search"}], "tool_choice": {"type": "none"}},
        {"system": [make_text("Hi") | CACHE_CONTROL] * 3, **CACHE_CONTROL},
        make_output_config(make_closed_schema(properties={"type": "string"}, type={"const": {"type": "object"}})),
    ],
)
def test_valid_requests_are_accepted(client, fields):
    assert post_message(client, **fields)["content"] == [make_text("Done.")]


@pytest.mark.parametrize(("header", "status"), [("x-api-key", 401), ("anthropic-version", 400)])
def test_missing_required_header_is_rejected(model, header, status):
    headers = {"x-api-key": "test", "anthropic-version": "2026-10-21"}
    del headers[header]
    assert httpx2.post(f"{model.url}/v1/messages", json=BODY, headers=headers).status_code == status
    assert header in model.refused[0]


def test_oversized_request_is_rejected(model, client):
    with pytest.raises(anthropic.ContentTooLargeError):
        post_message(client, system="x" * 32_000_000)
    assert model.refused


@pytest.fixture
def signed_request(model, client):
    """The fields of a request whose history contains a thinking block that the model signed."""
    model.script = [Reply(thinking("Hm"), "So")]
    fields = {
        "system": "Be brief",
        "tools": [TOOL],
        "messages": [*HISTORY_WITH_CALL, make_user_message(make_result("a"))],
    }
    reply_blocks = post_message(client, **fields)["content"]
    return fields | {"messages": [*fields["messages"], make_assistant_message(*reply_blocks), GOAL]}


def test_thinking_signature_ignores_cache_control_and_json_formatting(client, signed_request):
    prefix = [
        {"content": "Go", "role": "user"},
        HISTORY_WITH_CALL[1],
        make_user_message(make_result("a", [make_text("3") | CACHE_CONTROL])),
    ]
    post_message(
        client,
        system=[make_text("Be brief") | CACHE_CONTROL],
        tools=[dict(reversed(TOOL.items())) | CACHE_CONTROL],
        messages=prefix + signed_request["messages"][-2:],
    )


def test_thinking_signature_is_invalid_after_the_conversation_changes(client, signed_request):
    *prefix, reply, _ = signed_request["messages"]
    thinking_block, text_block = reply["content"]
    for change in [
        {"system": "Be long"},
        {"tools": []},
        {"messages": [*HISTORY_WITH_CALL, make_user_message(make_result("a", "4")), reply, GOAL]},
        {"messages": [*prefix, make_assistant_message(thinking_block | {"thinking": "Ha"}, text_block), GOAL]},
    ]:
        with pytest.raises(anthropic.BadRequestError, match="bound to a different conversation"):
            post_message(client, **signed_request | change)


def test_non_strict_mode_skips_validation(model, client):
    model.script, model.strict = [Reply(thinking("Hm"), "So")], False
    assert post_message(client, messages=HISTORY_WITH_CALL, temperature=1)["content"][0]["signature"]


def test_only_a_paused_turn_is_accepted_as_prefill(model, client):
    paused_replies = [Reply(thinking("Hm"), " ", SEARCH_CALL, stop_reason="pause_turn")]
    paused_replies.append(Reply(SEARCH_RESULT, thinking("Ah"), "So", stop_reason="pause_turn"))
    model.script = [*paused_replies, "Tall"]
    thinking_block, _, search_call = stream_message(client).content
    second_reply = stream_message(client, messages=[GOAL, make_assistant_message(thinking_block, search_call)]).content
    stream_message(client, messages=[GOAL, make_assistant_message(thinking_block, search_call, *second_reply)])
    assert (
        stream_message(
            client,
            messages=[GOAL, make_assistant_message(thinking_block, search_call), make_assistant_message(*second_reply)],
        )
        .content[0]
        .text
        == "Tall"
    )
    with pytest.raises(anthropic.BadRequestError, match="prefill"):
        stream_message(
            client,
            messages=[GOAL, make_assistant_message(thinking_block, search_call, *second_reply, make_text("And"))],
        )
