"""The base class of toolsets that have both idempotent and non-idempotent tools."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

from pydantic import Field, NonNegativeInt, model_validator

from errands.domain.validation import suggest_name
from errands.errors import ConfigError
from errands.toolkit.definitions import Tool, Toolset


class MixedSafetyToolset(Toolset):
    """`idempotent` and `approval` may also be lists of tool names, and `retries` applies only to idempotent tools."""

    # The table's values move to these fields, because the worker applies Toolset's own fields to every tool.
    idempotent_tools: list[str] = Field([])
    approval_tools: list[str] = Field([])
    idempotent_retries: NonNegativeInt = 0

    @model_validator(mode="before")
    @classmethod
    def _move_per_tool_settings(cls, table: dict[str, Any]) -> dict[str, Any]:
        field_names = {key: f"{key}_tools" for key in ("idempotent", "approval") if isinstance(table.get(key), list)}
        field_names["retries"] = "idempotent_retries"
        return {field_names.get(key, key): value for key, value in table.items()}

    def apply_settings(self, tools: dict[str, Tool], skipped_names: Collection[str] = ()) -> list[Tool]:
        """Return `tools` with these settings applied. The lists may name keys of `tools`, and `skipped_names`."""
        self.require_known_tools("idempotent", self.idempotent_tools, [*tools, *skipped_names])
        self.require_known_tools("approval", self.approval_tools, [*tools, *skipped_names])
        configured_tools = []
        for name, tool in tools.items():
            is_idempotent = (
                (tool.idempotent or name in self.idempotent_tools) if self.idempotent is None else self.idempotent
            )
            retries = self.idempotent_retries if is_idempotent else 0
            configured_tools.append(
                replace(tool, idempotent=is_idempotent, approval=name in self.approval_tools, retries=retries)
            )
        return configured_tools

    def require_known_tools(self, key: str, names: Iterable[str], known_names: Collection[str]) -> None:
        for name in names:
            if name not in known_names:
                raise ConfigError(
                    f"tools.{self.name}.{key}: there is no tool {name!r}; {suggest_name(name, known_names)}"
                )
