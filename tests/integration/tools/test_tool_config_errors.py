"""Config settings that are checked when toolsets open or a process starts."""

import asyncio
import subprocess
import sys

import pytest

from errands import ConfigError
from errands.testing.process import allocate_port
from errands.worker import tool_registry
from errands.worker.tool_registry import ToolRegistry
from support.config_loader import (
    build_agent_toml,
    create_toml_loader,  # noqa: F401
)


async def open_tools(config):
    async with ToolRegistry(config, config.agents) as registry:
        return registry.tools_by_agent


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (build_agent_toml("t", table="kind = 'sql', uri = 'x'"), r"tools.t: unknown key 'uri'; did you mean url\?"),
        (
            build_agent_toml("t", table="kind = 'sql', url = '${UNSET}'"),
            "tools.t.url: the environment variable UNSET is not set",
        ),
        (build_agent_toml("t", table="kind = 'sql', url = 'sqlite:///none.db'"), "tools.t.url: .*none.db"),
        (build_agent_toml("t", table="kind = 'search', folder = 'none'"), "tools.t.folder: .*none is not a directory"),
        (build_agent_toml("t", table="kind = 'web_search', approval = true"), "tools.t: approval cannot apply"),
        (
            build_agent_toml("t", table="kind = 'http', base_url = 'http://127.0.0.1', approval = ['t_']"),
            "tools.t.approval: ",
        ),
        (build_agent_toml("t", table="kind = 'config_tools:refund', timeout = 1"), "tools.t: .* takes no settings"),
        (build_agent_toml("t", table="kind = 'config_tools:Unopened'"), "tools.t.kind: .* has no `open` method"),
        (build_agent_toml("sql"), "tools.sql.url: Field required"),
        (
            build_agent_toml("config_tools:refnd"),
            r"agents.a.tools: config_tools:refnd cannot be imported: .* did you mean refund\?",
        ),
        (build_agent_toml("config_tool:refund"), r"agents.a.tools: .* did you mean config_tools\?"),
        (build_agent_toml("config_tools:LIMIT"), "agents.a.tools: .* is neither a function nor a Toolset"),
        (build_agent_toml("config_tools:python", "python"), "agents.a.tools: two of them are named python"),
        (build_agent_toml("config_tools:Slow"), "the account is invalid"),
    ],
)
def test_invalid_tool_setting_is_reported_when_the_registry_opens(load_toml, text, message):
    config = load_toml(text)
    with pytest.raises(ConfigError, match=message):
        asyncio.run(open_tools(config))


def test_config_error_after_the_open_timeout_is_reported(load_toml, monkeypatch):
    monkeypatch.setattr(tool_registry, "_OPEN_TIMEOUT_SECONDS", 0)
    config = load_toml(build_agent_toml("config_tools:Slow"))

    async def wait_for_open_error():
        async with ToolRegistry(config, config.agents) as registry, asyncio.timeout(30):
            while "not answered" in registry.describe_unavailable("a"):
                await asyncio.sleep(0.01)
            return registry.describe_unavailable("a")

    assert asyncio.run(wait_for_open_error()) == "config_tools:Slow: the account is invalid"


def test_variables_are_expanded_except_in_stored_text(load_toml, monkeypatch):
    monkeypatch.setenv("NUMBER", "12")
    monkeypatch.setenv("EMPTY", "")
    config = load_toml("""
        tools.t = { kind = "python", description = "Costs ${NUMBER}.", timeout = "${NUMBER}" }
        [agents.a]
        system = "Say ${NUMBER}."
        tools = ["t"]
        effort = "${EMPTY:-low}"
        max_turns = "${NUMBER:-3}"
        daily_budget_usd = "${UNSET:-1}.${NUMBER}"
    """)
    agent, tool = config.agents["a"], asyncio.run(open_tools(config))["a"].tools["t"]
    assert (agent.system, agent.effort, agent.max_turns, agent.daily_budget_usd) == ("Say ${NUMBER}.", "low", 12, 1.12)
    assert tool.timeout == 12 and tool.description.startswith("Costs ${NUMBER}.")


@pytest.mark.parametrize(
    ("command", "text", "message"),
    [
        ("api --port 0", "agents.a.max_turn = 1", "did you mean max_turns?"),
        ("worker", "agents.a.max_turn = 1", "did you mean max_turns?"),
        ("tools", build_agent_toml("config_tools:refnd"), "did you mean refund?"),
    ],
)
def test_config_error_exits_the_process_with_one_line(load_toml, tmp_path, monkeypatch, command, text, message):
    monkeypatch.setenv("ERRANDS_DATABASE_URL", f"postgresql://127.0.0.1:{allocate_port()}/errands")
    monkeypatch.setenv("ERRANDS_REDIS_URL", f"redis://127.0.0.1:{allocate_port()}")
    (tmp_path / "errands.toml").write_text(text)
    arguments = [sys.executable, "-Pm", "errands", *command.split()]
    process = subprocess.run(arguments, capture_output=True, text=True, timeout=120)
    [line] = process.stderr.splitlines()
    assert process.returncode == 1 and message in line
