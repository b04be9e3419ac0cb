"""The ReAct loop. It reads only the trail, so resuming a run is the same as taking its next turn."""

from contextlib import suppress

import structlog

from errands.domain import events
from errands.domain.retry_policy import compute_toolset_delay
from errands.domain.steps import build_event_step
from errands.worker.active_run import ActiveRun, WaitInterruptedError
from errands.worker.model_turn import take_turn
from errands.worker.outcomes import Outcome, build_dead_letter, build_handoff
from errands.worker.tool_executor import execute_calls

REPEATS_BEFORE_NOTICE = 3


async def run_agent_loop(run: ActiveRun) -> Outcome:
    """Advance a run until it finishes, waits for an approval, or must be requeued."""
    while True:
        with suppress(WaitInterruptedError):
            if outcome := await _advance_run(run):
                return outcome


async def _advance_run(run: ActiveRun) -> Outcome | None:
    if run.stop_cause:
        return build_handoff(run, run.stop_cause)
    if run.seconds_remaining <= 0:
        return build_dead_letter(run, "max_seconds", f"it reached max_seconds={run.state.limits['max_seconds']:g}")
    if not (agent_tools := run.context.tool_registry.tools_by_agent.get(run.snapshot.agent)):
        return await _handle_unavailable_tools(run)
    if run.state.open_calls:
        structlog.contextvars.bind_contextvars(turn=run.state.turn_count)
        return await execute_calls(run, agent_tools)
    if outcome := _check_limits(run):
        return outcome
    await _warn_about_repeats(run)
    return await take_turn(run, agent_tools)


def _check_limits(run: ActiveRun) -> Outcome | None:
    state, limits = run.state, run.state.limits
    if state.repeat_count >= max(limits["max_repeats"], 2):
        return build_dead_letter(
            run, "max_repeats", f"{state.repeat_count} turns in a row had the same calls and results"
        )
    if state.turn_count >= limits["max_turns"]:
        return build_dead_letter(run, "max_turns", f"it reached max_turns={limits['max_turns']} without an answer")
    if state.cost_usd >= limits["max_cost_usd"]:
        detail = f"it spent ${state.cost_usd:g}, which reached max_cost_usd={limits['max_cost_usd']:g}"
        return build_dead_letter(run, "max_cost_usd", detail)
    return None


async def _warn_about_repeats(run: ActiveRun) -> None:
    if run.state.repeat_count == REPEATS_BEFORE_NOTICE and not run.state.notice_counts["repeats"]:
        text = (
            f"You have repeated the same calls, with the same results, {REPEATS_BEFORE_NOTICE} times in a row. "
            "Try something else, or answer with what you have."
        )
        await run.append_steps(build_event_step(events.Notice(cause="repeats", text=text)))


async def _handle_unavailable_tools(run: ActiveRun) -> Outcome:
    if run.state.unknown_actions:
        return build_dead_letter(run, "unknown_outcome")
    error = run.context.tool_registry.describe_unavailable(run.snapshot.agent)
    if run.state.retry_seconds["tools"] >= run.context.config.worker.outage_seconds:
        return build_dead_letter(run, "tools_unavailable", error)
    delay = compute_toolset_delay(run.state)
    await run.append_steps(build_event_step(events.Retry(cause="tools", error=error, wait=delay)))
    return build_handoff(run, "backoff", f"A toolset is down. {error}", delay)
