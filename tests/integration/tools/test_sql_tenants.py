import asyncio
import sqlite3
import uuid
from contextlib import asynccontextmanager, closing, suppress
from urllib.parse import urlsplit

import asyncpg
import pytest
from pydantic import ValidationError

from errands import Client
from errands.errors import ConfigError, ToolError
from errands.local.servers import Postgres
from errands.observability.secrets import mask_secrets
from errands.testing import script
from errands.testing.process import allocate_port
from errands.tools.sql import Sql, pool
from support.toolset_harness import ASYNC_MARKS, build_toolset, call_tool, open_toolset

pytestmark = ASYNC_MARKS
PASSWORD = 'p@ss/:?#%41 &="{user}'
LOGINS = {}
CREDENTIALS = f"{__name__}:get_login"
SELECT_ORDERS = "SELECT item FROM orders"


def get_login(call):
    return LOGINS[call.tenant]


async def get_login_async(call):
    return LOGINS[call.tenant]


async def wait_forever(call):
    await asyncio.Future()


def format_orders(tenant):
    return f"item\nitem of {tenant}\n(1 row)"


class TenantDatabase:
    """A database whose orders are protected by row-level security."""

    def __init__(self, name, address, admin):
        self.name, self.address, self.admin = name, address, admin
        self.url = f"postgresql://{{user}}:{{password}}@{address}/{name}?sslmode=disable"

    async def add_tenant(self, tenant):
        role = f"{self.name}_{tenant}"
        await self.admin.execute(
            f"CREATE ROLE {role} LOGIN PASSWORD '{PASSWORD}' IN ROLE {self.name};"
            f"INSERT INTO orders VALUES ('{role}', 'item of {tenant}')"
        )
        LOGINS[tenant] = {"user": role, "password": PASSWORD}

    async def count_connections(self):
        return await self.admin.fetchval("SELECT count(*) FROM pg_stat_activity WHERE usename ^@ $1", self.name)

    @asynccontextmanager
    async def open_tools(self, **options):
        async with open_toolset(
            Sql, **{"url": self.url, "credentials": CREDENTIALS, "read_only": False} | options
        ) as tools:
            yield tools["sql"], tools["sql_write"]


@pytest.fixture(autouse=True)
def clear_logins():
    LOGINS.clear()


@pytest.fixture(scope="module")
def cluster_url(tmp_path_factory):
    with Postgres(tmp_path_factory.mktemp("postgres")) as server:
        yield server.url


@pytest.fixture
async def shop(cluster_url):
    name = f"shop_{uuid.uuid4().hex[:8]}"
    connection = await asyncpg.connect(cluster_url)
    await connection.execute(f"CREATE DATABASE {name}")
    await connection.close()
    admin = await asyncpg.connect(cluster_url, database=name)
    await admin.execute(f"""
        CREATE ROLE {name};
        CREATE TABLE orders (login name DEFAULT current_user, item text);
        ALTER TABLE orders ENABLE ROW LEVEL SECURITY;
        CREATE POLICY own_rows ON orders USING (login = current_user);
        GRANT SELECT, INSERT, UPDATE, DELETE ON orders TO {name}
    """)
    shop = TenantDatabase(name, urlsplit(cluster_url).netloc.partition("@")[2], admin)
    await shop.add_tenant("acme")
    await shop.add_tenant("globex")
    yield shop
    await admin.close()


@pytest.mark.parametrize("function_name", ["get_login", "get_login_async"])
async def test_each_tenant_reads_and_writes_only_its_rows(shop, function_name):
    async with shop.open_tools(credentials=f"{__name__}:{function_name}", concurrency=1) as (read, write):
        assert await call_tool(read, "acme", query=SELECT_ORDERS) == format_orders("acme")
        assert await call_tool(write, "globex", query="DELETE FROM orders") == "Done: DELETE 1"
        with pytest.raises(ToolError, match="row-level security"):
            await call_tool(write, "globex", query=f"INSERT INTO orders VALUES ('{shop.name}_acme', 'forged')")
        assert await call_tool(read, "acme", query=SELECT_ORDERS) == format_orders("acme")


async def test_a_statement_cannot_switch_to_another_tenant(shop):
    other_role = LOGINS["globex"]["user"]
    read_as_xml = "query_to_xml('SELECT * FROM orders', true, false, '')"
    statements = [
        f"SET ROLE {other_role}",
        f"SET SESSION AUTHORIZATION {other_role}",
        f"SELECT set_config('role', '{other_role}', true), {read_as_xml}, set_config('role', 'none', true)",
        f"SELECT query_to_xml($$SELECT set_config('role', '{other_role}', true)$$, true, false, ''), {read_as_xml}",
        f"SELECT set_config('session_authorization', '{other_role}', true), {read_as_xml}",
        f"SELECT set_config('row_security', 'off', true), {read_as_xml}",
    ]
    async with shop.open_tools(concurrency=1) as (read, write):
        await call_tool(read, "globex", query=SELECT_ORDERS)
        for statement in statements:
            for tool in (read, write):
                with pytest.raises(ToolError, match=r"permission denied|read-only|row-level security"):
                    await call_tool(tool, "acme", query=statement)
        result = await call_tool(read, "acme", query=f"SELECT set_config('app.tenant', 'globex', true), {read_as_xml}")
        assert "item of acme" in result and "item of globex" not in result


@pytest.mark.parametrize(
    ("grant", "expected"),
    [
        ("ALTER ROLE {shop}_acme SUPERUSER", "superuser"),
        ("ALTER ROLE {shop}_acme BYPASSRLS", "BYPASSRLS"),
        ("CREATE ROLE {shop}_admin BYPASSRLS ROLE {shop}_acme", "BYPASSRLS"),
        ("GRANT {shop}_globex TO {shop}_acme", "SET ROLE"),
        ("CREATE ROLE {shop}_link NOINHERIT IN ROLE {shop}_globex ROLE {shop}_acme", "SET ROLE"),
        ("GRANT pg_read_all_data TO {shop}_acme", "pg_read_all_data"),
        ("GRANT pg_monitor TO {shop}_acme", "pg_read_all_stats"),
        ("ALTER TABLE orders OWNER TO {shop}_acme", "owns orders"),
    ],
)
async def test_a_privileged_login_is_refused_even_on_an_open_connection(shop, grant, expected):
    async with shop.open_tools() as (read, write):
        await call_tool(read, "acme", query=SELECT_ORDERS)
        await shop.admin.execute(grant.format(shop=shop.name))
        for tool in (read, write):
            with pytest.raises(ToolError, match=f"login was refused.*{expected}") as raised:
                await call_tool(tool, "acme", query=SELECT_ORDERS)
            assert "globex" not in str(raised.value)
        assert await call_tool(read, "globex", query=SELECT_ORDERS) == format_orders("globex")


async def test_an_owner_under_forced_row_level_security_can_only_read(shop):
    await shop.admin.execute(f"ALTER TABLE orders OWNER TO {shop.name}_acme, FORCE ROW LEVEL SECURITY")
    async with shop.open_tools() as (read, write):
        assert await call_tool(read, "acme", query=SELECT_ORDERS) == format_orders("acme")
        with pytest.raises(ToolError, match="owns orders"):
            await call_tool(write, "acme", query="ALTER TABLE orders NO FORCE ROW LEVEL SECURITY")


async def test_a_run_without_a_tenant_may_bypass_row_level_security(shop):
    await shop.admin.execute(f"ALTER ROLE {shop.name}_acme BYPASSRLS")
    LOGINS[None] = LOGINS["acme"]
    async with shop.open_tools() as (read, _):
        assert (await call_tool(read, query=SELECT_ORDERS)).endswith("(2 rows)")


async def test_connections_are_bounded_for_hundreds_of_tenants(shop):
    tenants = [f"tenant{index}" for index in range(300)]
    for tenant in tenants:
        await shop.add_tenant(tenant)
    rejected_tenants = set(tenants[::10])
    for tenant in rejected_tenants:
        LOGINS[tenant]["password"] = "wrong"

    async def query_as(tool, tenant):
        with suppress(ToolError):
            return await call_tool(tool, tenant, query=SELECT_ORDERS)

    async with shop.open_tools(concurrency=4, timeout=300) as (read, write):
        calls = asyncio.gather(
            *(query_as(read if index % 3 else write, tenant) for index, tenant in enumerate(tenants))
        )
        connection_counts = []
        while not calls.done():
            connection_counts.append(await shop.count_connections())
        assert calls.result() == [None if tenant in rejected_tenants else format_orders(tenant) for tenant in tenants]
        assert 1 < max(connection_counts) <= 4


async def test_a_connection_is_reused_only_with_the_same_password(shop):
    query = "SELECT pg_backend_pid()"
    async with shop.open_tools() as (read, _):
        first_backend = await call_tool(read, "acme", query=query)
        assert await call_tool(read, "globex", query=query) != first_backend
        assert await call_tool(read, "acme", query=query) == first_backend
        LOGINS["acme"]["password"] = "rotated"
        with pytest.raises(ToolError, match="password authentication failed"):
            await call_tool(read, "acme", query=query)
        await shop.admin.execute(f"ALTER ROLE {shop.name}_acme PASSWORD 'rotated'")
        assert await call_tool(read, "acme", query=query) != first_backend


async def test_an_idle_connection_expires(shop, monkeypatch):
    monkeypatch.setattr(pool, "MAX_REUSE_SECONDS", 1)
    async with shop.open_tools() as (read, _), asyncio.timeout(50):
        await call_tool(read, "acme", query=SELECT_ORDERS)
        while await shop.count_connections():
            await asyncio.sleep(0.05)


async def test_an_outage_is_retryable_for_a_read_and_a_tool_error_for_a_write():
    LOGINS["acme"] = {"user": "acme"}
    url = f"postgresql://{{user}}@127.0.0.1:{allocate_port()}/shop"
    for credentials, expected in [(CREDENTIALS, ConnectionRefusedError), (f"{__name__}:wait_forever", TimeoutError)]:
        async with open_toolset(Sql, url=url, credentials=credentials, read_only=False, timeout=2) as tools:
            with pytest.raises(expected):
                await call_tool(tools["sql"], "acme", query=SELECT_ORDERS)
            with pytest.raises(ToolError, match=f"not committed.*{expected.__name__}"):
                await call_tool(tools["sql_write"], "acme", query="DELETE FROM orders")


async def test_only_the_password_is_masked(shop):
    host, port = shop.address.split(":")
    LOGINS["acme"] |= {"host": host, "port": int(port), "database": shop.name}
    async with shop.open_tools(url="postgresql://{user}:{password}@{host}:{port}/{database}") as (read, _):
        query = f"SELECT current_user, current_database(), host(inet_server_addr()), inet_server_port(), '{PASSWORD}'"
        row = mask_secrets(await call_tool(read, "acme", query=query)).splitlines()[1]
        assert row == f'{shop.name}_acme,{shop.name},"{host}",{port},[secret]'


async def test_the_description_has_a_schema_query_and_no_login(shop):
    async with shop.open_tools() as (read, _):
        assert shop.name not in read.description and "orders" not in read.description
        result = await call_tool(read, "acme", query=read.description.partition("first run: ")[2])
        assert 'public,orders,"login name, item text"\n(1 row)' in result


async def test_the_tenant_placeholder_selects_a_login(shop):
    await shop.admin.execute(f"ALTER ROLE {shop.name}_acme PASSWORD 'pw'")
    url = f"postgresql://{shop.name}_{{tenant}}:pw@{shop.address}/{shop.name}"
    async with shop.open_tools(url=url, credentials=None) as (read, _):
        assert await call_tool(read, "acme", query=SELECT_ORDERS) == format_orders("acme")
        for tenant, expected in [(None, "needs a tenant"), ("acme:pw", "refused"), ("a" * 60, "maximum is 63")]:
            with pytest.raises(ToolError, match=expected):
                await call_tool(read, tenant, query=SELECT_ORDERS)


@pytest.mark.parametrize(
    ("url", "value"),
    [
        ("postgresql://{value}@127.0.0.1:PORT/shop", "acme\0options\0-c role=globex"),
        ("postgresql://acme@{value}:PORT/shop", "127.0.0.1,127.0.0.1"),
        ("postgresql://acme@/shop?port=PORT&host={value}", "TMP"),
        ("postgresql://acme@/shop?host=127.0.0.1&port={value}", "PORT,PORT"),
        ("postgresql://{tenant}@127.0.0.1:PORT/shop?options=-csearch_path%3D{value}", "acme -crole=globex"),
        ("postgresql://{value}@127.0.0.{tenant}:PORT/shop", "acme"),
    ],
)
async def test_a_value_cannot_change_the_structure_of_the_url(url, value, tmp_path):
    port = str(allocate_port())
    LOGINS["1.1"] = {"value": value.replace("PORT", port).replace("TMP", str(tmp_path))}
    async with open_toolset(Sql, url=url.replace("PORT", port), credentials=CREDENTIALS) as tools:
        with pytest.raises(ToolError, match=r"so it must|not safe"):
            await call_tool(tools["sql"], "1.1", query="SELECT 1")


@pytest.mark.parametrize(("placeholder", "credentials"), [("{tenant}", None), ("{name}", CREDENTIALS)])
async def test_each_tenant_has_its_own_sqlite_file(tmp_path, placeholder, credentials):
    directory = tmp_path / "{literal} 100%"
    directory.mkdir()
    for path in [directory / "acme.db", directory / "a b?#é.db", tmp_path / "private.db"]:
        with closing(sqlite3.connect(path)) as connection:
            connection.executescript(f"CREATE TABLE orders AS SELECT 'item of {path.stem}' AS item")
    invalid_tenants = ["../private", str(tmp_path / "private"), "..", "%2e%2e%2fprivate", "acme.db?", "~", "missing"]
    LOGINS.update({tenant: {"name": tenant} for tenant in ["acme", "a b?#é", *invalid_tenants]})
    url = f"sqlite:///{placeholder}.db"
    async with open_toolset(Sql, directory, url=url, credentials=credentials, read_only=False) as tools:
        for tenant in ["acme", "a b?#é"]:
            assert await call_tool(tools["sql"], tenant, query=SELECT_ORDERS) == format_orders(tenant)
        schema_query = tools["sql"].description.partition("first run: ")[2]
        assert "CREATE TABLE orders" in await call_tool(tools["sql"], "acme", query=schema_query)
        for tenant in invalid_tenants:
            for tool in tools.values():
                with pytest.raises(ToolError, match=r"so it must|not safe|unable to open"):
                    await call_tool(tool, tenant, query=SELECT_ORDERS)
    assert len(list(directory.iterdir())) == 2


@pytest.mark.parametrize(
    ("url", "options", "expected"),
    [
        ("postgresql://{user}@db/shop", {"credentials": CREDENTIALS, "shared": True}, "not both"),
        ("postgresql://{user}@db/shop", {}, "`credentials` is not set"),
        ("postgresql://agent:{password}@db/shop", {"shared": True}, "`credentials` is not set"),
        ("sqlite:///{name}.db", {}, "`credentials` is not set"),
        ("postgresql://agent@db/shop", {"credentials": CREDENTIALS}, "no placeholder"),
        ("postgresql://{tenant}@db/shop", {"credentials": CREDENTIALS}, "no placeholder"),
        ("postgresql://agent@db/shop?app.tenant={tenant}", {}, "session settings"),
        ("postgresql://agent@db/shop?search_path={schema}", {"credentials": CREDENTIALS}, "session settings"),
        ("postgresql://agent@db/shop?user={tenant}", {}, "sets user twice"),
        ("postgresql://{user}@db/shop?{key}=1", {"credentials": CREDENTIALS}, "placeholder key outside"),
        ("sqlite:///shop.db?name={tenant}", {}, "placeholder tenant outside"),
    ],
)
async def test_an_inconsistent_table_is_a_config_error(url, options, expected):
    with pytest.raises(ValidationError, match=expected):
        build_toolset(Sql, url=url, **options)


async def test_a_missing_credentials_function_is_a_config_error():
    with pytest.raises(ConfigError, match=r"tools\.sql\.credentials"):
        async with open_toolset(Sql, url="sqlite:///{name}.db", credentials=f"{__name__}:missing"):
            pass


async def test_tenant_keys_select_the_login_in_a_deployment(shop, deploy, scripted_model, tmp_path):
    LOGINS["initech"] = {"user": f"{shop.name}_initech", "password": PASSWORD}  # This role does not exist.
    (tmp_path / "shop_auth.py").write_text(f"def get_login(call):\n    return {LOGINS!r}[call.tenant]\n")
    (tmp_path / "internal.db").touch()
    (tmp_path / "errands.toml").write_text(f"""
        [agents.default]
        tools = ["orders", "internal"]

        [tools.orders]
        kind = "sql"
        url = "{shop.url}"
        credentials = "shop_auth:get_login"

        [tools.internal]
        kind = "sql"
        url = "sqlite:///internal.db"
    """)
    deployment = deploy(tmp_path / "errands.toml")
    scripted_model.script = [
        script.Reply(
            script.call("orders", {"query": "SELECT * FROM orders"}), script.call("internal", {"query": "SELECT 1"})
        ),
        "Done.",
    ]
    for tenant in ["initech", "acme", "globex"]:
        with Client(deployment.url, deployment.create_key("service", tenant)) as client:
            assert deployment.wait_until_settled(client.submit("List my orders.")).state == "succeeded"
        orders, internal = scripted_model.requests[-1].results
        if tenant == "initech":
            assert orders["is_error"] and "login was refused" in orders["content"]
        else:
            assert orders["content"] == f"login,item\n{shop.name}_{tenant},item of {tenant}\n(1 row)"
        assert internal["is_error"] and "`shared = true`" in internal["content"]
    exported = deployment.run_command("export").stdout
    assert "item of acme" in exported and "p@ss" not in exported and "p%40ss" not in exported
