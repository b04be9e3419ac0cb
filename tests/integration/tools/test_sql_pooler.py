"""The `sql` tool behind PgBouncer in transaction mode, with no support for prepared statements."""

import asyncio
import socket
import subprocess
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

import asyncpg
import pytest

from errands.errors import ToolError
from errands.local.programs import get_postgres_account
from errands.local.servers import Postgres
from errands.testing.process import allocate_port, wait_until
from errands.tools.sql import Sql
from support.external_programs import require_program
from support.toolset_harness import ASYNC_MARKS, call_tool, open_toolset

pytestmark = ASYNC_MARKS
SCHEMA = """
CREATE ROLE agent LOGIN PASSWORD 'pw';
CREATE ROLE reporting ROLE agent;
CREATE SCHEMA AUTHORIZATION agent;
SET ROLE agent;
CREATE TYPE status AS ENUM ('paid', 'NULL');
CREATE TABLE orders (id integer PRIMARY KEY, status status);
CREATE TABLE fatal_inserts (id integer);
CREATE FUNCTION terminate_backend() RETURNS trigger LANGUAGE plpgsql
    AS 'BEGIN PERFORM pg_terminate_backend(pg_backend_pid()), pg_sleep(1); RETURN NULL; END';
CREATE TRIGGER terminate AFTER INSERT ON fatal_inserts FOR EACH ROW EXECUTE FUNCTION terminate_backend()
"""
SESSION_STATE = """
SELECT current_user, current_setting('statement_timeout'), current_setting('search_path'),
  (SELECT count(*) FROM pg_prepared_statements), (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'),
  (SELECT count(*) FROM pg_cursors WHERE is_holdable), (SELECT count(*) FROM pg_listening_channels()),
  to_regclass('pg_temp.scratch')
"""


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
async def pooler_url(tmp_path):
    """Two server connections, used in rotation, so that consecutive transactions get different ones."""
    program, port = require_program("pgbouncer"), allocate_port()
    with Postgres(tmp_path / "postgres") as server, tempfile.TemporaryDirectory() as directory_name:
        admin = await asyncpg.connect(server.url)
        await admin.execute(SCHEMA)
        await admin.close()
        directory = Path(directory_name)
        directory.chmod(0o755)  # PgBouncer refuses to run as root.
        (directory / "users").write_text('"agent" "pw"\n')
        (directory / "pgbouncer.ini").write_text(
            f"[databases]\nshop = host=127.0.0.1 port={urlsplit(server.url).port} dbname=postgres\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = scram-sha-256\nauth_file = users\n"
            "pool_mode = transaction\ndefault_pool_size = 2\nserver_round_robin = 1\n"
        )
        with subprocess.Popen([program, "-q", "pgbouncer.ini"], cwd=directory, **get_postgres_account()) as process:
            try:
                wait_until(lambda: is_listening(port))
                yield f"postgresql://agent:pw@127.0.0.1:{port}/shop"
            finally:
                process.kill()


async def fetch_session_states(url):
    """One for each server connection."""
    connections = [await asyncpg.connect(url, statement_cache_size=0) for _ in range(2)]
    for connection in connections:
        await connection.execute("BEGIN")
    states = [tuple(await connection.fetchrow(SESSION_STATE)) for connection in connections]
    for connection in connections:
        await connection.execute("ROLLBACK")
        await connection.close()
    return states


async def test_concurrent_calls_share_server_connections(pooler_url):
    async def insert_and_select(tools, order_id):
        await call_tool(tools["sql_write"], query=f"INSERT INTO orders VALUES ({order_id}, 'NULL') RETURNING *")
        return await call_tool(tools["sql"], query=f"SELECT * FROM orders WHERE id = {order_id}")

    async with open_toolset(Sql, url=pooler_url, read_only=False, concurrency=8, timeout=120) as tools:
        assert "orders(id integer PRIMARY KEY, status status)" in tools["sql"].description
        results = await asyncio.gather(*(insert_and_select(tools, order_id) for order_id in range(30)))
    assert results == [f'id,status\n{order_id},"NULL"\n(1 row)' for order_id in range(30)]


async def test_no_call_leaves_session_state(pooler_url):
    expected_states = await fetch_session_states(pooler_url)
    async with open_toolset(Sql, url=f"{pooler_url}?TimeZone=Asia/Tokyo", read_only=False) as tools:
        for name, query in [
            ("sql", "SELECT i FROM generate_series(1, 500) i"),
            ("sql", "SELECT pg_advisory_lock(1), set_config('search_path', 'other', false)"),
            ("sql_write", "SELECT pg_advisory_lock(2), set_config('search_path', 'other', false)"),
            ("sql_write", "SET ROLE reporting"),
            ("sql_write", "SET statement_timeout = 1234"),
            ("sql_write", "CREATE TEMP TABLE scratch (id integer)"),
            ("sql_write", "PREPARE leftover AS SELECT 1"),
            ("sql_write", "DECLARE leftover CURSOR WITH HOLD FOR SELECT 1"),
            ("sql_write", "LISTEN leftover"),
        ]:
            await call_tool(tools[name], query=query)
            assert await fetch_session_states(pooler_url) == expected_states, query
        for tool in tools.values():
            with pytest.raises(ToolError, match="division by zero"):
                await call_tool(tool, query="SELECT pg_advisory_lock(3), 1 / (random() * 0)")
            assert await fetch_session_states(pooler_url) == expected_states
        assert "Asia/Tokyo" in await call_tool(tools["sql"], query="SELECT current_setting('TimeZone')")


async def test_a_write_that_loses_its_server_connection_is_a_tool_error(pooler_url):
    async with open_toolset(Sql, url=pooler_url, read_only=False) as tools:
        with pytest.raises(ToolError, match="not committed"):
            await call_tool(tools["sql_write"], query="INSERT INTO fatal_inserts VALUES (1)")
        assert await call_tool(tools["sql"], query="SELECT * FROM fatal_inserts") == "id\n(0 rows)"
