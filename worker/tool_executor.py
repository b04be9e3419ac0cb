"""Executing a turn's calls in parallel, and appending an observation for each."""

import asyncio
import inspect
import time
import uuid
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from functools import partial
from hashlib import sha256
from typing import Any, Literal, NamedTuple

import structlog

from errands.domain import events
from errands.domain.retry_policy import compute_call_delay
from errands.domain.run_state import CallState
from errands.domain.steps import build_event_step, build_observation
from errands.domain.validation import suggest_name
from errands.errors import ToolError
from errands.toolkit.definitions import Call, Tool
from errands.toolkit.tool_errors import may_have_taken_effect
from errands.toolkit.user_code import call_user_function
from errands.toolkit.user_loop import user_loop
from errands.worker import metrics
from errands.worker.active_run import ActiveRun, WaitInterruptedError
from errands.worker.outcomes import Outcome, build_approval_request, build_dead_letter
from errands.worker.tool_registry import AgentTools
from errands.worker.tool_results import (
    Content,
    MediaQuota,
    ToolResult,
    convert_return_value,
    flatten_exception,
    format_exception,
)
from errands.worker.versions import AgentVersion

log = structlog.get_logger()
MAX_CALLS_PER_TURN = 256
_STALL_SECONDS = 1


class CallAttempt(NamedTuple):
    outcome: Literal["ok", "error", "invalid", "timeout", "denied", "unknown"]
    content: Content
    may_have_acted: bool = False
    """It ended in an exception, or its result was rejected, so the model is likely to repeat it."""
    page_count: int = 0


async def execute_calls(run: ActiveRun, agent_tools: AgentTools) -> Outcome | None:
    """The outcome, if any, is for the calls that have an unknown outcome or need an approval."""
    version, quota = await run.context.versions.get_version(run.state.version_digest or ""), MediaQuota(run.state)
    executions = [
        _execute_call(run, agent_tools, version, quota, index, call)
        for index, call in enumerate(run.state.calls.values())
        if not (call.observation or call.is_started)
    ]
    errors = [error for error in await asyncio.gather(*executions, return_exceptions=True) if error]
    for error in errors:
        if not isinstance(error, WaitInterruptedError):
            raise error
    if run.state.unknown_actions:
        return build_dead_letter(run, "unknown_outcome")
    if run.state.open_calls and not errors:
        return build_approval_request(run, [call.action for call in run.state.open_calls])
    return None


async def _execute_call(
    run: ActiveRun, agent_tools: AgentTools, version: AgentVersion, quota: MediaQuota, index: int, call: CallState
) -> None:
    """Append the call's observation, unless it needs an approval or its outcome is unknown."""
    name, tool_input = call.action.data["name"], call.action.data["input"]
    tool = agent_tools.tools.get(name) if name in version.tool_names else None
    tool_label, started_at = tool.name if tool else "", time.monotonic()
    structlog.contextvars.bind_contextvars(tool_use_id=call.action.tool_use_id, tool=tool_label)
    if index >= MAX_CALLS_PER_TURN:
        attempt = CallAttempt("invalid", f"Not run: a turn may have {MAX_CALLS_PER_TURN} calls at most.")
    elif call.approval and not call.approval.approve:
        message = f"A person denied this call, so it was not run. {call.approval.note or ''}"
        attempt = CallAttempt("denied", message.strip())
    elif not tool:
        suggestion = suggest_name(name, version.tool_names & agent_tools.tools.keys())
        attempt = CallAttempt("invalid", f"There is no tool {name[:100]!r}; {suggestion}")
    elif isinstance(arguments := _build_arguments(run, tool, call), CallAttempt):
        attempt = arguments
    elif not call.approval and (
        call.is_approval_requested or await _needs_approval(run, tool, tool_input, agent_tools.version, version)
    ):
        return
    else:
        attempt = await _attempt_with_retries(run, tool, arguments, call)
        if isinstance(attempt.content, list):
            attempt = _convert_result(quota.admit_result(attempt.content, attempt.page_count))
        metrics.tool_call_seconds.labels(tool.name).observe(time.monotonic() - started_at)
    metrics.tool_calls.labels(tool_label, attempt.outcome).inc()
    log.info("call", outcome=attempt.outcome, seconds=round(time.monotonic() - started_at, 3))
    if call.is_started and attempt.outcome in ("timeout", "unknown"):
        await run.append_steps(build_event_step(events.UnknownCall(error=attempt.content), call.action))
    else:
        markers = [build_event_step(events.ToolFailure(), call.action)] if attempt.may_have_acted else []
        await run.append_steps(*markers, build_observation(call.action, attempt.content, attempt.outcome != "ok"))


def _build_arguments(run: ActiveRun, tool: Tool, call: CallState) -> dict[str, Any] | CallAttempt:
    snapshot = run.snapshot
    idempotency_key = uuid.UUID(bytes=sha256(f"{snapshot.id} {call.key_seq}".encode()).digest()[:16], version=4)
    call_context = Call(str(idempotency_key), snapshot.id, snapshot.tenant, snapshot.metadata)
    try:
        return tool.build_arguments(call.action.data["input"], call_context)
    except Exception as error:
        return CallAttempt("invalid", format_exception(error, tool.max_chars))


async def _needs_approval(
    run: ActiveRun, tool: Tool, tool_input: dict[str, Any], current: AgentVersion, original: AgentVersion
) -> bool:
    """True if either version requires it. A rule that has changed, raises or times out also counts as True."""
    if tool.name in original.approvals and original.approvals[tool.name] != current.approvals.get(tool.name):
        return True
    if not callable(tool.approval):
        return tool.approval
    async with run.interruptible(is_idle=False):
        try:
            async with asyncio.timeout(tool.timeout):
                return bool(await call_user_function(partial(tool.approval, tool.restore_input(tool_input))))
        except Exception, SystemExit:
            log.exception("an approval rule failed")
            return True


async def _attempt_with_retries(run: ActiveRun, tool: Tool, arguments: dict[str, Any], call: CallState) -> CallAttempt:
    """The failure count is in the trail, so `retries` holds across takeovers."""
    while True:
        attempt = await _attempt_call(run, tool, arguments, call)
        if attempt.outcome in ("ok", "invalid") or not tool.idempotent or call.failure_count >= tool.retries:
            return attempt
        metrics.tool_calls.labels(tool.name, attempt.outcome).inc()
        await run.append_steps(build_event_step(events.ToolRetry(error=attempt.content), call.action))
        async with run.interruptible(is_idle=True):
            await asyncio.sleep(compute_call_delay(call.failure_count))


async def _attempt_call(run: ActiveRun, tool: Tool, arguments: dict[str, Any], call: CallState) -> CallAttempt:
    is_builtin = tool in run.context.tool_registry.builtin_tools
    is_on_user_loop = not is_builtin and inspect.iscoroutinefunction(inspect.unwrap(tool.function))
    async with AsyncExitStack() as stack:
        semaphore = run.context.tool_registry.get_semaphore(tool)
        has_waited = call.failure_count or (semaphore and semaphore.locked())
        if semaphore:
            async with run.interruptible(is_idle=True):
                await stack.enter_async_context(semaphore)
        if is_on_user_loop and user_loop.is_blocked:
            has_waited = True
            async with run.interruptible(is_idle=True, is_timed=False):
                await user_loop.wait_until_responsive()
        if run.stop_cause:
            raise WaitInterruptedError
        if has_waited or not tool.idempotent:  # This append also checks that the run is still held and not cancelled.
            await run.append_steps(build_event_step(events.CallStart(idempotent=tool.idempotent or None), call.action))
        if tool.idempotent:
            await stack.enter_async_context(run.interruptible(is_idle=False))
        if is_on_user_loop:
            stack.enter_context(_count_user_loop_call(run))
        # In its own task, which can be abandoned even if the tool ignores cancellation.
        task = asyncio.create_task(_invoke_tool(tool, arguments, is_builtin))
        stack.callback(task.cancel)
        return await _wait_for_result(task, tool.timeout, is_on_user_loop)


async def _wait_for_result(task: asyncio.Task[CallAttempt], timeout: float, is_on_user_loop: bool) -> CallAttempt:
    """The timeout excludes time in which the call could not run: its loop was blocked, or another held the GIL."""
    read_clock = user_loop.read_unblocked_clock if is_on_user_loop else time.monotonic
    remaining_seconds = timeout
    while remaining_seconds > 0:
        started_at, wait_seconds = read_clock(), min(max(remaining_seconds, 0.01), 1)
        await asyncio.wait([task], timeout=wait_seconds)
        if task.done():
            return task.result()
        elapsed_seconds = read_clock() - started_at
        # A stall counts a little, so that a call which keeps causing stalls still times out.
        remaining_seconds -= wait_seconds / 10 if elapsed_seconds > wait_seconds + _STALL_SECONDS else elapsed_seconds
    return CallAttempt("timeout", f"The call timed out after {timeout:g} s.", may_have_acted=True)


@contextmanager
def _count_user_loop_call(run: ActiveRun) -> Iterator[None]:
    run.user_loop_call_count += 1
    try:
        yield
    finally:
        run.user_loop_call_count -= 1


async def _invoke_tool(tool: Tool, arguments: dict[str, Any], is_builtin: bool) -> CallAttempt:
    function = partial(tool.function, **arguments)
    try:
        value = await (
            function() if is_builtin and inspect.iscoroutinefunction(function) else call_user_function(function)
        )
        if isinstance(value, str | int | float | None):
            return _convert_result(convert_return_value(value, tool.max_chars))
        # In a thread, since scaling an image is slow, and a lazy value such as a QuerySet runs a blocking query.
        return _convert_result(await call_user_function(partial(convert_return_value, value, tool.max_chars)))
    except BaseException as error:  # A tool's SystemExit must not stop the worker.
        message, causes = format_exception(error, tool.max_chars), flatten_exception(error)
        if all(isinstance(cause, ToolError) for cause in causes):
            return CallAttempt("invalid", message)
        if not ((task := asyncio.current_task()) and task.cancelling()):
            for cause in causes:
                log.warning("tool raised an exception", exc_info=cause)
        is_unknown = not tool.idempotent and may_have_taken_effect(error)
        return CallAttempt("unknown" if is_unknown else "error", message, may_have_acted=True)


def _convert_result(result: ToolResult) -> CallAttempt:
    return CallAttempt("invalid" if result.is_error else "ok", result.content, result.is_error, result.page_count)
