"""Each agent's tools, with their toolsets kept open for the worker's lifetime."""

import asyncio
import dataclasses
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Self
from weakref import WeakSet

import structlog

from errands.config.file import AgentConfig, Config
from errands.errors import ConfigError
from errands.observability.logs import capture_output
from errands.toolkit import definitions
from errands.toolkit.definitions import ServerTool, Tool, Toolset
from errands.toolkit.user_loop import user_loop
from errands.worker.tool_loading import describe_load_error, load_tool_sources, reject_celery_task
from errands.worker.tool_results import flatten_exception
from errands.worker.versions import AgentVersion

log = structlog.get_logger()
_OPEN_TIMEOUT_SECONDS = 10
_COMMON_OPTIONS = ("idempotent", "approval", "timeout", "concurrency", "retries", "max_chars")


@dataclass(frozen=True, slots=True)
class AgentTools:
    """An agent's tools in the current config."""

    tools: dict[str, Tool]
    version: AgentVersion


class ToolRegistry:
    def __init__(self, config: Config, agents: dict[str, AgentConfig]) -> None:
        self.tools_by_agent: dict[str, AgentTools] = {}
        """Only the agents whose toolsets are all open."""
        self.builtin_tools: WeakSet[Tool] = WeakSet()
        """These run on the worker's event loop. Other coroutines run on the users' loop."""
        self._config, self._agents = config, agents
        self._tools_by_source: dict[str, Sequence[Tool | ServerTool]] = {}
        self._errors_by_source: dict[str, str] = {}
        self._semaphores: dict[Tool, asyncio.Semaphore] = {}
        self._toolset_tasks: list[asyncio.Task[None]] = []
        self._exit_stack = ExitStack()

    async def __aenter__(self) -> Self:
        """Wait up to `_OPEN_TIMEOUT_SECONDS` for the first attempt to open each toolset."""
        self._exit_stack.enter_context(capture_output())
        first_attempts = []
        try:
            for name, source in load_tool_sources(self._config, self._agents).items():
                if isinstance(source, Tool):
                    self._tools_by_source[name] = [source]
                else:
                    first_attempts.append(attempt := asyncio.get_running_loop().create_future())
                    self._toolset_tasks.append(asyncio.create_task(self._keep_toolset_open(name, source, attempt)))
            if first_attempts:
                await asyncio.wait(first_attempts, timeout=_OPEN_TIMEOUT_SECONDS)
            # A config error after the timeout does not stop the worker. It only makes its toolset unavailable.
            if errors := [
                error for attempt in first_attempts if not attempt.cancel() and (error := attempt.exception())
            ]:
                raise errors[0]
            self._assemble_agent_tools()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in self._toolset_tasks:
            task.cancel()
        if self._toolset_tasks:
            await asyncio.wait(self._toolset_tasks, timeout=5)
        self._exit_stack.close()

    def describe_unavailable(self, agent: str) -> str:
        names = [name for name in self._agents[agent].tools if name not in self._tools_by_source]
        return "; ".join(f"{name}: {self._errors_by_source.get(name, 'it has not answered yet')}" for name in names)

    def get_semaphore(self, tool: Tool) -> asyncio.Semaphore | None:
        if tool.concurrency and tool not in self._semaphores:
            self._semaphores[tool] = asyncio.Semaphore(tool.concurrency)
        return self._semaphores.get(tool)

    async def _keep_toolset_open(self, name: str, toolset: Toolset, first_attempt: asyncio.Future[None]) -> None:
        worker_loop, is_builtin = asyncio.get_running_loop(), type(toolset).__module__.startswith("errands.tools.")

        async def register_tools(tools: Sequence[Tool | ServerTool]) -> None:
            self._tools_by_source[name] = tools = [_apply_options(tool, toolset) for tool in tools]
            self.builtin_tools.update(tool for tool in tools if is_builtin and isinstance(tool, Tool))
            self._errors_by_source.pop(name, None)
            self._assemble_agent_tools()
            if not first_attempt.done():
                first_attempt.set_result(None)

        async def hold_toolset_open() -> None:
            async with toolset.open() as tools:
                await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(register_tools(tools), worker_loop))
                await asyncio.Future()

        while True:
            try:
                await (hold_toolset_open() if is_builtin else user_loop.run_awaitable(hold_toolset_open()))
            except (Exception, SystemExit) as error:
                if not first_attempt.done() and isinstance(flatten_exception(error)[0], ConfigError):
                    first_attempt.set_exception(ConfigError(describe_load_error(error)))
                    return
                self._mark_unavailable(name, describe_load_error(error))
                if not first_attempt.done():
                    first_attempt.set_result(None)
            if (task := asyncio.current_task()) and task.cancelling():
                return
            await asyncio.sleep(2)

    def _mark_unavailable(self, name: str, error: str) -> None:
        if self._errors_by_source.get(name) != error:
            log.warning("toolset is down; its agents wait", toolset=name, error=error)
        self._errors_by_source[name] = error
        self._tools_by_source.pop(name, None)
        for agent_name, agent in self._agents.items():
            if name in agent.tools:
                self.tools_by_agent.pop(agent_name, None)

    def _assemble_agent_tools(self) -> None:
        for agent_name, agent in self._agents.items():
            if agent_name in self.tools_by_agent or not all(name in self._tools_by_source for name in agent.tools):
                continue
            tools: dict[str, Tool | ServerTool] = {}
            for tool in (*self._tools_by_source[name] for name in dict.fromkeys(agent.tools)):
                if tools.setdefault(tool.name, tool) is not tool:
                    raise ConfigError(f"agents.{agent_name}.tools: two of them are named {tool.name}")
            local_tools = {name: tool for name, tool in tools.items() if isinstance(tool, Tool)}
            version = AgentVersion.from_tools(agent.system, tools.values())
            self.tools_by_agent[agent_name] = AgentTools(local_tools, version)


def _apply_options(source: Tool | ServerTool, toolset: Toolset) -> Tool | ServerTool:
    if isinstance(source, ServerTool):
        return source
    reject_celery_task(source, f"tools.{toolset.name}: one of its tools")
    tool = source if isinstance(source, Tool) else definitions.tool(source)
    # A toolset that takes a list of names for one of these has applied it itself.
    options: dict[str, Any] = {
        name: value for name in _COMMON_OPTIONS if isinstance(value := getattr(toolset, name), bool | int | float)
    }
    if toolset.description:
        options["description"] = f"{toolset.description}\n\n{tool.description}".strip()
    return dataclasses.replace(tool, **options)
