"""The next request to the model. Its messages are the bytes of the trail, joined."""

from typing import Any

from errands.config.file import AgentConfig
from errands.domain.json_codec import encode_json
from errands.domain.pricing import ModelSpec
from errands.domain.run_state import RunState
from errands.toolkit.json_schema import convert_output_schema
from errands.worker.versions import AgentVersion


def build_request(
    agent: AgentConfig, model_id: str, model: ModelSpec, max_tokens: int, version: AgentVersion, state: RunState
) -> bytes:
    fields: dict[str, Any] = {"model": model_id, "max_tokens": max_tokens, "stream": True}
    if model.thinking:
        fields["thinking"] = {"type": "adaptive", "display": "summarized"}
    # The run's model may not be the agent's, after a redrive or a deploy.
    output: dict[str, Any] = {"effort": agent.effort} if agent.effort and model.supports_effort(agent.effort) else {}
    if state.output_schema is not None:
        output["format"] = {"type": "json_schema", "schema": convert_output_schema(state.output_schema)}
    if output:
        fields["output_config"] = output
    if state.container:  # A container outlives its `expires_at`, so the id is sent until the API rejects it.
        fields["container"] = state.container["id"]
    messages = b",".join(state.conversation.build_messages())
    return b'%s,%s,"messages":[%s]}' % (encode_json(fields)[:-1], version.request_fields, messages)
