"""Starting, stopping and securing the local Postgres and Redis."""

import json
import os
import shutil
import signal
import socket
import subprocess
from urllib.parse import urlsplit

import asyncpg
import psutil
import pytest
import redis

from errands.errors import ErrandsError
from errands.local.programs import get_postgres_account
from errands.local.servers import Postgres, Redis
from support.local_server_helpers import fetch_value, have_exited, kill_processes, list_process_trees, ping_redis


@pytest.fixture
def postgres(cluster_template, tmp_path):
    """Started in a copy of a data directory, which is faster than initdb and must also work."""
    with Postgres(shutil.copytree(cluster_template, tmp_path / "a copy")) as server:
        yield server


@pytest.fixture
def redis_server(tmp_path):
    with Redis(tmp_path / "redis") as server:
        yield server


@pytest.fixture(params=["postgres", "redis_server"])
def server(request):
    return request.getfixturevalue(request.param)


def test_postgres_is_durable_and_utf8(postgres):
    expected = {"fsync": "on", "synchronous_commit": "on", "server_encoding": "UTF8", "max_connections": "200"}
    assert {name: fetch_value(postgres.url, f"show {name}") for name in expected} == expected


def test_redis_neither_persists_nor_evicts(redis_server):
    expected = {"save": "", "appendonly": "no", "maxmemory-policy": "noeviction"}
    with redis.Redis.from_url(redis_server.url, decode_responses=True) as client:
        assert {name: client.config_get(name)[name] for name in expected} == expected


@pytest.mark.parametrize("stop_method", ["stop", "kill"])
def test_restart_preserves_urls_and_data(postgres, redis_server, stop_method):
    urls, processes = (postgres.url, redis_server.url), list_process_trees(postgres.pid, redis_server.pid)
    fetch_value(postgres.url, "insert into notes values ('saved')")
    for server in (postgres, redis_server):
        getattr(server, stop_method)()
    assert have_exited(processes)
    for server in (postgres, redis_server):
        server.start()
    assert (postgres.url, redis_server.url) == urls
    assert fetch_value(postgres.url, "select note from notes") == "saved"
    assert ping_redis(redis_server.url)


def test_stop_terminates_suspended_server(server):
    processes = list_process_trees(server.pid)
    os.kill(server.pid, signal.SIGSTOP)
    server.stop()
    assert have_exited(processes)


def test_start_changes_port_if_previous_is_in_use(server):
    server.kill()
    port = urlsplit(server.url).port
    with socket.create_server(("127.0.0.1", port)):
        server.start()
    assert urlsplit(server.url).port != port


def test_reused_pid_is_ignored_and_not_signalled(server):
    server.kill()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, **get_postgres_account()) as unrelated_process:
        for path in server.data_directory.glob("data/postmaster.pid"):
            path.write_text(path.read_text().replace(str(server.pid), str(unrelated_process.pid), 1))
        state = server.data_directory / "state.json"
        state.write_text(json.dumps(json.loads(state.read_text()) | {"pid": unrelated_process.pid}))
        server.start()
        server.stop()
        assert unrelated_process.poll() is None


def test_start_kills_processes_orphaned_by_crash(postgres):
    main, *orphans = list_process_trees(postgres.pid)
    orphans[0].suspend()  # A suspended backend keeps the shared memory attached.
    kill_processes([main])
    postgres.start()
    assert have_exited(orphans)
    assert fetch_value(postgres.url, "select 1") == 1


def test_wrong_password_is_rejected(postgres, redis_server):
    with pytest.raises(asyncpg.InvalidPasswordError):
        fetch_value(postgres.url.replace(urlsplit(postgres.url).password, "wrong"), "select 1")
    with pytest.raises(redis.AuthenticationError):
        ping_redis(f"redis://127.0.0.1:{urlsplit(redis_server.url).port}")
    assert fetch_value(postgres.url, "select array_agg(distinct auth_method) from pg_hba_file_rules") == [
        "scram-sha-256"
    ]


def test_servers_listen_only_on_loopback(postgres, redis_server):
    assert fetch_value(postgres.url, "show listen_addresses") == "127.0.0.1"
    assert fetch_value(postgres.url, "show unix_socket_directories") == ""
    assert {connection.laddr.ip for connection in psutil.Process(redis_server.pid).net_connections()} == {"127.0.0.1"}


def test_password_is_only_in_private_files(server):
    password = urlsplit(server.url).password
    assert password not in " ".join(psutil.Process(server.pid).cmdline())
    password_files = [
        path for path in server.data_directory.iterdir() if path.is_file() and password in path.read_text()
    ]
    assert {path.stat().st_mode & 0o777 for path in password_files} == {0o600}


def test_server_does_not_inherit_caller_environment(postgres, monkeypatch):
    monkeypatch.setenv("PGDATESTYLE", "German")
    (postgres.data_directory / "data/postgresql.conf").write_text("")
    postgres.stop()
    postgres.start()
    assert fetch_value(postgres.url, "show DateStyle") == "ISO, MDY"


def test_initdb_works_in_private_directory_and_preserves_its_mode(tmp_path):
    tmp_path.chmod(0o700)
    (tmp_path / "initdb-interrupted").mkdir()
    with Postgres(tmp_path) as server:
        assert fetch_value(server.url, "select 1") == 1
    assert {path.name for path in tmp_path.iterdir()} == {"data", "log", "state.json"}
    assert (tmp_path.stat().st_mode & 0o777, tmp_path.stat().st_uid) == (0o700, os.geteuid())


def test_startup_error_includes_log(postgres):
    postgres.stop()
    (postgres.data_directory / "data/postgresql.auto.conf").write_text("no_such_setting = 1\n")
    with pytest.raises(ErrandsError, match=r"(?s)postgres did not start.*no_such_setting"):
        postgres.start()
