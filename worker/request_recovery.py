"""Choosing what to omit from a rejected request, so that the run can continue."""

import json
import re
from typing import NamedTuple

from errands.domain.omission import THINKING_TYPES, iterate_media
from errands.domain.run_state import RunState
from errands.domain.steps import Block
from errands.providers.messages_client import ModelError

_THINKING_ERROR = re.compile(
    r"bound to a different conversation|invalid `?signature|thinking.*cannot be modified", re.I
)
_SIZE_ERROR = re.compile(r"^413 |prompt is too long|(too (many|much)|maximum of \d+) (image|pdf|document|media)", re.I)
_REMOTE_SOURCE_ERROR = re.compile(r"(?<![a-z])(urls?|download|fetch|robots\.txt|file)(?![a-z])", re.I)
_MEDIA_ERROR = re.compile(r"(?<![a-z.])(image|pdf|document|media)s?(?![a-z])", re.I)
_BLOCK_TYPES = {"image": ["image"], "pdf": ["document"], "document": ["document"], "media": ["image", "document"]}
_BLOCK_PATH = re.compile(r"messages\.\d+\.content\.\d+(?:\.content\.\d+)?")


class OmissionPlan(NamedTuple):
    cause: str
    paths: list[str] | None = None


def plan_omission(error: ModelError, state: RunState) -> OmissionPlan | None:
    """None if there is nothing to omit, which bounds the retries."""
    description = f"{error.message} {error.code}"
    if state.container and "container" in description.lower():
        return OmissionPlan("container")
    messages = [json.loads(message) for message in state.conversation.build_messages()]
    if _THINKING_ERROR.search(description):
        has_thinking = any(block["type"] in THINKING_TYPES for message in messages for block in message["content"])
        return OmissionPlan("thinking") if has_thinking else None
    media_paths = _select_media(dict(iterate_media(messages)), description, error.paths)
    return OmissionPlan("media", media_paths) if media_paths else None


def _select_media(blocks: dict[str, Block], description: str, reported_paths: list[str]) -> list[str]:
    text = " ".join([*reported_paths, description]).replace(".tool_result.", ".")
    named_paths = set(_BLOCK_PATH.findall(text))
    if paths := [path for path in blocks if path in named_paths or path.rpartition(".content.")[0] in named_paths]:
        return paths
    if _SIZE_ERROR.search(description):  # The model has already read the older half.
        return list(blocks)[: (len(blocks) + 1) // 2]
    remote_paths = [path for path, block in blocks.items() if block["source"]["type"] in ("url", "file")]
    if remote_paths and _REMOTE_SOURCE_ERROR.search(description):
        return remote_paths
    # Earlier requests were accepted with the older blocks, so the newest of the named type is the most likely cause.
    suspect_types = {*_BLOCK_TYPES[word.lower()] for word in _MEDIA_ERROR.findall(description)}
    return [path for path, block in blocks.items() if block["type"] in suspect_types][-1:]
