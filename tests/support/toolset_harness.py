"""Builds, opens and calls toolsets as the worker does."""

import asyncio
import inspect
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import pytest

from errands.toolkit.definitions import Call, ServerTool, Tool, Toolset

ASYNC_MARKS = [
    pytest.mark.anyio,
    pytest.mark.parametrize("anyio_backend", [("asyncio", {"use_uvloop": True})], ids=["uv"]),
]


def build_toolset(toolset_class: type[Toolset], config_directory: Path | None = None, /, **table: Any) -> Toolset:
    context = {"config_directory": config_directory} if config_directory else None
    return toolset_class.model_validate({"name": toolset_class.__name__.lower(), **table}, context=context)


@asynccontextmanager
async def open_toolset(
    toolset_class: type[Toolset], config_directory: Path | None = None, /, **table: Any
) -> AsyncIterator[dict[str, Tool | ServerTool]]:
    """Yield the toolset's tools by name."""
    async with build_toolset(toolset_class, config_directory, **table).open() as tools:
        yield {tool.name: tool for tool in tools}


async def call_tool(tool: Tool, /, tenant: str | None = None, **input: Any) -> Any:
    arguments = tool.build_arguments(input, Call("key-1", "run-1", tenant, {}))
    if inspect.iscoroutinefunction(tool.function):
        return await asyncio.wait_for(tool.function(**arguments), tool.timeout)
    return await asyncio.to_thread(tool.function, **arguments)
