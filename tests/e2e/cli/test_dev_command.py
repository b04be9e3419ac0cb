"""`errands dev`."""

import signal
import socket
from pathlib import Path

import httpx2
import pytest

from errands import Client
from errands.errors import ConfigError
from errands.testing.process import allocate_port


@pytest.fixture
def client_environment(cli, monkeypatch):
    """Apply the environment of `cli` to this process."""
    for name, value in cli.env.items():
        monkeypatch.setenv(name, value)


def start_dev(cli, port):
    return cli.start_command("dev", "--port", str(port)).wait_for_output("Ctrl-C stops it.")


def read_key(dev):
    return Path(dev.out.split("Key      in ")[1].splitlines()[0]).read_text()


@pytest.fixture
def port():
    return allocate_port()


@pytest.fixture
def dev(cli, port):
    process = start_dev(cli, port)
    yield process
    process.terminate()
    process.wait_for_exit(0)


def test_commands_discover_running_dev(cli, dev):
    run = cli.start_command("run", "Hello", ANTHROPIC_BASE_URL=None).wait_for_exit(0)

    assert run.out == "Done.\n" and "on `errands dev`" in run.err


def test_dev_serves_console(dev, port):
    response = httpx2.get(f"http://127.0.0.1:{port}", follow_redirects=True, trust_env=False)

    assert (response.status_code, "<form" in response.text) == (200, True)


def test_second_dev_for_same_config_is_rejected(cli, dev, port):
    second = cli.start_command("dev", "--port", str(port)).wait_for_exit(1)

    assert f"already running for this config, at http://127.0.0.1:{port}" in second.err


def test_sigint_stops_every_process_without_logging_key(cli, dev, client_environment):
    with Client() as client:
        client.wait(client.submit("Hello"))

    dev.send_signal(signal.SIGINT)
    dev.wait_for_exit(0)

    assert cli.list_processes() == []
    assert read_key(dev) not in dev.out + dev.err


def test_restart_preserves_data_and_key(cli, dev, port, client_environment):
    key = read_key(dev)
    with Client() as client:
        run = client.wait(client.submit("Hello"))
    dev.send_signal(signal.SIGINT)
    dev.wait_for_exit(0)

    restarted = start_dev(cli, port)

    with Client(f"http://127.0.0.1:{port}", key) as client:
        assert client.get(run) == run
    restarted.terminate()
    restarted.wait_for_exit(0)


def test_killed_dev_is_not_discovered(cli, client_environment):
    dev = start_dev(cli, 0)

    dev.kill()
    dev.wait()

    with pytest.raises(ConfigError, match="no API URL is configured"):
        Client()


def test_port_in_use_fails_before_stores_start(cli, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        dev = cli.start_command("dev", "--port", str(listener.getsockname()[1]), ERRANDS_HOME=tmp_path).wait_for_exit(1)

    assert "in use" in dev.err
    assert "--port" in dev.err
    assert not list(tmp_path.glob("*/postgres"))
