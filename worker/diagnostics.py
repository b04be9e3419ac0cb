"""For `errands tools`, `check` and `restored`, which load tools and call the model as a worker does."""

from collections.abc import AsyncIterator, Awaitable, Sequence

from errands.broker.notifications import Broker
from errands.config.file import AgentConfig, Config, load_config
from errands.config.settings import Settings
from errands.domain.run_state import RunState
from errands.domain.steps import StepRecord
from errands.errors import ConfigError, ErrandsError
from errands.observability.secrets import mask_secrets
from errands.providers.messages_client import MessagesClient, ModelError
from errands.providers.stream_parser import ModelReply
from errands.store.database import Database
from errands.worker.maintenance.webhook_sender import WebhookSender
from errands.worker.request_builder import build_request
from errands.worker.tool_registry import AgentTools, ToolRegistry


async def load_agent_tools(agent_names: Sequence[str]) -> dict[str, AgentTools]:
    config = load_config()
    agents = config.select_agents(agent_names)
    async with ToolRegistry(config, agents) as registry:
        if errors := [registry.describe_unavailable(name) for name in agents if name not in registry.tools_by_agent]:
            raise ErrandsError(f"a toolset is down. {errors[0]}")
        return {name: registry.tools_by_agent[name] for name in agents}


async def list_idempotent_agents() -> list[str]:
    """The agents whose toolsets are all available, and whose tools are all idempotent."""
    config = load_config()
    async with ToolRegistry(config, config.agents) as registry:
        return [
            name
            for name, agent_tools in registry.tools_by_agent.items()
            if all(tool.idempotent for tool in agent_tools.tools.values())
        ]


async def run_checks(agent_names: Sequence[str]) -> AsyncIterator[tuple[str, str | None]]:
    """The name of each check, with its error if it failed."""
    config, settings = load_config(), Settings()
    agents = config.select_agents(agent_names)
    yield f"config {settings.config_file or '(the default)'}", None
    async with Database(settings.require_database_url()) as database:
        yield "Postgres and its schema", await _capture_error(database.check_schema())
        for name in config.webhooks:
            yield f"webhook {name}: settings", await _capture_error(_check_webhook(config, name, database))
    yield "Redis", await _capture_error(_check_redis(settings))
    try:
        async with ToolRegistry(config, agents) as registry:
            for name, agent in agents.items():
                agent_tools = registry.tools_by_agent.get(name)
                yield f"agent {name}: tools", None if agent_tools else registry.describe_unavailable(name)
                if agent_tools:
                    yield f"agent {name}: {agent.model}", await _capture_error(_check_model(config, agent, agent_tools))
    except ConfigError as error:
        yield "tools, so no model was tried", str(error)


async def _check_redis(settings: Settings) -> None:
    async with Broker(settings.require_redis_url()) as broker:
        await broker.check_clients()


async def _check_webhook(config: Config, name: str, database: Database) -> None:
    WebhookSender(name, config.webhooks[name], database)


async def _check_model(config: Config, agent: AgentConfig, agent_tools: AgentTools) -> None:
    """With the agent's own prompt, tools and schema, so that the API validates those too. No call is executed."""
    goal = StepRecord.from_data("goal", {"type": "text", "text": "This is a test. Reply briefly, with no tools."})
    state = RunState([goal])
    state.output_schema = agent.output_schema
    body = build_request(agent, agent.model, config.models[agent.model], 64, agent_tools.version, state)
    async with MessagesClient(stall_seconds=60) as client:
        await client.stream_reply(body, ModelReply())


async def _capture_error(check: Awaitable[object]) -> str | None:
    try:
        await check
    except ModelError as error:
        return error.message
    except (ErrandsError, OSError) as error:
        return mask_secrets(str(error))
    return None
