"""Errands imports the SDK's types lazily. That must not affect a user's tool in the same process."""

import subprocess
import sys

from errands.testing import Reply, call

PROGRAM = """
import sys
from errands.sdk import anthropic

assert "anthropic.types.file_metadata" not in sys.modules
assert (sys.get_lazy_imports(), sys.get_lazy_imports_filter()) == ("normal", None)

from anthropic.types import FileMetadata, ToolUseBlock

assert "anthropic.types.file_metadata" in sys.modules

client = anthropic.Anthropic(api_key="key", base_url=sys.argv[1])
request = {"model": "claude-test", "max_tokens": 100, "messages": [{"role": "user", "content": "Go"}]}
request["tools"] = [{"name": "add", "input_schema": {"type": "object"}}]
with client.messages.stream(**request) as stream:
    for message in (client.messages.create(**request), stream.get_final_message()):
        print(message.content[0].text, isinstance(message.content[1], ToolUseBlock), message.content[1].input)
"""


def test_sdk_works_with_lazily_imported_types(scripted_model):
    scripted_model.script = [Reply("Adding.", call("add", {"a": 1}))]
    output = subprocess.check_output([sys.executable, "-c", PROGRAM, scripted_model.url], text=True)
    assert output == "Adding. True {'a': 1}\n" * 2
