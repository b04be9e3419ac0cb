"""The system prompt and tools that a run begins with, and keeps across deploys."""

import asyncio
import json
from collections.abc import Iterable
from typing import Any

from errands.domain.hash_chain import compute_version_digest
from errands.domain.json_codec import encode_json, to_text
from errands.store.database import Database, retry_while_unavailable
from errands.store.versions import load_version, save_version
from errands.toolkit.approval_fingerprint import fingerprint_rule
from errands.toolkit.definitions import ServerTool, Tool

_CACHE_BREAKPOINT = {"cache_control": {"type": "ephemeral"}}


class AgentVersion:
    def __init__(self, body: str) -> None:
        self.body, self.digest = body, compute_version_digest(body)
        fields = json.loads(body)
        system, tools = fields["system"], fields["tools"]
        self.tools: list[dict[str, Any]] = tools
        self.tool_names = {tool["name"] for tool in tools}
        self.approvals: dict[str, bool | str] = fields["approvals"]
        # The breakpoint comes at the end of what all of an agent's runs share.
        if system.strip():
            prefix = {"system": [{"type": "text", "text": system} | _CACHE_BREAKPOINT]} | (
                {"tools": tools} if tools else {}
            )
        else:
            prefix = {"tools": [*tools[:-1], tools[-1] | _CACHE_BREAKPOINT]} if tools else {}
        self.request_fields = encode_json(prefix | _CACHE_BREAKPOINT)[1:-1]
        """Encoded JSON, without the enclosing braces."""

    @classmethod
    def from_tools(cls, system: str, tools: Iterable[Tool | ServerTool]) -> AgentVersion:
        tools = list(tools)
        approvals = {
            tool.name: _identify_approval_rule(tool) for tool in tools if isinstance(tool, Tool) and tool.approval
        }
        return cls(to_text({"system": system, "tools": [tool.definition for tool in tools], "approvals": approvals}))


class VersionCache:
    """The versions that this worker has saved to Postgres or loaded from it."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._versions: dict[str, AgentVersion] = {}
        self._save_lock = asyncio.Lock()

    async def store_version(self, version: AgentVersion) -> AgentVersion:
        async with self._save_lock:
            if version.digest not in self._versions:
                await retry_while_unavailable(save_version, self._database, version.body)
                self._versions[version.digest] = version
        return version

    async def get_version(self, digest: str) -> AgentVersion:
        if digest not in self._versions:
            if not (body := await retry_while_unavailable(load_version, self._database, digest)):
                raise LookupError(f"the stored prompt and tools {digest} are missing, or have been changed")
            self._versions[digest] = AgentVersion(body)
        return self._versions[digest]


def _identify_approval_rule(tool: Tool) -> bool | str:
    return fingerprint_rule(tool.approval) if callable(tool.approval) else True
