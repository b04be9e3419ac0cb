"""A configuration error is reported in one line, and a configured URL is never replaced by a local one."""

import json
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from errands.testing import ScriptedModel
from errands.testing.process import allocate_port

CONFIG = Path(__file__).with_name("errands.toml")
OPTIONS = {"workers": 0}


def read_error_line(command):
    (line,) = command.wait_for_exit(1).err.splitlines()
    assert command.out == ""
    assert line.startswith("errands: ")
    return line


def get_store_urls(deployment):
    return {name: deployment.env[name] for name in ("ERRANDS_DATABASE_URL", "ERRANDS_REDIS_URL")}


@pytest.mark.parametrize(
    ("arguments", "env", "expected_fragments"),
    [
        (["run", "Hi"], {"ANTHROPIC_BASE_URL": None}, ["ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL", "tasks.py ask"]),
        (["run", "Hi"], {"ANTHROPIC_BASE_URL": "127.0.0.1"}, ["ANTHROPIC_BASE_URL must start with http"]),
        (["run", "Hi", "--agent", "defualt"], {}, ["'defualt'", "default"]),
        (["run", "Hi", "--attach", "missing.png"], {}, ["missing.png: No such file"]),
        (["keys", "list", "--config", "missing.toml"], {}, ["missing.toml"]),
    ],
)
def test_invalid_arguments_or_environment_fail_before_stores_start(cli, tmp_path, arguments, env, expected_fragments):
    line = read_error_line(cli.start_command(*arguments, ERRANDS_HOME=tmp_path, **env))

    assert [fragment for fragment in expected_fragments if fragment not in line] == []
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("setting", "expected_fragments"),
    [
        ("max_trns = 3", ["max_trns", "max_turns"]),
        ('tools = ["broken:tool"]', ["agents.default.tools", "broken:tool", "ZeroDivisionError"]),
    ],
)
def test_invalid_config_or_tool_is_reported_in_one_line(cli, deployment, tmp_path, setting, expected_fragments):
    (tmp_path / "broken.py").write_text("1 / 0")
    (tmp_path / "errands.toml").write_text(f"[agents.default]\n{setting}")

    line = read_error_line(
        cli.start_command("run", "Hi", "--config", tmp_path / "errands.toml", **get_store_urls(deployment))
    )

    assert [fragment for fragment in expected_fragments if fragment not in line] == []


def test_unreachable_url_does_not_fall_back_to_local_api(cli, tmp_path):
    address = f"127.0.0.1:{allocate_port()}"
    env = {"ERRANDS_URL": f"http://{address}", "ERRANDS_API_KEY": "a-key", "ERRANDS_HOME": tmp_path}

    for command in [cli.start_command("run", "Hi", **env), cli.start_command("list", **env)]:
        assert f"the API at {address} cannot be reached" in read_error_line(command)
    assert not list(tmp_path.iterdir())


def test_database_command_warns_when_it_ignores_api_url(cli, deployment):
    command = cli.start_command("keys", "list", ERRANDS_URL=deployment.url).wait_for_exit(0)

    assert "the local database, not the one behind ERRANDS_URL" in command.err


def test_invalid_api_key_is_reported(cli, deployment):
    assert "key" in read_error_line(cli.start_command("list", ERRANDS_URL=deployment.url, ERRANDS_API_KEY="wrong"))


def test_url_of_another_service_is_reported(cli):
    with ScriptedModel() as other_server:
        assert "not an Errands problem response" in read_error_line(
            cli.start_command("list", ERRANDS_URL=other_server.url, ERRANDS_API_KEY="a-key")
        )


def test_each_database_has_its_own_runs_and_reuses_its_key(cli, deployment):
    run = cli.start_command("run", "Hi", "--json", **get_store_urls(deployment)).wait_for_exit(0).json
    assert deployment.client.get(run["id"]).answer == "Done."
    keys = deployment.execute_sql("SELECT name FROM errands.keys ORDER BY name")

    local = cli.start_command("list", "--json").wait_for_exit(0).json
    configured = cli.start_command("list", "--json", **get_store_urls(deployment)).wait_for_exit(0).json

    assert [run["id"] in json.dumps(page) for page in (local, configured)] == [False, True]
    assert deployment.execute_sql("SELECT name FROM errands.keys ORDER BY name") == keys


def test_database_url_requires_redis_url(cli, deployment):
    assert "ERRANDS_REDIS_URL is not set" in read_error_line(
        cli.start_command("list", ERRANDS_DATABASE_URL=deployment.database_url)
    )


def test_wrong_database_password_is_reported_but_not_printed(cli, deployment):
    wrong_url = deployment.database_url.replace(urlsplit(deployment.database_url).password, "not-the-password")

    line = read_error_line(
        cli.start_command("run", "Hi", **get_store_urls(deployment) | {"ERRANDS_DATABASE_URL": wrong_url})
    )

    assert "ERRANDS_DATABASE_URL does not work: password authentication failed" in line
    assert "not-the-password" not in line


def test_check_without_configuration_uses_local_stores_and_calls_model(cli, scripted_model):
    lines = cli.start_command("check").wait_for_exit(0).out.splitlines()

    assert [line.split()[0] for line in lines] == ["ok"] * 5
    (request,) = scripted_model.requests
    assert "echo" in [tool["name"] for tool in request.body["tools"]]
