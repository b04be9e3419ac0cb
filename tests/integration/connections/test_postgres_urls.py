"""Postgres URLs as providers issue them, against a real server: over TLS, over a Unix socket and behind PgBouncer."""

import asyncio
import os
import shutil
import socket
import subprocess
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, urlsplit

import asyncpg
import pytest
import uvloop
from psycopg import pq
from structlog.testing import capture_logs

from errands import Client
from errands.errors import ConfigError, Unavailable
from errands.local.programs import get_postgres_account
from errands.store.database import Database
from errands.testing import Reply, call
from errands.testing.process import allocate_port, wait_until
from errands.toolkit.postgres import connect_to_postgres
from support.external_programs import require_program
from support.tls_postgres import TlsPostgres

USES_TLS = "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()"


@pytest.fixture(autouse=True)
def isolate_libpq_configuration(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in [name for name in os.environ if name.startswith("PG")]:
        monkeypatch.delenv(name)


@pytest.fixture(scope="module")
def server():
    # Not tmp_path: the server's account must be able to read it, and a socket's path is limited to 107 bytes.
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        os.chmod(directory, 0o755)
        with TlsPostgres(Path(directory)) as server:
            yield server


@pytest.fixture(scope="module")
def pooler_url(server):
    """PgBouncer in transaction mode, with fewer server connections than clients, assigned round robin."""
    port, upstream = allocate_port(), urlsplit(server.url)
    (server.directory / "users.txt").write_text(f'"errands" "{upstream.password}"\n')
    (server.directory / "pgbouncer.ini").write_text(
        f"[databases]\n* = host=127.0.0.1 port={upstream.port}\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        "auth_type = scram-sha-256\nauth_file = users.txt\n"
        "pool_mode = transaction\ndefault_pool_size = 3\nserver_round_robin = 1\n"
    )
    for name in ("users.txt", "pgbouncer.ini"):
        (server.directory / name).chmod(0o644)

    def is_listening():
        assert process.poll() is None
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    with subprocess.Popen(
        [require_program("pgbouncer"), "pgbouncer.ini"], cwd=server.directory, **get_postgres_account()
    ) as process:
        try:
            wait_until(is_listening)
            yield f"postgresql://errands:{upstream.password}@127.0.0.1:{port}"
        finally:
            process.kill()


def fetch_value(url, query="SELECT 1", **options):
    async def run_query():
        connection = await connect_to_postgres(url, **options)
        try:
            return await connection.fetchval(query)
        finally:
            await connection.close()

    return uvloop.run(run_query())


def fetch_store_value(url, query="SELECT 1"):
    async def run_query():
        async with Database(url) as database:
            return await database.fetch_value(query)

    return asyncio.run(run_query())


@pytest.mark.parametrize(
    ("template", "expected_tls"),
    [
        pytest.param("{url}?sslmode=require&channel_binding=require&connect_timeout=10", True, id="neon"),
        pytest.param("{url}?sslmode=require&supa=base-pooler.x&pgbouncer=true", True, id="supabase"),
        pytest.param("{url}?schema=public&connection_limit=1&pool_timeout=0", True, id="prisma"),
        pytest.param("{url}?sslaccept=strict&sslcert={directory}/root.pem", True, id="prisma-strict"),
        pytest.param("{url}?sslmode=require&sslnegotiation=postgres&gssencmode=prefer", True, id="azure"),
        pytest.param("postgres://{address}/postgres?sslmode=no-verify", True, id="heroku"),
        pytest.param("{url}?sslmode=verify-full&sslrootcert={directory}/root.pem", True, id="rds"),
        pytest.param("postgresql+psycopg2://{address}/postgres?gssencmode=disable&sslmode=disable", False, id="driver"),
        pytest.param("postgresql+asyncpg://{address}/postgres?ssl=require", True, id="driver-ssl"),
        ("jdbc:postgresql://127.0.0.1:{port}/postgres?user=errands&password={password}&ssl=true", True),
        ("postgresql://{credentials}@/postgres?host={socket}&port={port}", False),
        ("postgresql://{credentials}@localhost:{port}/postgres?host={socket}&sslmode=require", False),
        ("postgresql://{credentials}@{quoted_socket}:{port}/postgres", False),
        ("postgresql+pg8000://{credentials}@/postgres?unix_sock={socket}/.s.PGSQL.{port}", False),
        ("postgresql://{credentials}@127.0.0.1:{closed_port},127.0.0.1:{port}/postgres", True),
        ("postgresql://{credentials}@/postgres?host=127.0.0.1:{closed_port}&host=127.0.0.1:{port}", True),
        ("postgresql://{credentials}@/postgres?host=127.0.0.1,127.0.0.1&port={closed_port},{port}", True),
        ("{url}?target_session_attrs=prefer-standby&load_balance_hosts=random", True),
        ("{url}?host=db.test&hostaddr=127.0.0.1&sslmode=verify-full&sslrootcert={directory}/root.pem", True),
        ("{url}?host=other.test&hostaddr=127.0.0.1&sslmode=verify-ca&sslrootcert={directory}/root.pem", True),
        ("{url}?client_encoding=LATIN1&sslcompression=0&sslsni=1&min_protocol_version=3.0&sslcert=&", True),
    ],
)
def test_provider_url_connects(server, template, expected_tls):
    url = server.format_url(template)
    assert [fetch_value(url, USES_TLS), fetch_store_value(url, USES_TLS)] == [expected_tls, expected_tls]


@pytest.mark.parametrize(
    ("query", "statement", "expected"),
    [
        ("options=-c%20work_mem%3D7MB", "SHOW work_mem", "7MB"),
        ("options=-c+work_mem=7MB", "SHOW work_mem", "7MB"),
        ("schema=Sales", "SHOW search_path", '"Sales"'),
        ("currentSchema=sales", "SHOW search_path", "sales"),
        ("statement_timeout=9000", "SHOW statement_timeout", "9s"),
        ("app.tenant=acme", "SHOW app.tenant", "acme"),
        ("fallback_application_name=a", "SHOW application_name", "a"),
        ("fallback_application_name=a&application_name=b", "SHOW application_name", "b"),
        ("dbname=template1", "SELECT current_database()", "template1"),
        ("ssl=true&ssl_max_protocol_version=TLSv1.2", USES_TLS.replace("ssl ", "version ", 1), "TLSv1.2"),
        ("ssl=true&sslcert={directory}/client.pem", USES_TLS.replace("ssl ", "client_dn > '' ", 1), True),
        ("sslcert={directory}/client.pem", USES_TLS.replace("ssl ", "client_dn > '' ", 1), True),
    ],
)
def test_parameter_takes_effect(server, query, statement, expected):
    assert fetch_value(server.format_url("{url}?" + query), statement) == expected


def test_every_libpq_parameter_is_recognized(server):
    for option in pq.Conninfo.get_defaults():
        # The invalid parameter at the end prevents a connection attempt.
        with pytest.raises(ConfigError) as raised:
            fetch_value(f"{server.url}?{option.keyword.decode()}=1&last=1")
        assert f"unknown URL parameter {option.keyword.decode()!r}" not in str(raised.value)


@pytest.mark.parametrize("password", ["p#ss", "p?ss", "p@ss+", "p%2Fss"])
def test_credentials_may_contain_reserved_characters(server, password):
    user = f"{uuid.uuid4().hex}@server"
    fetch_value(server.url, f"""CREATE ROLE "{user}" LOGIN PASSWORD '{password.replace("%2F", "/")}'""")
    url = f"postgresql://{quote(user)}:{password}@127.0.0.1:{urlsplit(server.url).port}/postgres"
    assert fetch_value(url, "SELECT current_user") == user


def test_keepalive_parameters_are_set_on_the_socket(server):
    async def get_socket_options():
        connection = await connect_to_postgres(f"{server.url}?keepalives=1&keepalives_interval=11&keepalives_count=4")
        try:
            return [
                bool(connection.socket.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)),
                connection.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL),
                connection.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT),
            ]
        finally:
            await connection.close()

    assert uvloop.run(get_socket_options()) == [True, 11, 4]


def test_connect_timeout_applies_to_each_host(server):
    with socket.create_server(("127.0.0.1", 0)) as unresponsive:
        hosts = f"127.0.0.1:{unresponsive.getsockname()[1]},127.0.0.1:{{port}}"
        url = server.format_url(f"postgresql://{{credentials}}@{hosts}/postgres?connect_timeout=3")
        assert fetch_value(url, timeout=None) == 1


def test_service_file_supplies_defaults(server, tmp_path):
    template = "[main]\nhost=127.0.0.1\nport={port}\nuser=errands\npassword={password}\ndbname=postgres\n"
    (tmp_path / ".pg_service.conf").write_text(server.format_url(template + "sslrootcert={directory}/other_root.pem"))
    assert fetch_value("postgresql://?service=main") == 1
    with pytest.raises(ConfigError, match="CERTIFICATE_VERIFY_FAILED"):
        fetch_value("postgresql://?service=main&sslmode=require")


def test_connect_works_as_the_factory_of_an_asyncpg_pool(server):
    async def run_query():
        url = f"{server.url}?channel_binding=require"
        async with asyncpg.create_pool(url, min_size=1, connect=connect_to_postgres) as pool:
            return await pool.fetchval(USES_TLS)

    assert asyncio.run(run_query()) is True


@pytest.mark.parametrize(
    ("template", "expected_message"),
    [
        ("{url}?sslmdoe=verify-full", "'sslmdoe': did you mean 'sslmode'"),
        ("{url}?sslmode=requier", "sslmode=requier"),
        ("{url}?ssl", "'ssl' has no value"),
        ("{url}?connect_timeout=10s", "connect_timeout must be"),
        ("{url}?keepalives_count=99999", "keepalives_count=99999"),
        ("{url}?gssencmode=require", "gssencmode=require"),
        ("{url}?require_auth=scram-sha-256", "'require_auth' is not supported"),
        ("{url}?channel_binding=require&sslmode=disable", "channel_binding=require requires TLS"),
        ("{url}?sslnegotiation=direct", "direct TLS requires"),
        ("{url}?target_session_attrs=standby", "target_session_attrs=standby"),
        ("{url}?service=missing", "service=missing"),
        ("{url}?port=1,2", "host, hostaddr and port"),
        ("{url}?port=65536", "port must be"),
        ("postgresql://errands:x{password}/x@127.0.0.1:{port}/postgres", "percent-encode"),
        ("mysql://{address}/postgres", "must start with postgres://"),
        ("{url}?sslmode=verify-full&sslrootcert={directory}/other_root.pem", "CERTIFICATE_VERIFY_FAILED"),
        ("{url}?sslmode=require&sslrootcert={directory}/other_root.pem", "CERTIFICATE_VERIFY_FAILED"),
        ("{url}?sslrootcert=system", "CERTIFICATE_VERIFY_FAILED"),
        ("{url}?sslaccept=strict", "CERTIFICATE_VERIFY_FAILED"),
        ("{url}?host=x.test&hostaddr=127.0.0.1&sslmode=verify-full&sslrootcert={directory}/root.pem", "Hostname mis"),
        ("{url}?sslmode=verify-ca&sslrootcert={directory}/root.pem&sslcrldir={socket}", "certificate CRL"),
        ("{url}?sslmode=verify-full&sslrootcert={directory}/missing.pem", "sslrootcert=.*missing.pem.*No such file"),
        ("{url}?sslcert={directory}/missing.pem", "sslcert=.*missing.pem.*No such file"),
        ("{url}?sslmode=verify-full", "requires sslrootcert"),
    ],
)
def test_invalid_url_is_a_config_error_that_names_the_cause(server, template, expected_message):
    with pytest.raises(ConfigError, match=f"ERRANDS_DATABASE_URL does not work: .*{expected_message}") as raised:
        fetch_store_value(server.format_url(template))
    assert urlsplit(server.url).password not in str(raised.value)


def test_rejected_client_certificate_is_a_config_error(server):
    async def wait_until_ready():
        async with Database(f"{server.url}?sslmode=require&sslcert={server.directory}/other_client.pem") as database:
            await database.wait_until_ready()  # It retries if the TCP reset discards the server's alert.

    with pytest.raises(ConfigError, match="ALERT"):
        asyncio.run(wait_until_ready())


def test_system_root_certificates_verify_the_host_name(server, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(server.directory / "root.pem"))
    url = f"{server.url}?sslmode=require&sslrootcert=system"
    assert fetch_value(url, USES_TLS) is True
    with pytest.raises(ConfigError, match="Hostname mismatch"):
        fetch_value(f"{url}&host=other.test&hostaddr=127.0.0.1")


@pytest.mark.parametrize("query", ["channel_binding=require", "channel_binding=require&sslmode=allow", "ssl=true"])
def test_required_tls_never_falls_back_to_plaintext(errands_postgres, query):
    with pytest.raises(ConfigError, match="rejected SSL upgrade"):
        fetch_value(f"{errands_postgres.url}?{query}")


def test_channel_binding_does_not_lower_the_ssl_mode_of_the_environment(server, monkeypatch):
    monkeypatch.setenv("PGSSLMODE", "verify-full")
    monkeypatch.setenv("PGSSLROOTCERT", str(server.directory / "other_root.pem"))
    with pytest.raises(ConfigError, match="CERTIFICATE_VERIFY_FAILED"):
        fetch_value(f"{server.url}?channel_binding=require")


def test_channel_binding_warns_once_unless_the_server_is_authenticated(server):
    url = f"{server.url}?channel_binding=require&hostaddr=127.0.0.1"
    with capture_logs() as logs:
        fetch_value(f"{url}&host=db.test&sslmode=verify-full&sslrootcert={server.directory}/root.pem")
        for _ in range(2):
            fetch_value(f"{url}&host=unverified.test")
    assert [(entry["log_level"], entry["host"]) for entry in logs] == [("warning", "unverified.test")]


def test_refused_connection_and_missing_socket_are_outages(server):
    for query in ("port={closed_port}&sslmode=require", "host={directory}/missing"):
        with pytest.raises(Unavailable):
            fetch_store_value(server.format_url("{url}?" + query))


def test_certificate_error_after_a_successful_connection_is_an_outage(server, tmp_path):
    root = shutil.copy(server.directory / "root.pem", tmp_path)

    async def replace_root_certificate():
        async with Database(f"{server.url}?sslmode=verify-full&sslrootcert={root}") as database:
            await database.fetch_value("SELECT 1")
            await database.engine.dispose()
            shutil.copy(server.directory / "other_root.pem", root)
            with capture_logs() as logs, pytest.raises(Unavailable):
                await database.fetch_value("SELECT 1")
            assert "CERTIFICATE_VERIFY_FAILED" in logs[0]["error"]
            shutil.copy(server.directory / "root.pem", root)
            assert await database.fetch_value("SELECT 1") == 1

    asyncio.run(replace_root_certificate())


@pytest.fixture
def deployment(server, deploy, tmp_path, monkeypatch):
    monkeypatch.undo()  # Redis is located in the original HOME.
    (tmp_path / "errands.toml").write_text('[agents.default]\ntools = ["python"]')
    return deploy(tmp_path / "errands.toml", postgres=server, workers=0)


def test_commands_exit_at_start_on_a_certificate_error(server, deployment):
    url = f"{deployment.database_url}?sslmode=verify-full&sslrootcert={server.directory}/other_root.pem"
    for arguments in (["migrate"], ["worker"], ["api", "--port", str(allocate_port())], ["keys", "list"]):
        result = deployment.run_command(*arguments, ERRANDS_DATABASE_URL=url)
        assert result.returncode != 0
        assert "CERTIFICATE_VERIFY_FAILED" in result.stderr
        assert "Traceback" not in result.stderr


def test_only_direct_connections_use_named_prepared_statements(server, pooler_url):
    query = "SELECT count(*) > 0 FROM pg_prepared_statements"
    assert [fetch_store_value(url, query) for url in (server.url, f"{pooler_url}/postgres")] == [True, False]


def test_pgbouncer_parameter_disables_named_prepared_statements(server):
    query = "SELECT count(*) > 0 FROM pg_prepared_statements"
    assert fetch_store_value(f"{server.url}?pgbouncer=true", query) is False


def test_pooler_authentication_failure_is_a_config_error(pooler_url):
    with pytest.raises(ConfigError, match="authentication failed"):
        fetch_store_value(f"{pooler_url}/postgres?password=incorrect")


def test_startup_parameter_that_the_pooler_rejects_is_a_config_error(pooler_url):
    with pytest.raises(ConfigError, match=r"unsupported startup parameter.*enable_sort|parameter: options"):
        fetch_store_value(f"{pooler_url}/postgres?options=-c%20enable_sort=off")


@pytest.mark.parametrize("query", ["", "?pgbouncer=true&connection_limit=1&schema=app"])
def test_concurrent_runs_succeed_behind_a_transaction_pooler(server, pooler_url, deployment, scripted_model, query):
    scripted_model.script = lambda request: (
        request.results[0]["content"] if request.turn else Reply(call("python", {"code": f"{request.goal} * 2"}))
    )
    name = f"pooled_{uuid.uuid4().hex}"
    fetch_value(server.url, f"CREATE DATABASE {name}")
    deployment.api.kill()
    deployment.env["ERRANDS_DATABASE_URL"] = f"{pooler_url}/{name}{query}"
    assert deployment.run_command("migrate").returncode == 0
    key = deployment.run_command("keys", "create", "operator", "--role", "operator").stdout.strip()
    processes = [deployment.start_api(), deployment.start_worker(), deployment.start_worker()]

    with Client(deployment.url, key) as client, ThreadPoolExecutor(10) as executor:
        runs = list(executor.map(lambda number: client.wait(client.submit(str(number)), timeout=120), range(40)))

    assert [run.answer for run in runs] == [str(number * 2) for number in range(40)]
    assert len(scripted_model.requests) == 80
    assert deployment.run_command("verify").returncode == 0
    assert [entry for process in processes for entry in process.read_logs() if entry["level"] == "error"] == []
    assert "prepared statement" not in (server.data_directory / "log").read_text()
