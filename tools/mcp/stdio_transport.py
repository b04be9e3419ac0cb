"""The stdio transport of MCP.

The SDK's own transport adds the worker's variables to the environment, does not report a server that exits while idle,
and discards a message that has a lone surrogate.
"""

import asyncio
import os
import re
import shutil
import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from subprocess import PIPE
from typing import Any

import anyio
import structlog
from mcp.shared.message import SessionMessage
from mcp_types import jsonrpc_message_adapter

from errands.errors import ConfigError
from errands.tools.mcp.messages import repair_json

MAX_MESSAGE_BYTES = 256 * 2**20
_EXIT_TIMEOUT = 2
_STDERR_TAIL_BYTES = 2_000

log = structlog.get_logger()


@asynccontextmanager
async def open_stdio_transport(
    toolset_name: str, command: list[str], env: dict[str, str], cwd: Path, retired: asyncio.Event
) -> AsyncIterator[Any]:
    """Run the server. Sets `retired` when it exits."""
    try:
        process = await _start_process(command, env, cwd)
    except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
        raise ConfigError(f"tools.{toolset_name}: cannot run {command[0]} in {cwd}: {error}") from None
    stdin, stdout, stderr = process.stdin, process.stdout, process.stderr
    assert stdin and stdout and stderr
    incoming_sender, incoming_receiver = anyio.create_memory_object_stream[SessionMessage]()
    outgoing_sender, outgoing_receiver = anyio.create_memory_object_stream[SessionMessage]()
    stderr_tail = bytearray()

    async def read_messages() -> None:
        with incoming_sender, suppress(anyio.BrokenResourceError):
            with suppress(ValueError, OSError):  # ValueError: a line is longer than MAX_MESSAGE_BYTES.
                while line := await stdout.readline():
                    with suppress(ValueError):  # Many servers also print log lines on stdout.
                        message = jsonrpc_message_adapter.validate_json(repair_json(line), by_name=False)
                        await incoming_sender.send(SessionMessage(message))
            retired.set()
            try:
                await asyncio.wait([stderr_reader], timeout=0.2)
            finally:  # An idle session closes as soon as it is retired, which cancels this task.
                log.warning("MCP server exited", toolset=toolset_name, stderr=stderr_tail.decode(errors="replace"))

    async def write_messages() -> None:
        with outgoing_receiver, suppress(OSError, RuntimeError):  # uvloop raises RuntimeError for a closed pipe.
            async for item in outgoing_receiver:
                stdin.write(item.message.model_dump_json(by_alias=True, exclude_unset=True).encode() + b"\n")
                await stdin.drain()
        retired.set()

    async def read_stderr() -> None:
        while chunk := await stderr.read(2**16):
            stderr_tail.extend(chunk)
            if len(stderr_tail) > _STDERR_TAIL_BYTES:  # Keep whole lines, because part of a secret is not masked.
                del stderr_tail[: stderr_tail.find(b"\n", -_STDERR_TAIL_BYTES) + 1 or None]

    stderr_reader = asyncio.create_task(read_stderr())
    tasks = [stderr_reader, asyncio.create_task(read_messages()), asyncio.create_task(write_messages())]
    try:
        with incoming_receiver, outgoing_sender:
            yield incoming_receiver, outgoing_sender
    finally:
        for task in tasks:
            task.cancel()
        stdin.close()
        await _stop_process(process)


async def _start_process(command: list[str], env: dict[str, str], cwd: Path) -> asyncio.subprocess.Process:
    name = str((cwd / command[0]).absolute()) if "/" in command[0] else command[0]
    if not (program := shutil.which(name, path=env.get("PATH"))):
        raise FileNotFoundError("executable not found")
    with suppress(PermissionError), open(program, "rb") as file:
        if re.match(rb"#!\s*\S*/env\s", file.read(100)):  # A script such as npx needs PATH to find its interpreter.
            env = {"PATH": os.environ.get("PATH", os.defpath)} | env
    return await asyncio.create_subprocess_exec(
        program,
        *command[1:],
        env=env,
        cwd=cwd,
        stdin=PIPE,
        stdout=PIPE,
        stderr=PIPE,
        limit=MAX_MESSAGE_BYTES,
        start_new_session=True,
    )


async def _stop_process(process: asyncio.subprocess.Process) -> None:
    """Wait for the server to exit at the end of its input, then signal its process group."""

    async def wait_for_exit() -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(process.wait(), _EXIT_TIMEOUT)

    def send_signal(signal_number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal_number)

    try:
        await wait_for_exit()
    finally:
        if process.returncode is None:
            send_signal(signal.SIGTERM)
            try:
                await wait_for_exit()
            finally:
                send_signal(signal.SIGKILL)  # Also if a launcher such as npx has exited, since its child may hang.
            await wait_for_exit()
