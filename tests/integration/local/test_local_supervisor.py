"""Sharing the local Postgres and Redis between processes."""

import json
import os
import pwd
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import errands
from errands.errors import ErrandsError
from errands.local.programs import find_program
from errands.local.servers import Postgres, Redis
from errands.local.supervisor import open_local_stores
from errands.testing.process import wait_until
from support.local_server_helpers import (
    fetch_value,
    have_exited,
    kill_processes,
    list_process_trees,
    ping_redis,
    write_script,
)

CLIENT_SCRIPT = """
import json, pathlib, sys
from errands.local.supervisor import open_local_stores

with open_local_stores(pathlib.Path(sys.argv[1])) as urls:
    try:
        print(json.dumps([urls.database_url, urls.redis_url]), flush=True)
        sys.stdin.readline()
    except KeyboardInterrupt:
        print("interrupted", flush=True)
        sys.stdin.readline()
"""
IMPORT_PATH = os.pathsep.join(str(Path(module.__file__).parents[1]) for module in (errands, psutil))


def list_accounts():
    """Yield an interpreter and Popen options for the current user and, under root, for an unprivileged user."""
    yield pytest.param((sys.executable, {}), id="current_user")
    if os.geteuid() == 0:
        nobody = pwd.getpwnam("nobody")
        options = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        for python in (sys.executable, "/usr/bin/python3"):
            with suppress(OSError, subprocess.CalledProcessError):
                command = [python, "-Pc", "import errands.local.supervisor"]
                subprocess.run(command, env={"PYTHONPATH": IMPORT_PATH}, capture_output=True, check=True, **options)
                yield pytest.param((python, options), id="unprivileged_user")
                return


class ClientProcess(subprocess.Popen):
    """A process that stays inside `open_local_stores` until it reads a line or EOF on stdin."""

    def wait_until_connected(self):
        line = self.stdout.readline()
        assert line, self.stderr.read()
        self.database_url, self.redis_url = self.urls = json.loads(line)
        return self.assert_servers_respond()

    def assert_servers_respond(self):
        assert fetch_value(self.database_url, "select 1") == 1
        assert ping_redis(self.redis_url)
        return self

    def exit_cleanly(self):
        assert self.communicate("\n", timeout=60) == ("", "")
        assert self.returncode == 0

    def get_cleanup_process(self):
        (process,) = (child for child in psutil.Process(self.pid).children() if "errands-cleanup" in child.cmdline())
        return process


class SharedStores:
    def __init__(self, path, python, options):
        self.path, self.python, self.options, self.clients = path, python, options, []
        self.postgres, self.redis = Postgres(path / "postgres"), Redis(path / "redis")

    def start_client(self):
        bin_directories = [str(find_program(name).parent) for name in ("postgres", "redis-server")]
        env = os.environ | {"PATH": os.pathsep.join([*bin_directories, os.defpath]), "PYTHONPATH": IMPORT_PATH}
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        command = [self.python, "-Pc", CLIENT_SCRIPT, self.path]
        self.clients.append(ClientProcess(command, env=env, text=True, start_new_session=True, **pipes, **self.options))
        return self.clients[-1]

    def list_server_processes(self):
        return list_process_trees(self.postgres.pid, self.redis.pid)


@pytest.fixture(params=list(list_accounts()))
def stores(request, public_directory, cluster_template):
    python, options = request.param
    public_directory.chmod(0o700)
    stores = SharedStores(public_directory / "home", python, options)
    shutil.copytree(cluster_template, stores.postgres.data_directory)
    for path in [public_directory, *public_directory.rglob("*")]:
        os.chown(path, options.get("user", -1), -1)
    yield stores
    for client in stores.clients:
        with client:  # Closing stdin makes it exit.
            pass
    stores.postgres.kill()
    stores.redis.kill()


def test_concurrent_first_clients_share_servers_until_last_exits(stores):
    shutil.rmtree(stores.path)
    *others, last = [client.wait_until_connected() for client in [stores.start_client() for _ in range(4)]]
    assert all(client.urls == last.urls for client in others)
    assert stores.path.stat().st_mode & 0o777 == 0o700
    processes = [*stores.list_server_processes(), *(client.get_cleanup_process() for client in stores.clients)]
    for client in others:
        client.exit_cleanly()  # This reads to EOF, so it also checks that the servers inherit no pipe.
    last.assert_servers_respond().exit_cleanly()
    assert have_exited(processes)


def test_client_starting_during_shutdown_finds_data(stores):
    client = stores.start_client().wait_until_connected()
    for count in range(1, 4):
        fetch_value(client.database_url, "insert into notes values ('saved')")
        exiting_client, client = client, stores.start_client()
        exiting_client.exit_cleanly()
        assert fetch_value(client.wait_until_connected().database_url, "select count(*) from notes") == count
    client.exit_cleanly()


def test_servers_stop_when_last_client_is_killed(stores):
    first, last = stores.start_client().wait_until_connected(), stores.start_client().wait_until_connected()
    servers = stores.list_server_processes()
    cleanup_processes = [first.get_cleanup_process(), last.get_cleanup_process()]
    os.killpg(first.pid, signal.SIGKILL)
    wait_until(lambda: have_exited(cleanup_processes[:1]), 30)
    os.killpg(last.assert_servers_respond().pid, signal.SIGKILL)
    wait_until(lambda: have_exited(servers + cleanup_processes), 30)


def test_servers_stop_after_data_directory_is_deleted(stores):
    client = stores.start_client().wait_until_connected()
    processes = [*stores.list_server_processes(), client.get_cleanup_process()]
    shutil.rmtree(stores.path)
    client.kill()
    wait_until(lambda: have_exited(processes), 30)
    assert not stores.path.exists()


@pytest.mark.parametrize("killed_servers", ["", "postgres", "redis", "postgres redis"])
def test_next_start_recovers_from_sigkill(stores, killed_servers):
    client = stores.start_client().wait_until_connected()
    fetch_value(client.database_url, "insert into notes values ('saved')")
    before = stores.list_server_processes()
    servers = [psutil.Process(getattr(stores, name).pid) for name in killed_servers.split()]
    kill_processes([client.get_cleanup_process(), psutil.Process(client.pid), *servers])
    client = stores.start_client().wait_until_connected()
    assert fetch_value(client.database_url, "select note from notes") == "saved"
    after = stores.list_server_processes()
    client.exit_cleanly()
    assert have_exited(before + after)


def test_new_client_restarts_dead_servers_at_same_urls(stores):
    first = stores.start_client().wait_until_connected()
    kill_processes(stores.list_server_processes())
    assert stores.start_client().wait_until_connected().urls == first.urls


def test_sigint_keeps_servers_running_until_client_exits(stores):
    client = stores.start_client().wait_until_connected()
    processes = [*stores.list_server_processes(), client.get_cleanup_process()]
    assert client.pid not in {
        os.getpgid(pid) for pid in (stores.postgres.pid, stores.redis.pid, client.get_cleanup_process().pid)
    }
    os.killpg(client.pid, signal.SIGINT)
    assert client.stdout.readline() == "interrupted\n"
    client.assert_servers_respond().exit_cleanly()
    assert have_exited(processes)


def test_redis_startup_failure_stops_postgres(cluster_template, tmp_path, monkeypatch):
    shutil.copytree(cluster_template, tmp_path / "postgres")
    write_script(tmp_path / "bin/redis-server", "echo 'out of memory'; exit 1")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    with (
        pytest.raises(ErrandsError, match=r"(?s)redis-server did not start.*out of memory"),
        open_local_stores(tmp_path),
    ):
        pass
    assert not psutil.pid_exists(Postgres(tmp_path / "postgres").pid)


def test_unusable_data_directory_is_named_in_error(tmp_path):
    (tmp_path / "file").touch()
    with (
        pytest.raises(ErrandsError, match=r"cannot use the data directory .*file"),
        open_local_stores(tmp_path / "file"),
    ):
        pass


def test_supervisor_imports_no_heavy_modules():
    code = "import sys, errands.local.supervisor; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"asyncio", "celery", "pydantic", "rattler", "redis", "sqlalchemy"} & set(imported)
