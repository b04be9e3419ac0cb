import asyncio
import random
import sqlite3
import tracemalloc
import uuid
from contextlib import closing, suppress
from types import SimpleNamespace

import asyncpg
import pytest
from pydantic import ValidationError

from errands.errors import ConfigError, ToolError, UnknownOutcome
from errands.local.servers import Postgres
from errands.testing.process import allocate_port
from errands.tools.sql import Sql
from support.toolset_harness import ASYNC_MARKS, build_toolset, call_tool, open_toolset

pytestmark = ASYNC_MARKS
SHOP_SCHEMA = """
CREATE TABLE customers (id integer PRIMARY KEY, name text);
CREATE TABLE orders (id integer PRIMARY KEY, customer integer REFERENCES customers DEFERRABLE INITIALLY DEFERRED);
INSERT INTO customers VALUES (1, 'Ann, Jr.'), (2, NULL);
INSERT INTO orders VALUES (1, 1);
"""
INFINITE_SERIES = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) "
ORIGINAL_ORDERS = "id,customer\n1,1\n(1 row)"


@pytest.fixture(scope="module")
def cluster_url(tmp_path_factory):
    with Postgres(tmp_path_factory.mktemp("postgres")) as server:
        yield server.url


@pytest.fixture
async def postgres(cluster_url):
    """A role that owns its tables, so that only the tool can prevent a write."""
    name = f"shop_{uuid.uuid4().hex}"
    admin = await asyncpg.connect(cluster_url)
    await admin.execute(
        f"CREATE ROLE {name} LOGIN PASSWORD 'pw'; CREATE SCHEMA AUTHORIZATION {name}; SET ROLE {name}; {SHOP_SCHEMA}"
        f"CREATE SEQUENCE ids; RESET ROLE; SET search_path = {name}"
    )
    url = f"postgres://{name}:pw@{cluster_url.partition('@')[2]}?sslmode=disable"
    yield SimpleNamespace(url=url, admin=admin, role=name)
    await admin.close()


@pytest.fixture
def sqlite(tmp_path):
    with closing(sqlite3.connect(tmp_path / "shop.db")) as connection:
        connection.executescript(SHOP_SCHEMA)
    return SimpleNamespace(url=f"sqlite:///{tmp_path}/shop.db")


@pytest.fixture(params=["postgres", "sqlite"])
def url(request, postgres, sqlite):
    return {"postgres": postgres, "sqlite": sqlite}[request.param].url


async def test_read_tool_is_idempotent_and_describes_the_schema(url):
    async with open_toolset(Sql, url=url) as tools:
        [sql] = tools.values()
        assert sql.idempotent
        assert "orders(id integer primary key, customer integer references customers)" in sql.description.lower()


async def test_result_is_csv_with_a_row_count(url):
    async with open_toolset(Sql, url=url) as tools:
        [sql] = tools.values()
        result = await call_tool(sql, query="SELECT id, name, id FROM customers ORDER BY 1 DESC; -- all of them")
        assert result == 'id,name,id\n2,NULL,2\n1,"Ann, Jr.",1\n(2 rows)'
        assert await call_tool(sql, query="SELECT ';--' AS a -- note") == "a\n;--\n(1 row)"
        assert await call_tool(sql, query="SELECT id FROM orders WHERE id = 9") == "id\n(0 rows)"


async def test_invalid_query_is_a_tool_error(url):
    async with open_toolset(Sql, url=url) as tools:
        [sql] = tools.values()
        for query in ["SELECT missing FROM orders", "SELECT $1", "", "SELECT '\0'"]:
            with pytest.raises(ToolError):
                await call_tool(sql, query=query)


async def test_statement_cannot_disable_read_only_mode(url, tmp_path):
    writes = [
        "DELETE FROM orders",
        "DELETE FROM orders RETURNING id",
        "WITH gone AS (DELETE FROM orders RETURNING id) SELECT * FROM gone",
        "EXPLAIN ANALYZE DELETE FROM orders" if url.startswith("postgres") else "REPLACE INTO orders VALUES (1, 2)",
        "DROP TABLE orders",
        "CREATE TEMP TABLE orders (id integer)",
        "SELECT * INTO copied FROM orders",
        "SELECT nextval('ids')",
        "DO $$ BEGIN COMMIT; DELETE FROM orders; END $$",
        "SELECT 1) SELECT 1; COMMIT; DELETE FROM orders; --",
        f"ATTACH '{tmp_path}/other.db' AS other",
        f"VACUUM INTO '{tmp_path}/other.db'",
        f"COPY orders TO '{tmp_path}/other.db'",
        "PRAGMA user_version = 7",
    ]
    escape_statements = [
        "COMMIT",
        "SET TRANSACTION READ WRITE",
        "SET default_transaction_read_only = off",
        "SELECT set_config('transaction_read_only', 'off', false)",
        "SELECT set_config('default_transaction_read_only', 'off', false)",
        "PRAGMA query_only = OFF",
    ]
    rng = random.Random(1)
    async with open_toolset(Sql, url=url, concurrency=1) as tools:
        for write in writes:
            for escape_statement in rng.sample(escape_statements, 3):
                with suppress(ToolError):
                    await call_tool(tools["sql"], query=escape_statement)
                for query in [write, f"{escape_statement}; {write}"]:
                    with pytest.raises(ToolError):
                        await call_tool(tools["sql"], query=query)
        assert await call_tool(tools["sql"], query="SELECT * FROM orders") == ORIGINAL_ORDERS
    assert not (tmp_path / "other.db").exists()


async def test_slow_statement_times_out_and_rolls_back(url):
    async with open_toolset(Sql, url=url, timeout=2, read_only=False) as tools:
        with pytest.raises(ToolError, match="timeout"):
            await call_tool(tools["sql"], query=f"{INFINITE_SERIES} SELECT count(*) FROM n")
        with pytest.raises(ToolError, match="timeout"):
            await call_tool(tools["sql_write"], query=f"{INFINITE_SERIES} INSERT INTO orders SELECT i + 1, 1 FROM n")
    async with open_toolset(Sql, url=url) as tools:
        assert await call_tool(tools["sql"], query="SELECT * FROM orders") == ORIGINAL_ORDERS


async def test_result_is_truncated_at_max_rows(url):
    async with open_toolset(Sql, url=url, max_rows=3) as tools:
        result = await call_tool(tools["sql"], query=f"{INFINITE_SERIES} SELECT i FROM n")
        assert result == "i\n1\n2\n3\n(3 rows shown; truncated at the limit of 3 rows)"


async def test_large_values_are_truncated_in_bounded_memory(url):
    large_value = "repeat('a', 30000000)" if url.startswith("postgres") else "printf('%.*c', 2000000, 'a')"
    async with open_toolset(Sql, url=url, max_rows=3) as tools:
        tracemalloc.start()
        try:
            result = await call_tool(tools["sql"], query=f"{INFINITE_SERIES} SELECT {large_value} AS big FROM n")
            assert tracemalloc.get_traced_memory()[1] < 10_000_000
        finally:
            tracemalloc.stop()
        assert len(result) < 100_000 and "[cut]" in result and result.endswith("truncated at the size limit)")


async def test_write_tool_is_separate_and_non_idempotent(url):
    async with open_toolset(Sql, url=url, read_only=False, max_rows=1, approval=["sql_write"]) as tools:
        read, write = tools["sql"], tools["sql_write"]
        assert (read.idempotent, read.approval, write.idempotent, write.approval) == (True, False, False, True)


async def test_write_tool_commits_only_single_successful_statements(url):
    async with open_toolset(Sql, url=url, read_only=False, max_rows=1) as tools:
        read, write = tools["sql"], tools["sql_write"]
        assert (await call_tool(write, query="INSERT INTO orders VALUES (2, 1)")).endswith(" 1")
        assert "truncated at" in await call_tool(
            write, query="INSERT INTO orders VALUES (3, 1), (4, 1), (5, 1) RETURNING id"
        )
        await call_tool(write, query="CREATE TEMP TABLE orders (id integer)")
        for tool, query in [
            (write, "INSERT INTO orders VALUES (6, 99)"),  # Fails at COMMIT.
            (write, "DELETE FROM orders; DELETE FROM customers"),
            (write, "ATTACH ':memory:' AS other"),
            (write, "COPY orders FROM STDIN"),
            (write, "COPY orders TO STDOUT"),
            (read, "DELETE FROM orders"),
        ]:
            with pytest.raises(ToolError):
                await call_tool(tool, query=query)
        assert await call_tool(read, query="SELECT count(*) AS n FROM orders") == "n\n5\n(1 row)"


@pytest.mark.parametrize(
    "grant",
    [
        "ALTER ROLE {} SUPERUSER",
        "ALTER ROLE {} REPLICATION",
        "GRANT errands TO {}",
        "GRANT pg_read_server_files TO {}",
        "GRANT pg_signal_backend TO {}",
        "GRANT EXECUTE ON FUNCTION pg_read_file(text) TO {}",
    ],
)
async def test_privileged_role_is_rejected(postgres, grant):
    await postgres.admin.execute(grant.format(postgres.role))
    with pytest.raises(ConfigError, match="allows access beyond"):
        async with open_toolset(Sql, url=postgres.url):
            pass


async def test_advisory_lock_is_released_after_a_query(postgres):
    async with open_toolset(Sql, url=postgres.url, timeout=3, concurrency=1) as tools:
        await call_tool(tools["sql"], query="SELECT set_config('statement_timeout', '0', false), pg_advisory_lock(1)")
        assert await postgres.admin.fetchval("SELECT pg_try_advisory_lock(1)")


async def test_query_cannot_disable_its_timeout(postgres):
    async with open_toolset(Sql, url=postgres.url, timeout=3, concurrency=1) as tools:
        await call_tool(tools["sql"], query="SELECT set_config('statement_timeout', '0', false)")
        with pytest.raises(ToolError, match="timeout"):
            await call_tool(tools["sql"], query="SELECT set_config('statement_timeout', '0', true), pg_sleep(9)")


async def test_a_lost_connection_is_an_unknown_outcome_only_at_commit(postgres):
    await postgres.admin.execute("""
        CREATE FUNCTION quit() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN PERFORM pg_terminate_backend(pg_backend_pid()), pg_sleep(1); RETURN NULL; END';
        CREATE TRIGGER early AFTER DELETE ON orders FOR EACH ROW EXECUTE FUNCTION quit();
        CREATE CONSTRAINT TRIGGER late AFTER INSERT ON orders INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION quit()
    """)
    async with open_toolset(Sql, url=postgres.url, read_only=False) as tools:
        with pytest.raises(ToolError, match="not committed"):
            await call_tool(tools["sql_write"], query="DELETE FROM orders")
        with pytest.raises(UnknownOutcome):
            await call_tool(tools["sql_write"], query="INSERT INTO orders VALUES (2, 1)")
        results = await asyncio.gather(*(call_tool(tools["sql"], query="SELECT * FROM orders") for _ in range(50)))
        assert set(results) == {ORIGINAL_ORDERS}
        count_query = "SELECT count(*) FROM pg_stat_activity WHERE usename = $1"
        assert await postgres.admin.fetchval(count_query, postgres.role) <= 5


async def test_open_distinguishes_an_invalid_url_from_an_outage(postgres, tmp_path):
    for url, error_type in [
        (postgres.url.replace(":pw@", ":wrong@"), ConfigError),
        (f"{postgres.url}&no_such=1", ConfigError),
        (f"sqlite:///{tmp_path}/missing.db", ConfigError),
        (f"postgresql+psycopg://shop@127.0.0.1:{allocate_port()}/shop", OSError),
    ]:
        with pytest.raises(error_type):
            async with open_toolset(Sql, url=url):
                pass


async def test_unsupported_url_scheme_is_rejected():
    with pytest.raises(ValidationError, match="must start with"):
        build_toolset(Sql, url="mysql://shop.example/shop")


@pytest.fixture
async def large_schema_tool(sqlite, tmp_path):
    """The read tool of a SQLite file with 60 wide tables, whose path is relative to the config directory."""
    with closing(sqlite3.connect(tmp_path / "shop.db")) as connection:
        tables = "".join(f"CREATE TABLE t{index} ({'c' * 200} text);" for index in range(60))
        connection.executescript(f"BEGIN; {tables} CREATE VIRTUAL TABLE notes USING fts5(body); COMMIT")
    async with open_toolset(Sql, tmp_path, url="sqlite:///shop.db") as tools:
        yield tools["sql"]


async def test_large_schema_is_described_by_table_names(large_schema_tool):
    assert "query sqlite_master" in large_schema_tool.description and "t59" in large_schema_tool.description


async def test_sqlite_allows_schema_pragmas(large_schema_tool):
    assert "customer" in await call_tool(large_schema_tool, query="PRAGMA table_info(orders)")


async def test_sqlite_allows_full_text_queries(large_schema_tool):
    assert "0 rows" in await call_tool(large_schema_tool, query="SELECT * FROM notes WHERE notes MATCH 'a'")


async def test_sqlite_rejects_oversized_values(large_schema_tool):
    for query in ["SELECT zeroblob(900000000)", "SELECT " + ", ".join(["randomblob(1000000)"] * 500)]:
        with pytest.raises(ToolError, match="too big"):
            await call_tool(large_schema_tool, query=query)


async def test_tenant_is_rejected_without_credentials_or_shared(url):
    async with open_toolset(Sql, url=url, read_only=False) as tools:
        for name, query in [("sql", "SELECT * FROM orders"), ("sql_write", "DELETE FROM orders")]:
            with pytest.raises(ToolError, match=r"`credentials`.*`shared = true`"):
                await call_tool(tools[name], "acme", query=query)


async def test_shared_login_serves_any_tenant(url):
    async with open_toolset(Sql, url=url, read_only=False, shared=True) as tools:
        assert await call_tool(tools["sql"], "acme", query="SELECT * FROM orders") == ORIGINAL_ORDERS
        assert (await call_tool(tools["sql_write"], "acme", query="DELETE FROM orders")).endswith(" 1")


async def test_distinct_values_have_distinct_representations(url, postgres):
    is_postgres = url.startswith("postgres")
    expected_fields = {
        "NULL": "NULL",
        "'NULL'": '"NULL"',
        "''": '""',
        "' '": '" "',
        "'a '": '"a "',
        "'a'": "a",
        "12": "12",
        "'12'": '"12"',
        "'-1.5e3'": '"-1.5e3"',
        "9007199254740993": "9007199254740993",
        "CAST(0.1 AS double precision) + 0.2": "0.30000000000000004",
        r"'\x00ff'::bytea" if is_postgres else "x'00ff'": r"\x00ff",
        r"'\x00ff'": r'"\x00ff"',
        "'(1 row)'": '"(1 row)"',
        "'a [cut]'": '"a [cut]"',
        f"'{'a' * 101}'": f"{'a' * 100} [cut]",
        f"'{',' * 101}'": f'"{"," * 100}" [cut]',
        "'a\rb'": '"a\rb"',
        """'"NULL"'""": '"""NULL"""',
    }
    if is_postgres:
        expected_fields |= {"true": "true", "'true'": '"true"', "'null'::jsonb": '"null"', "1.10": "1.10"}
        for setting in ["extra_float_digits = 0", "bytea_output = escape"]:
            await postgres.admin.execute(f"ALTER ROLE {postgres.role} SET {setting}")
    else:
        expected_fields |= {"CAST(x'61ff' AS text)": r"\x61ff", "'a' || char(0)": r"\x6100"}
    async with open_toolset(Sql, url=url, max_chars=400) as tools:
        assert "Unquoted NULL is a null" in tools["sql"].description
        for expression, expected in expected_fields.items():
            assert await call_tool(tools["sql"], query=f"SELECT {expression} AS value") == f"value\n{expected}\n(1 row)"


async def test_a_lost_connection_is_retryable_for_a_read(postgres):
    async with open_toolset(Sql, url=postgres.url) as tools:
        with pytest.raises((asyncpg.PostgresError, OSError)):
            await call_tool(tools["sql"], query="SELECT pg_terminate_backend(pg_backend_pid()), pg_sleep(1)")
        assert await call_tool(tools["sql"], query="SELECT * FROM orders") == ORIGINAL_ORDERS


async def test_a_locked_file_is_retryable_for_a_read_and_a_tool_error_for_a_write(sqlite, tmp_path):
    async with open_toolset(Sql, url=sqlite.url, read_only=False, timeout=3) as tools:
        with closing(sqlite3.connect(tmp_path / "shop.db")) as connection:
            connection.execute("BEGIN EXCLUSIVE")
            with pytest.raises(sqlite3.OperationalError, match="locked"):
                await call_tool(tools["sql"], query="SELECT * FROM orders")
            with pytest.raises(ToolError, match=r"not committed.*locked"):
                await call_tool(tools["sql_write"], query="DELETE FROM orders")


async def test_braces_inside_a_password_are_literal_without_credentials(postgres):
    await postgres.admin.execute(f"ALTER ROLE {postgres.role} PASSWORD 'a{{b}}c}}'")
    async with open_toolset(Sql, url=postgres.url.replace(":pw@", ":a{b}c}@")) as tools:
        assert await call_tool(tools["sql"], query="SELECT * FROM orders") == ORIGINAL_ORDERS
