"""Importing the functions and toolsets that the config names."""

import inspect
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import entry_points
from pkgutil import iter_modules, resolve_name
from typing import Any

from celery.app.task import Task
from pydantic import ValidationError

from errands.config.file import AgentConfig, Config, expand_variables, get_config_directory, load_config
from errands.domain.validation import format_field_errors, suggest_name
from errands.errors import ConfigError
from errands.observability.logs import capture_output, preserve_logging_config
from errands.observability.secrets import mask_secrets, register_environment_secrets
from errands.toolkit.definitions import Tool, Toolset, tool
from errands.worker.celery_isolation import share_current_app
from errands.worker.tool_results import flatten_exception


def import_tool_modules(agent_names: Sequence[str]) -> None:
    """Call this before the event loop starts: `asyncio.run` and Django's ORM fail at import inside a running loop."""
    config = load_config()
    with capture_output(), preserve_logging_config():
        for name, source in load_tool_sources(config, config.select_agents(agent_names)).items():
            if isinstance(path := getattr(source, "credentials", None), str) and ":" in path:
                _import_object(path, f"tools.{name}.credentials")
    register_environment_secrets()  # A tool module may have loaded a .env file.


def load_tool_sources(config: Config, agents: dict[str, AgentConfig]) -> dict[str, Tool | Toolset]:
    if (config_directory := str(get_config_directory())) not in sys.path:
        sys.path.insert(0, config_directory)
    share_current_app()
    for name, table in config.tools.items():
        with suppress(ConfigError):  # Any tool may encounter the secrets of a table that these agents do not use.
            expand_variables(table, "tools", name)
    agents_by_source = {name: agent_name for agent_name, agent in agents.items() for name in agent.tools}
    return {name: _load_source(name, agent_name, config) for name, agent_name in agents_by_source.items()}


def _load_source(name: str, agent: str, config: Config) -> Tool | Toolset:
    """A `[tools.NAME]` table, a built-in kind, or `module:name`."""
    config_key = f"tools.{name}.kind" if name in config.tools else f"agents.{agent}.tools"
    table = expand_variables(config.tools.get(name, {"kind": name}), "tools", name)
    kind = table.pop("kind")
    source = _import_object(kind, config_key) if ":" in kind else entry_points(group="errands.toolsets")[kind].load()
    reject_celery_task(source, f"{config_key}: {kind}")
    if isinstance(source, type) and issubclass(source, Toolset):
        if inspect.isabstract(source):
            raise ConfigError(f"{config_key}: {kind} has no `open` method")
        try:
            return source.model_validate(
                {"name": name.rpartition(":")[2], **table}, context={"config_directory": get_config_directory()}
            )
        except ValidationError as error:
            raise ConfigError(format_field_errors(error.errors(), "tools", name)) from None
    if table:
        raise ConfigError(f"tools.{name}: {kind} is not a Toolset class, so it takes no settings")
    if isinstance(source, Tool | Toolset):
        return source
    if callable(source):
        return tool(source)
    raise ConfigError(f"{config_key}: {kind} is neither a function nor a Toolset")


def reject_celery_task(candidate: object, label: str) -> None:
    function = candidate.function if isinstance(candidate, Tool) else candidate
    if isinstance(function, Task) or (isinstance(function, type) and issubclass(function, Task)):
        raise ConfigError(
            f"{label} is a Celery task, which would run inside the Errands worker instead of on its own queue. "
            'Celery tasks need kind = "celery", which is not available yet; '
            "list a function tool that calls `task.delay()` instead"
        )


def _import_object(path: str, config_key: str) -> Any:
    module, _, name = path.partition(":")
    try:
        return resolve_name(path)
    except (Exception, SystemExit) as error:
        cause = describe_load_error(error)
        if isinstance(error, ModuleNotFoundError) and error.name == module:
            cause += f"; {suggest_name(module, [info.name for info in iter_modules([str(get_config_directory())])])}"
        elif isinstance(error, AttributeError) and module in sys.modules:
            members = vars(sys.modules[module]).items()
            tool_names = [key for key, value in members if callable(value) or isinstance(value, Toolset)]
            cause += f"; {suggest_name(name, tool_names)}"
        raise ConfigError(f"{config_key}: {path} cannot be imported: {cause}") from None


def describe_load_error(error: BaseException) -> str:
    error = flatten_exception(error)[0]
    if isinstance(error, SystemExit):
        return f"it called sys.exit({error.code!r})"
    return mask_secrets(str(error) if isinstance(error, ConfigError) else f"{type(error).__name__}: {error}")
