"""One request to the model, and the steps and outcome for each way in which it can end."""

import asyncio
import re
import time
from datetime import UTC, datetime, timedelta
from typing import Any

import structlog

from errands.domain import events, retry_policy
from errands.domain.pricing import ModelSpec
from errands.domain.steps import Block, StepRecord, build_event_step
from errands.domain.types import PauseCause, Reason
from errands.providers.messages_client import ModelError
from errands.providers.stream_parser import ModelReply
from errands.store.budgets import Reservation
from errands.store.database import retry_while_unavailable
from errands.store.dispatch import PRIORITY_RANKS
from errands.store.pauses import PROBED_CAUSES, delete_pauses, insert_pause
from errands.store.trail_writer import StateChange
from errands.worker import metrics
from errands.worker.active_run import ActiveRun, WaitInterruptedError
from errands.worker.budget import DailyBudget
from errands.worker.outcomes import Outcome, build_dead_letter, build_handoff, build_success
from errands.worker.reply_steps import (
    InvalidAnswer,
    build_reply_steps,
    extract_answer,
    extract_blocks,
    is_empty,
    strip_trailing_thinking,
)
from errands.worker.request_builder import build_request
from errands.worker.request_recovery import plan_omission
from errands.worker.tool_registry import AgentTools
from errands.worker.versions import AgentVersion

log = structlog.get_logger()
_PAUSE_DETAILS = {
    "refused_key": "The model's API refused the API key or its account",
    "spend_cap": "The model's API has reached a spend limit",
    "model_not_found": "The model's API does not have the model",
}
_DOWNLOAD_TIMEOUT_ERROR = re.compile(r"timed out.*download|download.*try again", re.IGNORECASE)
_CONTEXT_FULL_ERROR = re.compile(r"prompt is too long|exceeds? (the )?(available )?context")


async def take_turn(run: ActiveRun, agent_tools: AgentTools) -> Outcome | None:
    """One attempt at the next turn. None means that the agent loop continues."""
    config, versions, digest = run.context.config, run.context.versions, run.state.version_digest
    model_id = run.state.model or run.agent.model
    if not (model := config.models.get(model_id)):
        return build_dead_letter(run, "model_rejected", config.describe_missing_price(model_id))
    version = await (versions.get_version(digest) if digest else versions.store_version(agent_tools.version))
    attempt = _TurnAttempt(run, model_id, model, version)
    return await attempt.wait_for_admission() or await attempt.send_request()


class _TurnAttempt:
    def __init__(self, run: ActiveRun, model_id: str, model: ModelSpec, version: AgentVersion) -> None:
        self.run, self.context, self.state = run, run.context, run.state
        self.model_id, self.model, self.version = model_id, model, version
        self.rate_limiter = run.context.messages_client.rate_limiters[model_id]
        self.max_tokens = min(run.agent.max_tokens * 4 ** run.state.retry_counts["max_tokens"], model.max_output)
        self.reply = ModelReply()
        self.budget = run.context.budgets.get(run.snapshot.agent)
        self.queued_at = self.sent_at = time.monotonic()
        structlog.contextvars.bind_contextvars(turn=run.state.turn_count + 1)

    async def wait_for_admission(self) -> Outcome | None:
        """Wait for the rate limiter and the budget. The outcome, if any, requeues a run whose agent is paused."""
        run, snapshot = self.run, self.run.snapshot
        if snapshot.is_paused:
            return build_handoff(run, "pause")
        if not self.rate_limiter.try_acquire():
            async with run.interruptible(is_idle=True, is_timed=False):
                is_new = not self.state.turn_count
                await self.rate_limiter.acquire(
                    PRIORITY_RANKS[snapshot.priority], is_new, snapshot.created_at.timestamp()
                )
        if self.budget and not await self._reserve_cost(self.budget):
            self.rate_limiter.release_unused()
            return await self._pause_agent("daily_budget", "The agent has spent its daily budget.")
        if await run.is_paused():
            self.rate_limiter.release_unused()
            return build_handoff(run, "pause")
        return None

    async def send_request(self) -> Outcome | None:
        run, rate_when_sent = self.run, self.rate_limiter.rate
        self.sent_at = time.monotonic()
        body = build_request(run.agent, self.model_id, self.model, self.max_tokens, self.version, self.state)
        try:
            async with run.interruptible(is_idle=False):
                await self.context.messages_client.stream_reply(body, self.reply, self._record_acceptance)
        except ModelError as error:
            if error.cause == "rate_limit":
                self.rate_limiter.record_rejection(rate_when_sent, error.retry_after or 1)
            return await self._handle_error(error)
        except WaitInterruptedError:
            if self.reply.request_id or self.reply.usage:
                await self._append_event(events.Interrupted)
            raise
        metrics.model_request_seconds.labels(self.model_id).observe(time.monotonic() - self.sent_at)
        return await self._handle_reply()

    async def _reserve_cost(self, budget: DailyBudget) -> bool:
        """False if the budget is spent. A shortfall that is due to other reservations only delays the request."""
        request_bytes = len(self.version.request_fields) + sum(map(len, self.state.conversation.build_messages()))

        def build_reservation() -> Reservation:
            cost_usd = budget.estimate_cost(self.model, request_bytes, self.max_tokens)
            return Reservation(self.run.snapshot.id, self.run.snapshot.seq, cost_usd)

        if (result := await budget.try_reserve(build_reservation())) == "delayed":
            async with self.run.interruptible(is_idle=True, is_timed=False):
                result = await budget.wait_to_reserve(build_reservation)
        return result == "reserved"

    async def _record_acceptance(self) -> None:
        """A probe ends its agent's pause at the response headers, since the reply may take minutes."""
        agent = self.run.snapshot.agent
        self.rate_limiter.record_acceptance()
        sent_at = datetime.now(UTC) - timedelta(seconds=time.monotonic() - self.sent_at)
        self.context.messages_client.last_accepted_at[agent] = sent_at
        if self.run.is_probe:
            self.run.is_probe = False
            await retry_while_unavailable(delete_pauses, self.context.database, [agent], PROBED_CAUSES)

    async def _handle_reply(self) -> Outcome | None:
        match stop_reason := self.reply.stop_reason:
            case "tool_use" | "pause_turn" | "end_turn" | "stop_sequence":
                try:
                    blocks = extract_blocks(self.reply)
                except (ValueError, LookupError, TypeError) as error:
                    return await self._handle_error(ModelError("malformed", f"the reply is malformed: {error}"))
                if stop_reason in ("end_turn", "stop_sequence"):
                    return await self._handle_final_reply(blocks)
                await self._append_turn(blocks)
                return None
            case "max_tokens":
                message = f"the reply was cut off at {self.max_tokens:,} tokens"
                if self.max_tokens >= self.model.max_output:
                    return await self._fail_run("truncated", message)
                await self._append_event(events.Retry, cause="max_tokens", error=message, wait=0)
                return None
            case "schema_enforcement_failed":
                return await self._handle_error(ModelError("malformed", "the model's output violated its schema"))
            case "model_context_window_exceeded":
                return await self._fail_run("context_full", "the reply did not fit in the model's context window")
            case "refusal":
                category = self.reply.refusal_category
                return await self._fail_run("refusal", "the model refused" + (f" ({category})" if category else ""))
        return await self._fail_run("model_rejected", f"the model stopped for an unknown reason, {stop_reason!r}")

    async def _handle_final_reply(self, blocks: list[Block]) -> Outcome | None:
        answer = extract_answer(self.reply, self.state.output_schema)
        if not isinstance(answer, InvalidAnswer):
            return build_success(self._build_turn_steps(answer.preceding_blocks), answer.step, self.model_id)
        # The notice is appended even on the last attempt, so that the request after a redrive ends with a user message.
        await self._append_turn(blocks, build_event_step(events.Notice(cause=answer.reason, text=answer.notice)))
        is_exhausted = self.state.notice_counts[answer.reason] > answer.max_retries
        return build_dead_letter(self.run, answer.reason, answer.detail) if is_exhausted else None

    async def _append_turn(self, blocks: list[Block], *following_steps: StepRecord) -> None:
        steps = self._build_turn_steps(strip_trailing_thinking(blocks), is_empty(blocks))
        await self.run.append_steps(*steps, *following_steps, change=StateChange(model=self.model_id))

    def _build_turn_steps(self, blocks: list[Block], is_reply_empty: bool = False) -> list[StepRecord]:
        reply = events.Reply(
            stop_reason=self.reply.stop_reason,
            empty=is_reply_empty or None,
            container=self.reply.message_delta.get("container"),
            **self._settle_usage(),
        )
        log.info("turn", stop_reason=reply.stop_reason, seconds=reply.seconds, **reply.usage or {})
        steps = [build_event_step(reply), *build_reply_steps(blocks, self.state)]
        if not self.state.version_digest:
            steps.insert(0, build_event_step(events.Version(model=self.model_id, digest=self.version.digest)))
        return steps

    async def _handle_error(self, error: ModelError) -> Outcome | None:
        cause = error.cause
        metrics.model_errors.labels(self.model_id, cause).inc()
        log.warning("model request failed", cause=cause, request_id=self.reply.request_id)
        if (
            cause == "rejected"
            and _DOWNLOAD_TIMEOUT_ERROR.search(error.message)
            and self.state.retry_counts["server"] < 2
        ):
            cause = "server"  # The API reports a slow attachment URL as a 400, although a retry may succeed.
        match cause:
            case "rejected" if omission := plan_omission(error, self.state):
                log.warning("omitting rejected content from the request", cause=omission.cause)
                await self._append_event(events.Omission, **omission._asdict(), error=error.message)
                return None
            case "refused_key" | "spend_cap" | "model_not_found" if not self._is_specific_to_run(error):
                await self._append_event(events.Retry, cause=cause, error=error.message, wait=0)
                return await self._pause_agent(cause, f"{_PAUSE_DETAILS[cause]}: {error.message}")
            case "rejected" | "refused_key" | "model_not_found":
                is_context_full = _CONTEXT_FULL_ERROR.search(error.message)
                return await self._fail_run("context_full" if is_context_full else "model_rejected", error.message)
            case "rate_limit":
                self.run.exclude_time(time.monotonic() - self.sent_at)
                self.sent_at = self.queued_at  # Time in the rate limiter counts towards the retry limit.
        return await self._back_off(cause, error)

    async def _back_off(self, cause: str, error: ModelError) -> Outcome | None:
        if reason := retry_policy.find_exhaustion_reason(self.state, cause, self.context.config.worker.outage_seconds):
            return await self._fail_run(reason, error.message)
        delay = retry_policy.compute_request_delay(self.state, cause, error.retry_after)
        await self._append_event(events.Retry, cause=cause, error=error.message, wait=delay)
        if retry_policy.should_requeue(self.state, cause, delay):
            return build_handoff(self.run, "backoff", f"Backing off after: {error.message}", delay)
        async with self.run.interruptible(is_idle=True, is_timed=False):
            await asyncio.sleep(delay)
        return None

    def _is_specific_to_run(self, error: ModelError) -> bool:
        """Whether an error that looks account-wide affects only this run, which must then not pause its agent."""
        if error.is_account_wide:
            return False
        if self.model_id != self.run.agent.model and error.status in (403, 404):
            return True
        # As when a firewall blocks this run's content: it was rejected twice, and another run was accepted since.
        accepted_at = self.context.messages_client.last_accepted_at[self.run.snapshot.agent]
        rejected_at = self.state.last_retry_at
        return self.state.retry_counts[error.cause] >= 2 and rejected_at is not None and accepted_at > rejected_at

    async def _fail_run(self, reason: Reason, message: str) -> Outcome:
        await self._append_event(events.Failure, error=message)
        request_id = self.reply.request_id
        return build_dead_letter(self.run, reason, message + (f" (request {request_id})" if request_id else ""))

    async def _pause_agent(self, cause: PauseCause, detail: str) -> Outcome:
        await retry_while_unavailable(insert_pause, self.context.database, self.run.snapshot.agent, cause, detail)
        return build_handoff(self.run, cause)

    async def _append_event(
        self, event_class: type[events.Retry | events.Failure | events.Interrupted | events.Omission], **fields: Any
    ) -> None:
        await self.run.append_steps(build_event_step(event_class(**fields, **self._settle_usage())))

    def _settle_usage(self) -> dict[str, Any]:
        """Price and count the request, and return the fields of its `RequestEvent`. Call it once for each attempt."""
        usage = None
        if billed_usage := self.reply.billed_usage:
            usage = self.model.price_usage(billed_usage, self.context.config.models)
            metrics.count_usage(self.run.snapshot.agent, self.model_id, usage)
            if self.budget:
                self.budget.record_usage(usage)
        return {
            "request_id": self.reply.request_id,
            "usage": usage,
            "seconds": round(time.monotonic() - self.sent_at, 3),
            "seconds_worked": self.run.seconds_worked,
        }
