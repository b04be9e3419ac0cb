"""Builders and senders of Messages API requests."""

import json

from errands.testing import call

TOOL = {"name": "add", "description": "Add.", "input_schema": {"type": "object"}}
CACHE_CONTROL = {"cache_control": {"type": "ephemeral"}}
GIF_BASE64 = "R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7"
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/gif", "data": GIF_BASE64}}
SEARCH_CALL = {
    "type": "server_tool_use",
    "id": "srvtoolu_1",
    "name": "web_search",
    "input": {"query": "tall buildings"},
}
SEARCH_RESULT = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}
CITATION = {"type": "web_search_result_location", "url": "u", "title": "t", "cited_text": "c", "encrypted_index": "e"}


def make_text(content):
    return {"type": "text", "text": content}


def make_user_message(*blocks):
    return {"role": "user", "content": list(blocks)}


def make_assistant_message(*blocks):
    return {"role": "assistant", "content": list(blocks)}


def make_result(id, content="3", **fields):
    return {"type": "tool_result", "tool_use_id": id, "content": content, **fields}


GOAL = make_user_message(make_text("Go"))
HISTORY_WITH_CALL = [GOAL, make_assistant_message(call("add", id="a"))]
BODY = {"model": "claude-sonnet-5-6", "max_tokens": 100, "messages": [GOAL]}


def post_message(client, **fields):
    return client.post("/v1/messages", content=json.dumps(BODY | fields).encode(), cast_to=object)


def stream_message(client, **fields):
    with client.messages.stream(**BODY | fields) as stream:
        return stream.get_final_message()


def open_event_stream(client, **options):
    return client.messages.create(**BODY, stream=True, **options)
