import asyncio
import base64
import json
import os
import re
import runpy
import shlex
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from pydantic import ValidationError
from structlog.testing import capture_logs

from errands.errors import ConfigError, ToolError, UnknownOutcome
from errands.testing.process import allocate_port
from errands.toolkit.attachment import Attachment
from errands.tools.mcp import Mcp
from support.toolset_harness import ASYNC_MARKS, build_toolset, call_tool, open_toolset

pytestmark = ASYNC_MARKS
SERVER_SCRIPT = str(Path(__file__).parents[2] / "support" / "mcp_test_server.py")
ONE_PIXEL_PNG = runpy.run_path(SERVER_SCRIPT)["ONE_PIXEL_PNG"]
TIME_SERVER_SETTINGS = {
    "command": sys.executable,
    "args": ["-m", "mcp_server_time", "--local-timezone=UTC"],
    "name": "time",
}
STDIO_SETTINGS = {"command": sys.executable, "args": [SERVER_SCRIPT]}


class HttpServer:
    def __init__(self, *flags):
        self.port, self.flags = allocate_port(), flags
        self.table = {"url": f"http://127.0.0.1:{self.port}/mcp", "headers": {"Authorization": "Bearer test-token"}}

    async def start(self):
        self.process = subprocess.Popen([sys.executable, SERVER_SCRIPT, str(self.port), *self.flags])
        while self.process.poll() is None:
            with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
                return
            await asyncio.sleep(0.02)

    def stop(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture(params=["stateless", "sessions"])
async def server(request):
    server = HttpServer(request.param)
    await server.start()
    yield server
    server.stop()


async def assert_tool_names_and_results(tools):
    assert len(tools) == 14  # All pages, except the tool with an invalid schema.
    assert all(re.fullmatch(r"[\w-]{1,64}", name) and not tool.idempotent for name, tool in tools.items())
    assert [await call_tool(tools[name]) for name in tools if name.startswith("mcp_a_b")] == ["a.b", "a_b"]
    image, svg, audio, long_text, structured = await call_tool(tools["mcp_mixed"])
    assert (image, len(long_text), structured) == (Attachment(base64.b64decode(ONE_PIXEL_PNG)), 2_000_000, '{"n":1}')
    assert "image/svg+xml was omitted" in svg and "audio was omitted" in audio
    assert await call_tool(tools["mcp_structured"]) == '{"n": 1}'
    for name, error in [("fail", "no such order"), ("reject", "out of stock"), ("either", "Invalid input")]:
        with pytest.raises(ToolError, match=error):
            await call_tool(tools[f"mcp_{name}"])
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(call_tool(tools["mcp_hang"]), 0.1)
    assert len(set(await asyncio.gather(*(call_tool(tools["mcp_pid"]) for _ in range(20))))) == 1


async def test_stdio_server_lists_tools_and_returns_results():
    async with open_toolset(Mcp, **STDIO_SETTINGS) as tools:
        await assert_tool_names_and_results(tools)


async def test_stdio_server_exits_when_the_toolset_closes():
    async with open_toolset(Mcp, **STDIO_SETTINGS) as tools:
        pid = await call_tool(tools["mcp_pid"])
    assert not psutil.pid_exists(int(pid))


async def test_stdio_server_gets_only_the_configured_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "test-token")
    async with open_toolset(Mcp, tmp_path, **STDIO_SETTINGS, env={"NAMED": "1"}) as tools:
        env = await call_tool(tools["mcp_env"])
    cwd, *names = env.split()
    assert cwd == str(tmp_path.resolve())
    assert set(names) - {"LC_CTYPE"} == {"NAMED"}  # Python itself sets LC_CTYPE.


async def test_script_with_an_env_shebang_inherits_only_path(monkeypatch, tmp_path):
    (tmp_path / "interpreter").write_text(f"#!/bin/sh\nexec {shlex.join([sys.executable, SERVER_SCRIPT])}")
    (tmp_path / "launcher").write_text("#!/usr/bin/env interpreter\n")
    for script in tmp_path.iterdir():
        script.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("HOME", str(tmp_path))
    async with open_toolset(Mcp, command="launcher", tools=["env"]) as tools:
        names = (await call_tool(tools["mcp_env"])).split()
    assert "PATH" in names and "HOME" not in names


async def test_stdio_server_is_restarted_after_it_exits():
    async with open_toolset(Mcp, **STDIO_SETTINGS) as tools:
        with capture_logs() as logs, pytest.raises(UnknownOutcome):
            await call_tool(tools["mcp_die"])
        assert logs[0]["stderr"].endswith("fatal error\n")
        pid = await call_tool(tools["mcp_pid"])
        with capture_logs() as logs:
            os.kill(int(pid), signal.SIGKILL)
            while not logs:
                await asyncio.sleep(0.02)
        # The server exited while idle, so these calls have no unknown outcome. They share one new process.
        pids = set(await asyncio.gather(*(call_tool(tools["mcp_pid"]) for _ in range(5))))
        assert len(pids) == 1 and pid not in pids


async def test_unauthorized_discovery_is_a_connection_error(server):
    with pytest.raises(ConnectionError, match="HTTP 401"):
        async with open_toolset(Mcp, url=server.table["url"]):
            pass


async def test_http_server_lists_tools_and_returns_results(server):
    async with open_toolset(Mcp, **server.table) as tools:
        await assert_tool_names_and_results(tools)


async def test_calls_resume_after_the_http_server_restarts(server):
    async with open_toolset(Mcp, **server.table) as tools:
        with pytest.raises(UnknownOutcome):
            await call_tool(tools["mcp_die"])
        server.stop()
        with pytest.raises(ConnectionError, match="cannot be reached"):
            await call_tool(tools["mcp_pid"])
        await server.start()
        assert await call_tool(tools["mcp_pid"]) == str(server.process.pid)


async def test_idempotent_and_approval_lists_apply_per_tool():
    async with open_toolset(
        Mcp, **TIME_SERVER_SETTINGS, idempotent=["get_current_time"], approval=["convert_time"], retries=1
    ) as tools:
        options = {name: (tool.idempotent, tool.approval, tool.retries) for name, tool in tools.items()}
        assert options == {"time_get_current_time": (True, False, 1), "time_convert_time": (False, True, 0)}


async def test_reference_server_returns_results_and_errors():
    async with open_toolset(Mcp, **TIME_SERVER_SETTINGS) as tools:
        input = {"source_timezone": "UTC", "time": "12:00", "target_timezone": "Asia/Tokyo"}
        result = await call_tool(tools["time_convert_time"], **input)
        assert "T21:00" in json.loads(result)["target"]["datetime"]
        with pytest.raises(ToolError, match="Mars"):
            await call_tool(tools["time_get_current_time"], timezone="Mars")


async def test_tools_setting_selects_the_offered_tools():
    async with open_toolset(Mcp, **STDIO_SETTINGS, tools=["pid"]) as tools:
        assert list(tools) == ["mcp_pid"]


@pytest.mark.parametrize(
    ("table", "error_type", "error"),
    [
        (STDIO_SETTINGS | {"tools": ["pidd"]}, ConfigError, "did you mean pid"),
        ({"command": "/no/such/program"}, ConfigError, "cannot run /no/such/program"),
        ({"command": sys.executable, "args": ["-c", ""]}, ConnectionError, "cannot be reached"),
        ({"url": f"http://127.0.0.1:{allocate_port()}/mcp"}, ConnectionError, "cannot be reached"),
    ],
    ids=["unknown tool", "no command", "exits", "unavailable"],
)
async def test_open_distinguishes_config_errors_from_outages(table, error_type, error):
    with pytest.raises(error_type, match=error):
        async with open_toolset(Mcp, **table):
            pass


async def test_exactly_one_transport_must_be_configured():
    for table in [{}, STDIO_SETTINGS | {"url": "https://mcp.example"}, STDIO_SETTINGS | {"headers": {}}]:
        with pytest.raises(ValidationError, match=r"command"):
            build_toolset(Mcp, **table)


async def test_only_an_unresponsive_server_is_restarted_after_a_timeout():
    async with open_toolset(Mcp, **STDIO_SETTINGS) as tools:
        pid = await call_tool(tools["mcp_pid"])
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(call_tool(tools["mcp_hang"]), 0.1)
        assert await call_tool(tools["mcp_pid"]) == pid
        os.kill(int(pid), signal.SIGSTOP)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(call_tool(tools["mcp_pid"]), 0.1)
        assert await call_tool(tools["mcp_pid"]) != pid
    assert not psutil.pid_exists(int(pid))


async def test_arguments_are_sent_as_headers_in_a_session_that_has_not_listed_tools(server):
    headers = server.table["headers"] | {"X-Tenant": "{tenant}"}
    async with open_toolset(Mcp, url=server.table["url"], headers=headers) as tools:
        assert await call_tool(tools["mcp_routed"], tenant="acme", region="eu") == "routed"


async def test_rejection_of_a_later_round_is_an_unknown_outcome():
    async with open_toolset(Mcp, **STDIO_SETTINGS) as tools:
        with pytest.raises(UnknownOutcome, match="after it had started: state expired"):
            await call_tool(tools["mcp_resume"])


async def test_exit_is_logged_when_stderr_stays_open():
    command = f"{shlex.join([sys.executable, SERVER_SCRIPT])}; exec >&-; cat >/dev/null"
    with capture_logs() as logs:
        async with open_toolset(Mcp, command="/bin/sh", args=["-c", command], tools=["pid"]) as tools:
            os.kill(int(await call_tool(tools["mcp_pid"])), signal.SIGKILL)
            async with asyncio.timeout(20):
                while not logs:
                    await asyncio.sleep(0.02)
    assert logs[0]["event"] == "MCP server exited"
