"""One agent, from submission to answer, with an MCP server, a browser and a database with row-level security."""

import json
import uuid
from urllib.parse import urlsplit

import psycopg

from errands import Client
from errands.testing import Reply, call, thinking
from support.external_programs import require_program
from support.filesystem_server import filesystem_server_command  # noqa: F401
from support.sample_media import decode_image

TOOLS_SOURCE = '''
import os

from playwright.sync_api import sync_playwright

from errands import Call, tool


@tool(idempotent=True)
def take_screenshot(path: str) -> bytes:
    """A full-page screenshot of an HTML file."""
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=os.environ["CHROMIUM"]).new_page()
        page.goto(f"file://{path}")
        return page.screenshot(full_page=True)


def get_login(call: Call) -> dict[str, str]:
    return {"user": f"{os.environ['SHOP_DATABASE']}_{call.tenant}", "password": f"password of {call.tenant}"}
'''
CONFIG_TEXT = """
[agents.default]
tools = ["files", "report_tools:take_screenshot", "orders"]

[tools.files]
kind = "mcp"
command = "${FILESYSTEM_SERVER}"
args = ["${REPORT_DIRECTORY}"]
idempotent = ["read_text_file"]

[tools.orders]
kind = "sql"
url = "postgresql://{user}:{password}@${SHOP_ADDRESS}/${SHOP_DATABASE}"
credentials = "report_tools:get_login"
"""
PAGE = '<body style="margin: 0"><div style="height: 9000px; background: #00f"></div></body>'


def create_shop_database(server_url):
    name = f"shop_{uuid.uuid4().hex[:8]}"
    with psycopg.connect(server_url, autocommit=True) as server:
        server.execute(f"CREATE DATABASE {name}")
    with psycopg.connect(server_url, dbname=name) as database:
        database.execute(f"""
            CREATE TABLE orders (tenant text, cents integer);
            INSERT INTO orders VALUES ('acme', 40), ('acme', 2), ('globex', 7000);
            ALTER TABLE orders ENABLE ROW LEVEL SECURITY;
            CREATE POLICY own_rows ON orders USING ('{name}_' || tenant = session_user);
            GRANT SELECT ON orders TO PUBLIC;
            CREATE ROLE {name}_acme LOGIN PASSWORD 'password of acme';
            CREATE ROLE {name}_globex LOGIN PASSWORD 'password of globex'""")
    return name


def test_agent_combines_mcp_browser_and_tenant_scoped_sql_tools(
    deploy,
    scripted_model,
    errands_postgres,
    filesystem_server_command,  # noqa: F811
    tmp_path,
):
    (directory := tmp_path / "reports").mkdir()
    (page_file := directory / "page.html").write_text(PAGE)
    (tmp_path / "report_tools.py").write_text(TOOLS_SOURCE)
    (tmp_path / "errands.toml").write_text(CONFIG_TEXT)
    results_by_tenant = {}

    def reply_to_request(request):
        if request.turn == 0:
            return Reply(
                thinking("All three are independent."),
                call("files_read_text_file", {"path": str(page_file)}),
                call("take_screenshot", {"path": str(page_file)}),
                call("orders", {"query": "SELECT sum(cents) AS total FROM orders"}),
            )
        if request.turn == 1:
            results_by_tenant[request.goal] = contents = [result["content"] for result in request.results]
            total = contents[2].splitlines()[1]
            return Reply(call("files_write_file", {"path": str(directory / request.goal), "content": total}))
        return json.dumps(request.results[0].get("is_error", False))

    scripted_model.script = reply_to_request
    env = {
        "CHROMIUM": require_program("chromium"),
        "FILESYSTEM_SERVER": filesystem_server_command,
        "REPORT_DIRECTORY": str(directory),
        "SHOP_ADDRESS": f"127.0.0.1:{urlsplit(errands_postgres.url).port}",
        "SHOP_DATABASE": create_shop_database(errands_postgres.url),
    }
    deployment = deploy(tmp_path / "errands.toml", env=env)

    for tenant, expected_total in {"acme": "42", "globex": "7000"}.items():
        with Client(deployment.url, deployment.create_key("service", tenant=tenant)) as client:
            assert client.wait(client.submit(tenant), timeout=120).answer == "false"
        file_text, [screenshot], _ = results_by_tenant[tenant]
        image = decode_image(screenshot)
        assert file_text == PAGE
        assert image.size == (284, 2000) and image.getpixel((100, 1999))[:3] == (0, 0, 255)
        assert (directory / tenant).read_text() == expected_total
    assert deployment.run_command("verify").returncode == 0
