"""The services in docker-compose.yml, read with `docker-compose config`, which needs no Docker engine."""

import functools
import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import pytest
import yaml

from errands import Client
from errands.local.programs import find_program
from errands.local.servers import Redis
from errands.testing import Reply, call
from errands.testing.process import allocate_port, wait_until
from errands.toolkit.definitions import Tool

ROOT = Path(__file__).parents[3]
SECRETS = {name: f"secret-{name}" for name in re.findall(r"^(\w+)=$", (ROOT / ".env.example").read_text(), re.M)}
Services = dict[str, dict[str, Any]]


@functools.cache
def find_compose_command() -> list[str]:
    """A `docker` client may lack the Compose plugin. Some builds report no version, so probe for a feature of 2.24."""
    probe = b"{name: probe, services: {probe: {image: probe, env_file: [{path: missing, required: false}]}}}"
    for command in (["docker-compose"], ["docker", "compose"]):
        if shutil.which(command[0]):
            result = subprocess.run([*command, "--file", "-", "config"], input=probe, cwd="/", capture_output=True)
            if result.returncode == 0:
                return command
    pytest.skip("Docker Compose 2.24 or later is not installed")


def render_compose_config(directory: Path, variables: dict[str, str]) -> subprocess.CompletedProcess[str]:
    """Run `config` on a copy in `directory`, so that a developer's own .env is not read."""
    program = find_compose_command()
    shutil.copy(ROOT / "docker-compose.yml", directory)
    shutil.copy(ROOT / ".env.example", directory / ".env")
    env = {"PATH": os.environ["PATH"], "HOME": str(Path.home()), **variables}
    return subprocess.run(
        [*program, "config", "--format", "json"], cwd=directory, env=env, capture_output=True, text=True
    )


@pytest.fixture(scope="module")
def directory(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return tmp_path_factory.mktemp("compose")


@pytest.fixture(scope="module")
def services(directory: Path) -> Services:
    (directory / ".env.worker").write_text("ORDERS_URL=secret-ORDERS_URL\n")
    result = render_compose_config(directory, SECRETS)
    assert result.returncode == 0, result.stderr
    parsed_services: Services = json.loads(result.stdout)["services"]
    return parsed_services


def get_option(service: dict[str, Any], name: str) -> str:
    command: list[str] = service["command"]
    return command[command.index(name) + 1]


@pytest.mark.parametrize("missing_secret", SECRETS)
def test_no_secret_has_a_default(missing_secret: str, tmp_path: Path) -> None:
    result = render_compose_config(tmp_path, SECRETS | {missing_secret: ""})
    assert result.returncode != 0
    assert missing_secret in result.stderr


def test_each_secret_reaches_only_the_services_that_use_it(services: Services) -> None:
    services_by_secret = {
        secret: {name for name, service in services.items() if f"secret-{secret}" in json.dumps(service)}
        for secret in [*SECRETS, "ORDERS_URL"]
    }
    assert services_by_secret == {
        "ANTHROPIC_API_KEY": {"worker"},
        "ORDERS_URL": {"worker"},
        "ERRANDS_AUDIT_KEY": {"migrate", "api", "worker"},
        "POSTGRES_PASSWORD": {"migrate", "api", "worker", "postgres"},
        "REDIS_PASSWORD": {"migrate", "api", "worker", "redis"},
        "GRAFANA_PASSWORD": {"grafana"},
    }


def test_ports_bind_to_loopback_and_no_store_publishes_one(services: Services) -> None:
    published_ports = {
        (name, port.get("host_ip")) for name, service in services.items() for port in service.get("ports", [])
    }
    assert published_ports == {(name, "127.0.0.1") for name in ("api", "prometheus", "alertmanager", "grafana")}


def test_servers_have_health_checks_and_restart(services: Services) -> None:
    for name in services.keys() - {"migrate"}:
        assert services[name]["healthcheck"]["test"], name
        assert services[name]["restart"] == "unless-stopped", name


def test_data_is_stored_in_volumes(services: Services) -> None:
    for name in ("postgres", "prometheus", "alertmanager", "grafana"):
        assert any(volume["type"] == "volume" for volume in services[name]["volumes"]), name


def test_mounted_files_exist_and_are_read_only(services: Services, directory: Path) -> None:
    for service in services.values():
        for volume in service.get("volumes", []):
            if volume["type"] == "bind":
                assert (ROOT / Path(volume["source"]).relative_to(directory)).exists()
                assert volume["read_only"]


def test_migration_completes_before_api_and_worker_start(services: Services) -> None:
    assert services["migrate"]["restart"] == "no"
    assert services["migrate"]["depends_on"]["postgres"]["condition"] == "service_healthy"
    for name in ("api", "worker"):
        assert services[name]["depends_on"]["migrate"]["condition"] == "service_completed_successfully"


def test_services_run_errands_directly_as_non_root(services: Services) -> None:
    assert re.findall(r"^USER (.+)", (ROOT / "Dockerfile").read_text(), re.M) == ["10001"]
    for name in ("migrate", "api", "worker"):
        assert services[name]["command"][:2] == ["errands", name]
        assert not services[name].get("user")
        assert not services[name].get("entrypoint")


def test_stop_grace_period_exceeds_the_tool_timeout(services: Services) -> None:
    parts = re.findall(r"(\d+)([hms])", services["worker"]["stop_grace_period"])
    seconds = sum(int(number) * {"h": 3600, "m": 60, "s": 1}[unit] for number, unit in parts)
    assert seconds > Tool.timeout


@pytest.mark.parametrize(("name", "host_option"), [("api", "--host"), ("worker", "--metrics-host")])
def test_prometheus_discovers_every_container(services: Services, name: str, host_option: str) -> None:
    jobs = yaml.safe_load((ROOT / "deploy" / "prometheus.yml").read_text())["scrape_configs"]
    [discovery] = next(job["dns_sd_configs"] for job in jobs if job["job_name"] == f"errands-{name}")
    assert discovery["names"] == [name]
    assert discovery["port"] == int(get_option(services[name], "--metrics-port"))
    assert get_option(services[name], host_option) == "0.0.0.0"


def test_compose_commands_finish_a_run_as_local_processes(errands_postgres, scripted_model, tmp_path):
    """Only the addresses and the mounted directory are replaced with local ones."""
    scripted_model.script = lambda request: (
        request.results[0]["content"] if request.turn else Reply(call("python", {"code": "6 * 7"}))
    )
    subprocess.run([find_program("psql"), errands_postgres.url, "-qc", "CREATE DATABASE errands"], check=True)
    with ExitStack() as stack:
        postgres, redis = urlsplit(errands_postgres.url), urlsplit(stack.enter_context(Redis(tmp_path / "redis")).url)
        (tmp_path / ".env.worker").write_text(f"ANTHROPIC_BASE_URL={scripted_model.url}\n")
        passwords = {"POSTGRES_PASSWORD": postgres.password, "REDIS_PASSWORD": redis.password}
        replacements = {
            "@postgres": f"@127.0.0.1:{postgres.port}",
            "@redis": f"@127.0.0.1:{redis.port}",
            "0.0.0.0": "127.0.0.1",
            "/agents": str(ROOT / "deploy" / "agents"),
            **{port: str(allocate_port()) for port in ("8000", "8001", "8002")},
        }
        text = render_compose_config(tmp_path, SECRETS | passwords).stdout
        pattern = re.compile("|".join(rf"{re.escape(original)}\b" for original in replacements))
        services = json.loads(pattern.sub(lambda match: replacements[match[0]], text))["services"]

        def start_process(name, command, **options):
            env = {"PATH": str(Path(sys.executable).parent), **services[name]["environment"]}
            process = stack.enter_context(subprocess.Popen(command, env=env, cwd=tmp_path, text=True, **options))
            stack.callback(process.kill)
            return process

        def is_healthy(name):
            assert servers[name].poll() is None
            return start_process(name, services[name]["healthcheck"]["test"][1:], stderr=subprocess.DEVNULL).wait() == 0

        assert start_process("migrate", services["migrate"]["command"]).wait() == 0
        servers = {name: start_process(name, services[name]["command"]) for name in ("api", "worker")}
        create_key_command = re.search(r"docker compose exec api (.+)", (ROOT / "docker-compose.yml").read_text())[1]
        key = start_process("api", create_key_command.split(), stdout=subprocess.PIPE).stdout.read().strip()
        with Client(f"http://127.0.0.1:{replacements['8000']}", key) as client:
            assert client.wait(client.submit("What is 6 times 7?"), timeout=120).answer == "42"
        wait_until(lambda: all(map(is_healthy, servers)))
        for server in servers.values():
            server.terminate()
        assert [server.wait() for server in servers.values()] == [0, 0]
