import asyncio
from contextlib import suppress

import psutil
import pytest

from errands.errors import ToolError
from errands.tools.python import MAX_OUTPUT_CHARS, Python
from support.toolset_harness import ASYNC_MARKS, call_tool, open_toolset

pytestmark = ASYNC_MARKS


async def run_code(code, **table):
    async with open_toolset(Python, **table) as tools:
        return await call_tool(tools["python"], code=code)


def list_sandbox_processes():
    processes = []
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if child.name() == "monty" and child.status() != psutil.STATUS_ZOMBIE:
                processes.append(child)
    return processes


@pytest.mark.parametrize(
    ("code", "result"),
    [
        ("6 * 7", "42"),
        ("print('a')\nprint('b')\n[1,\n 2]  # done", "a\nb\n[1, 2]"),
        ("é = 'ü'; (é), 0", "('ü', 0)"),
        ("x = 1\r\nx - 1", "0"),
        ("print(1)", "1"),
        ("for _ in range(3): pass", "The code ran and printed nothing."),
        ("", "The code ran and printed nothing."),
        ("class A:\n def __repr__(self): return 'an A'\nA()", "an A"),
        ("import math, statistics, decimal, random, datetime, re, json, csv, collections, itertools\n1", "1"),
    ],
)
async def test_result_has_the_output_and_the_last_value(code, result):
    assert await run_code(code) == result


async def test_error_includes_prior_output_and_the_line_number():
    with pytest.raises(ToolError, match=r"(?s)^before\n.*line 2.*ZeroDivisionError"):
        await run_code("print('before')\n1 / 0")


@pytest.mark.parametrize(
    ("code", "error"),
    [
        ("def f(:", "SyntaxError"),
        ("1\0", "SyntaxError"),
        ("(" * 20_000, "SyntaxError"),
        ("-" * 40_000 + "1", "Error"),
        ("1;" * 30_000, "at most 50000"),
        ("import socket", "ModuleNotFoundError"),
        ("import subprocess", "ModuleNotFoundError"),
        ("import os; os.environ", "not supported"),
        ("def f(): f()\nf()", "RecursionError"),
        ("'a' * 10**10", "MemoryError"),
        ("x = []\nwhile True: x.append('a' * 10_000 + str(len(x)))", "MemoryError"),
        ("while True: print('a' * 1000)", "stopped after printing"),
        ("while True: pass", "TimeoutError"),
        ("while True:\n try:\n  while True: pass\n except BaseException: pass", "TimeoutError"),
        ("import time; time.sleep(100)", "TimeoutError"),
        ("x = [1]\nfor _ in range(60): x = [x, x]\nx", "MemoryError|TimeoutError"),
    ],
    ids=lambda value: ascii(value[:24]),
)
async def test_invalid_or_resource_exhausting_code_fails(code, error):
    with pytest.raises((ToolError, TimeoutError)) as raised:
        await run_code(code, timeout=0.3 if "Timeout" in error else 10, max_memory_mb=16)
    assert raised.match(error) if raised.type is ToolError else "Timeout" in error


async def test_files_can_be_neither_read_nor_written(tmp_path):
    (tmp_path / "private.py").write_text("secret = 1")
    for code in [
        f"open('{tmp_path}/private.py').read()",
        f"open('{tmp_path}/new', 'w').write('x')",
        f"from pathlib import Path; list(Path('{tmp_path}').iterdir())",
    ]:
        with pytest.raises(ToolError, match="PermissionError"):
            await run_code(code)
    assert not (tmp_path / "new").exists()


async def test_large_value_is_truncated():
    result = await run_code("'a' * 5_000_000")
    assert len(result) < MAX_OUTPUT_CHARS + 100
    assert result.endswith("[truncated]")


async def test_concurrency_bounds_the_process_count():
    async with open_toolset(Python, concurrency=2) as tools:
        assert not list_sandbox_processes()
        calls = asyncio.gather(*(call_tool(tools["python"], code=f"x = {index}\nx") for index in range(200)))
        while not calls.done():
            assert len(list_sandbox_processes()) <= 4  # Two running and two exiting.
            await asyncio.sleep(0.02)
        assert await calls == [str(index) for index in range(200)]


async def test_calls_share_no_state():
    async with open_toolset(Python, concurrency=1) as tools:
        await call_tool(tools["python"], code="x = 1")
        with pytest.raises(ToolError, match="NameError"):
            await call_tool(tools["python"], code="x")


async def test_pool_recovers_after_a_busy_sandbox_is_cancelled_or_killed():
    async with open_toolset(Python, concurrency=1) as tools:
        for stop_method in ("cancel", "kill"):
            busy_call = asyncio.create_task(call_tool(tools["python"], code="while True: pass"))
            await asyncio.sleep(0.2)
            while not list_sandbox_processes():
                await asyncio.sleep(0.02)
            assert not busy_call.done()
            busy_call.cancel() if stop_method == "cancel" else list_sandbox_processes()[0].kill()
            with pytest.raises(asyncio.CancelledError if stop_method == "cancel" else ToolError):
                await busy_call
            assert await call_tool(tools["python"], code="1 + 1") == "2"
