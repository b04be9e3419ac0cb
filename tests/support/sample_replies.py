"""Content blocks and usage for scripted replies."""

from errands.testing import call

SEARCH_CALL = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "weather"}}
SEARCH_RESULT = {
    "type": "web_search_tool_result",
    "tool_use_id": "srvtoolu_1",
    "content": [{"type": "web_search_result", "title": "Weather", "encrypted_content": "Eq0=", "page_age": None}],
}


def build_usage(cost_usd):
    """The usage that costs `cost_usd` at the default model's prices."""
    return {"input_tokens": round(cost_usd * 500_000), "output_tokens": 0}


def build_calls(tool_name, /, **inputs_by_id):
    return [call(tool_name, input, id) for id, input in inputs_by_id.items()]
