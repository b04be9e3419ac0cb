"""Python in a sandbox: the Monty interpreter, in a new process for each call."""

import ast
import asyncio
import io
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Annotated

from pydantic import Field, PositiveInt
from pydantic_monty import AsyncMonty, MontyCrashedError, MontyRuntimeError, MontySyntaxError, ResourceLimits

from errands.errors import ToolError
from errands.toolkit.definitions import Tool, Toolset, tool

MAX_OUTPUT_CHARS = 1_000_000

# Format the value in the sandbox: after 60 iterations of `x = [x, x]`, `repr` in the worker would never return.
_FORMAT_LAST_VALUE = f"""
_ = '' if _ is None else f'{{_!r}}'
_[:{MAX_OUTPUT_CHARS}] + (' [truncated]' if _[{MAX_OUTPUT_CHARS}:] else '')
"""


class Python(Toolset):
    max_memory_mb: PositiveInt = 128

    @asynccontextmanager
    async def open(self) -> AsyncIterator[list[Tool]]:
        timeout = self.timeout or 30
        max_processes = self.concurrency or min(8, max(4, os.cpu_count() or 1))
        # The sandbox's limits expire before the call's timeout, so that the model receives the output so far.
        limits = ResourceLimits(
            max_feed_duration_secs=timeout * 0.9,
            max_total_sleep_secs=timeout * 0.9,
            max_memory=self.max_memory_mb * 2**20,
        )
        pool = AsyncMonty(
            min_processes=0, max_processes=max_processes, max_checkouts_per_worker=1, request_timeout=timeout
        )

        @tool(name=self.name, idempotent=True, timeout=timeout, concurrency=max_processes)
        async def run_code(code: Annotated[str, Field(max_length=50_000)]) -> str:
            """Run Python, and get what it prints and the value of its last expression.

            No files, no network, no packages, and only part of the standard library: math, statistics, decimal,
            random, datetime, re, json, csv, collections, itertools. Nothing is kept between calls.
            """
            return await _execute_code(pool, limits, code)

        async with pool:
            yield [run_code]


async def _execute_code(pool: AsyncMonty, limits: ResourceLimits, code: str) -> str:
    output = io.StringIO()

    def capture_print(stream: str, text: str) -> None:
        output.write(text[: MAX_OUTPUT_CHARS - output.tell()])
        if output.tell() == MAX_OUTPUT_CHARS and output_timeout.when() is None:
            output_timeout.reschedule(0)  # An exception raised here would not stop the sandbox.

    def format_output(last_line: str) -> str:
        return "\n".join(filter(None, [output.getvalue().removesuffix("\n"), last_line]))

    try:
        async with pool.checkout(limits=limits) as session, asyncio.timeout(None) as output_timeout:
            await session.feed_run(_assign_last_expression(code), print_callback=capture_print)
            value = await session.feed_run(_FORMAT_LAST_VALUE, print_callback=capture_print)
    except (MontyRuntimeError, MontySyntaxError) as error:
        error_message = error.display()[:MAX_OUTPUT_CHARS]
    except MontyCrashedError as error:
        error_message = (
            "TimeoutError: the code exceeded its timeout" if error.timed_out else "The code crashed the interpreter."
        )
    except TimeoutError:
        error_message = f"The code was stopped after printing {MAX_OUTPUT_CHARS:,} characters."
    else:
        return format_output(str(value)) or "The code ran and printed nothing."
    raise ToolError(format_output(error_message))


def _assign_last_expression(code: str) -> str:
    """Rewrite `code` to assign its last expression to `_`, preserving line numbers."""
    with suppress(SyntaxError, ValueError, RecursionError, MemoryError):  # The sandbox reports the error.
        match ast.parse(code).body:
            case [*_, ast.Expr(lineno=line, col_offset=column)]:
                source = code.encode()
                start = sum(map(len, source.splitlines(keepends=True)[: line - 1])) + column
                return (source[:start] + b"_ = " + source[start:]).decode()
    return f"{code}\n\n_ = None"
