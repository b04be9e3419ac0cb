"""Parsing and validation of errands.toml."""

import pytest

from errands import ConfigError
from errands.config.file import expand_variables, load_config
from support.config_loader import (
    build_agent_toml,
    create_toml_loader,  # noqa: F401
)

SAMPLE_CONFIG = '''# Support
[agents.default]
system = """
Answer for the café.
Be brief."""
max_turns = 7
max_cost_usd = 2.5
effort = "low"
'''


def test_default_config_has_one_agent_with_the_python_tool(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    [(name, agent)] = load_config().agents.items()
    assert (name, agent.tools) == ("default", ["python"])
    assert agent.limits == {"max_turns": 30, "max_cost_usd": 5, "max_seconds": 3600, "max_repeats": 10}


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(SAMPLE_CONFIG.replace("\n", "\r\n"), id="crlf"),
        pytest.param(SAMPLE_CONFIG.replace("\n", "\r"), id="cr"),
        pytest.param(SAMPLE_CONFIG.replace("\n", "\r\n", 4), id="mixed line endings"),
        pytest.param(SAMPLE_CONFIG.encode("utf-8-sig"), id="byte-order mark"),
        pytest.param(SAMPLE_CONFIG.strip(), id="no trailing newline"),
        pytest.param(SAMPLE_CONFIG.replace("7", "7  # 七 ✅"), id="comment"),
        pytest.param(SAMPLE_CONFIG.replace("7", '"7"').replace("2.5", '"2.5"'), id="numbers as text"),
    ],
)
def test_line_endings_and_formatting_do_not_change_the_config(load_toml, text):
    agent = load_toml(text).agents["default"]
    assert (agent.system, agent.max_turns, agent.max_cost_usd) == ("Answer for the café.\nBe brief.", 7, 2.5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"```toml\n{SAMPLE_CONFIG}```", "line 1, column 1"),
        (SAMPLE_CONFIG.replace("effort = ", "effort =\xa0"), "line 8, column 9"),
        (SAMPLE_CONFIG.encode("utf-16"), "save the file as UTF-8"),
        (SAMPLE_CONFIG.encode("cp1252"), "save the file as UTF-8"),
        (SAMPLE_CONFIG.replace("low", "Low"), "agents.default.effort: Input should be 'low'"),
        ("agent.a.max_turns = 1", "unknown key 'agent'; did you mean agents?"),
        ("tool.t.url = '${UNSET}'", "unknown key 'tool'; did you mean tools?"),
        ("agents.a.max_turn = 1", "agents.a: unknown key 'max_turn'; did you mean max_turns?"),
        ("agents.a.max_turns = 0", "agents.a.max_turns: Input should be greater than 0"),
        ("agents.a.max_turns = true", "agents.a.max_turns: Input should be a valid integer"),
        ("agents.a.max_cost_usd = '2,50'", "agents.a.max_cost_usd: Input should be a valid number"),
        ("agents.a.max_cost_usd = nan", "agents.a.max_cost_usd: Input should be"),
        ("agents.a.model = 'claude-sonet-5-6'", "has no price; did you mean claude-sonnet-5-6?"),
        ("agents.a.model = '${UNSET}'", "agents.a.model: the environment variable UNSET is not set"),
        ("agents.a.tools = 'python'", "agents.a.tools: Input should be a valid list"),
        (
            build_agent_toml("pyton"),
            "agents.a.tools: 'pyton' is neither module:name nor a known name; did you mean python?",
        ),
        ("tools.t.kind = 'sqll'", "tools.t.kind: 'sqll' is neither module:name nor a known name; did you mean sql?"),
        ("tools.t.url = 'x'", "tools.t: kind is missing; choose from code_execution, http"),
        ("models.m.usd_per_mtok = { input = 0, ouput = 0 }", "usd_per_mtok: unknown key 'ouput'; did you mean output?"),
        ("webhooks.w = { url = 'x', secert = 'y' }", "webhooks.w: unknown key 'secert'; did you mean secret?"),
        ("agents.a = { model = 'claude-haiku-4-5', effort = 'low' }", "does not support effort='low'; remove effort"),
        ("agents.a = { model = 'claude-opus-4-5-20251101', effort = 'max' }", "choose from low, medium, high"),
        ("agents.a.effort = 'low'\nmodels.claude-sonnet-5-6.effort_levels = []", "agents.a.effort: claude-sonnet-5-6"),
        ("agents.a.max_tokens = 128_001", "agents.a.max_tokens: 128001 exceeds max_output=128000"),
        ("agents.a.max_tokens = true", "agents.a.max_tokens: Input should be a valid integer"),
        ("models = 1", "models: Input should be"),
        ("webhooks.w = { url = 'x', secret = 'y', tenant = '${TENANT}' }", "webhooks.w.tenant: must be a literal name"),
        ("tools.t = { kind = 'http', headers = { '${NAME}' = 'x' } }", "expanded in values, not in keys"),
        ("worker.lease_seconds = 0.01", "worker.lease_seconds: Input should be greater than or equal to 0.5"),
        ("worker.stuck_seconds = 1e300", "worker.stuck_seconds: Input should be less than"),
        ("worker.retention_days = true", "worker.retention_days: Input should be a valid number"),
        ("worker.retention_days = 99_999_999", "worker.retention_days: Input should be less than"),
        ("worker.lease_second = 1", "worker: unknown key 'lease_second'; did you mean lease_seconds?"),
    ],
)
def test_config_error_names_the_invalid_setting(load_toml, text, message):
    with pytest.raises(ConfigError) as raised:
        load_toml(text)
    assert message in str(raised.value)


@pytest.mark.parametrize(
    "value", ["${TOKEN_{tenant}}", "${A:-${B}}", "${A:-{tenant}}", "${A", "${}", "${ A }", "${A-b}", "${A} ${B:?unset}"]
)
@pytest.mark.parametrize(
    ("template", "path"),
    [
        ("tools.t = { kind = 'http', headers.Authorization = 'hunter2 %s' }", "tools.t.headers.Authorization"),
        ("tools.t = { kind = 'mcp', args = ['hunter2', '%s'] }", "tools.t.args"),
        ("webhooks.w = { url = '%s', secret = 'hunter2' }", "webhooks.w.url"),
    ],
)
def test_malformed_variable_is_rejected_at_load(load_toml, template, path, value):
    with pytest.raises(ConfigError, match=f"^{path}: .*`credentials`") as raised:
        load_toml(template % value)
    assert "hunter2" not in str(raised.value)


def test_variable_syntax_is_not_checked_in_stored_text_or_variable_values(load_toml, monkeypatch):
    monkeypatch.setenv("PASSWORD", "a${b")
    config = load_toml("agents.a.system = 'Write ${a.b}'\ntools.t = { kind = 'http', url = '${PASSWORD}/{tenant}' }")
    assert config.agents["a"].system == "Write ${a.b}"
    assert expand_variables(config.tools["t"], "tools", "t")["url"] == "a${b/{tenant}"


def test_unknown_model_accepts_any_effort_and_a_small_max_output(load_toml):
    config = load_toml("""
        agents.a = { model = "local", effort = "xhigh" }
        models.local = { usd_per_mtok = { input = 0, output = 0 }, max_output = 1024 }
    """)
    assert config.models["local"].supports_effort("xhigh")
