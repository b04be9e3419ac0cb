"""Malformed messages, HTTP statuses and per-tenant sessions."""

import asyncio
import itertools
import json
import sys
from functools import reduce

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from pydantic import ValidationError
from structlog.testing import capture_logs

from errands.errors import ConfigError, ToolError, UnknownOutcome
from errands.observability.secrets import mask_secrets
from errands.tools.mcp.toolset import MAX_DESCRIPTION_CHARS, MAX_TOOLSET_BYTES, Mcp
from support import mcp_raw_server
from support.mcp_raw_server import ECHO_TOOL, build_response
from support.toolset_harness import ASYNC_MARKS, build_toolset, call_tool, open_toolset

pytestmark = ASYNC_MARKS
DEEP_SCHEMA = reduce(lambda inner, _: {"type": "object", "properties": {"a": inner}}, range(150), {})
TASK_TOOL = ECHO_TOOL | {"name": "task", "execution": {"taskSupport": "required"}}
CREDENTIALS = {"headers": {"Authorization": "Bearer {token}"}, "credentials": "support.sample_credentials:get_token"}


@pytest.fixture
async def server():
    session_ids = itertools.count()

    async def handle_request(request):
        session_id = request.headers.get("Mcp-Session-Id")
        if request.method == "DELETE":
            server.open_sessions.discard(session_id)
        if request.method != "POST":
            return web.Response(status=405)
        message = await request.json()
        server.requests.append((message["method"], request))
        if "id" not in message:
            return web.Response(status=202)
        if message["method"] == "initialize":
            server.open_sessions.add(session_id := str(next(session_ids)))
        if message["method"] == "tools/call" and "status" in (arguments := message["params"]["arguments"]):
            return web.Response(**arguments, text=f"for {request.headers.get('Authorization')}")
        body, content_type = build_response(message, server.tool_list), "application/json"
        if server.uses_events:
            body, content_type = f"event: message\r\ndata: {body}\r\n\r\n", "text/event-stream"
        headers = {"Mcp-Session-Id": session_id} if session_id else {}
        response = web.Response(text=body, content_type=content_type, headers=headers)
        response.enable_compression()
        return response

    async with RawTestServer(handle_request) as server:
        server.requests, server.open_sessions, server.uses_events = [], set(), False
        server.tool_list, server.url = {"tools": [ECHO_TOOL]}, f"http://127.0.0.1:{server.port}/mcp"
        yield server


@pytest.fixture(params=["stdio", "json", "events"])
def open_raw_toolset(request, server, tmp_path):
    def open_raw_toolset(tools=(ECHO_TOOL,), settings=frozendict(), **list_fields):
        server.tool_list, server.uses_events = {"tools": tools, **list_fields}, request.param == "events"
        (path := tmp_path / "tools.json").write_text(json.dumps(server.tool_list))
        stdio = {"command": sys.executable, "args": [mcp_raw_server.__file__, str(path)]}
        return open_toolset(Mcp, **(stdio if request.param == "stdio" else {"url": server.url}), **settings)

    return open_raw_toolset


def filter_requests(server, method):
    return [request for name, request in server.requests if name == method]


async def test_invalid_declarations_do_not_affect_other_tools(open_raw_toolset):
    unusable_schemas = {
        "string": "object",
        "invalid": {"type": "object", "properties": {"a": {"type": 5}}},
        "huge": {"type": "object", "description": "a" * 200_000},
        "deep": DEEP_SCHEMA,
        "infinite": {"type": "object", "default": float("inf")},
    }
    declarations = [
        None,
        {"name": 5},
        TASK_TOOL,
        *({"name": name, "inputSchema": schema} for name, schema in unusable_schemas.items()),
        ECHO_TOOL | {"description": "cut \ud83d", "outputSchema": [], "annotations": 5},
        ECHO_TOOL | {"description": "duplicate"},
        {"name": "long", "description": "a" * 1_000_000, "execution": {"taskSupport": "optional"}},
    ]
    with capture_logs() as logs:
        async with open_raw_toolset(declarations, {"approval": ["task"]}, nextCursor="repeated") as tools:
            descriptions = {name: tool.description for name, tool in tools.items()}
            assert await call_tool(tools["mcp_echo"]) == ""
    assert descriptions == {"mcp_echo": "cut ?", "mcp_long": "a" * MAX_DESCRIPTION_CHARS}
    assert [log["tool"] for log in logs if log["event"] == "MCP tool skipped"] == ["task", *unusable_schemas]


async def test_selecting_a_task_tool_is_a_config_error(open_raw_toolset):
    with pytest.raises(ConfigError, match="task is unusable: it requires task support"):
        async with open_raw_toolset([TASK_TOOL], {"tools": ["task"]}):
            pass


async def test_total_size_of_definitions_is_bounded(server):
    server.tool_list = {"tools": [{"name": str(index), "description": "a" * 9_000} for index in range(100)]}
    async with open_toolset(Mcp, url=server.url) as tools:
        assert len(tools) == MAX_TOOLSET_BYTES // 9_000


async def test_malformed_results_reach_the_model(open_raw_toolset):
    blocks_and_texts = [
        ({"type": "text", "text": "cut \ud83d"}, "cut ?"),
        ({"type": "image", "data": "A"}, "[A file was omitted"),
        ({"type": "image", "data": "é", "mimeType": "image/png"}, "[image/png was omitted"),
        ({"type": "text", "text": {"a": 1}}, '{"a":1}'),
        ({"type": "table", "rows": [1]}, '"rows":[1]'),
        ({"type": "text", "text": DEEP_SCHEMA}, "nested too deeply"),
    ]
    async with open_raw_toolset() as tools:
        for block, expected in blocks_and_texts:
            assert expected in await call_tool(tools["mcp_echo"], response=json.dumps({"result": {"content": [block]}}))
        assert await call_tool(tools["mcp_echo"], response='{"result": {"structuredContent": [1]}}') == "[1]"


async def test_only_protocol_errors_that_precede_a_call_are_tool_errors(open_raw_toolset):
    errors = [
        (-32602, "Unknown tool", ToolError),
        (-32601, "Method not found", ToolError),
        (-32602, "Invalid tools/call result", UnknownOutcome),
        (-32603, "Internal error", UnknownOutcome),
        (-32001, "Request timed out", UnknownOutcome),
        (-32000, "Upstream failed", UnknownOutcome),
        (0, "Unhandled exception", UnknownOutcome),
    ]
    async with open_raw_toolset() as tools:
        for code, message, expected in errors:
            with pytest.raises(expected, match=message):
                await call_tool(tools["mcp_echo"], response=json.dumps({"error": {"code": code, "message": message}}))


async def test_status_decides_whether_a_call_may_have_run(server):
    statuses_by_error = {
        UnknownOutcome: [200, 202, 302, 303, 408, 499, 500, 502, 503, 504, 520, 524, 599],
        ToolError: [401, 403, 413, 422],
        ConnectionRefusedError: [429],
    }
    async with open_toolset(Mcp, url=server.url) as tools:
        for expected, statuses in statuses_by_error.items():
            for status in statuses:
                server.requests.clear()
                with pytest.raises(expected, match=f"HTTP {status}"):
                    await call_tool(tools["mcp_echo"], status=status)
                assert len(filter_requests(server, "tools/call")) == 1
        with pytest.raises(ConnectionRefusedError):
            await call_tool(tools["mcp_echo"], status=503, headers={"Retry-After": "5"})


async def test_tenants_share_no_session_or_connection(server):
    async with open_toolset(Mcp, url=server.url + "/{tenant}", discovery_tenant="demo", **CREDENTIALS) as tools:
        await asyncio.gather(*(call_tool(tools["mcp_echo"], tenant=tenant) for tenant in ["a", "b", "a", "b"]))
        with pytest.raises(ToolError, match="needs a tenant"):
            await call_tool(tools["mcp_echo"])
    assert [request.path for request in filter_requests(server, "tools/list")] == ["/mcp/demo"]
    calls = filter_requests(server, "tools/call")
    sessions = {(entry.path, entry.headers["Authorization"], entry.headers["Mcp-Session-Id"]) for entry in calls}
    assert sorted(entry[:2] for entry in sessions) == [("/mcp/a", "Bearer token-of-a"), ("/mcp/b", "Bearer token-of-b")]
    assert len({entry[2] for entry in sessions}) == 2
    paths_by_connection = {}
    for _, request in server.requests:
        assert paths_by_connection.setdefault(request.protocol, request.path) == request.path


async def test_idle_sessions_are_bounded(server):
    async with open_toolset(Mcp, url=server.url, headers={"X-Tenant": "{tenant}"}, max_idle_sessions=2) as tools:
        await asyncio.gather(*(call_tool(tools["mcp_echo"], tenant=f"t{index}") for index in range(12)))
        async with asyncio.timeout(60):
            while len(server.open_sessions) > 2:
                await asyncio.sleep(0.01)
        await call_tool(tools["mcp_echo"], tenant="t0")
    assert not server.open_sessions
    assert "X-Tenant" not in filter_requests(server, "tools/list")[0].headers
    assert len({request.headers["X-Tenant"] for request in filter_requests(server, "tools/call")}) == 12


async def test_credentials_are_masked_in_errors_and_not_kept_after_discovery(server):
    async with open_toolset(Mcp, url=server.url, **CREDENTIALS) as tools:
        assert mask_secrets("token-of-None") == "token-of-None"
        with pytest.raises(ToolError, match=r"for Bearer \[secret\]$"):
            await call_tool(tools["mcp_echo"], tenant="acme", status=403)


async def test_discovery_tenant_is_passed_to_the_credentials_function(server):
    table = CREDENTIALS | {"url": server.url, "credentials": "support.sample_credentials:get_required_token"}
    with pytest.raises(ConnectionError, match=r"raised KeyError.*set discovery_tenant"):
        async with open_toolset(Mcp, **table):
            pass
    async with open_toolset(Mcp, **table, discovery_tenant="acme") as tools:
        assert list(tools) == ["mcp_echo"]


async def test_unfilled_placeholders_are_config_errors(server):
    with pytest.raises(ConfigError, match=r"\{token\} has no value"):
        async with open_toolset(Mcp, url=server.url + "?key={token}"):
            pass
    with pytest.raises(ValidationError, match="set discovery_tenant"):
        build_toolset(Mcp, url=server.url + "/{tenant}")
    for table in [{"env": {"TENANT": "{tenant}"}}, {"credentials": "support.sample_credentials:get_token"}]:
        with pytest.raises(ValidationError, match=r"needs url|cannot be combined with command"):
            build_toolset(Mcp, command="server", **table)
    assert not server.requests
