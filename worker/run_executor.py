"""Executing one run: verify its trail, claim it, run the agent loop, and commit the outcome."""

import asyncio
from collections.abc import Callable
from contextlib import ExitStack
from datetime import UTC, datetime
from functools import partial

import structlog

from errands.batching import Batcher
from errands.domain import events
from errands.domain.hash_chain import ChainIntegrityError, verify_chain
from errands.domain.retry_policy import MAX_ISOLATED_CRASHES, is_crash_suspect
from errands.domain.row_check import find_row_mismatch
from errands.domain.run_state import RunState
from errands.domain.steps import build_event_step
from errands.domain.types import FINISHED_STATES
from errands.errors import Unavailable
from errands.services.cancellation import append_cancel
from errands.store.database import retry_while_unavailable
from errands.store.dispatch import load_claimable_runs, reserve_for_later_release
from errands.store.snapshots import RunSnapshot
from errands.store.trail_writer import CancelRequestedError, StaleWriteError, StateChange
from errands.worker import metrics
from errands.worker.active_run import ActiveRun
from errands.worker.agent_loop import run_agent_loop
from errands.worker.context import WorkerContext
from errands.worker.outcomes import Outcome, build_dead_letter

log = structlog.get_logger()


class RunExecutor:
    def __init__(self, context: WorkerContext) -> None:
        self.context = context
        self.active_runs: dict[str, ActiveRun] = {}
        self.is_draining = False
        self._suspect_lock = asyncio.Lock()
        self._load_runs = partial(load_claimable_runs, context.database, context.worker_id)
        self._load_run: Batcher[str, RunSnapshot | None] = Batcher(self._load_runs, max_size=100)

    async def execute_run(self, run_id: str, *, is_probe: bool) -> None:
        """Does nothing unless the run is claimable. A probe is claimable although its agent is paused."""
        structlog.contextvars.bind_contextvars(run_id=run_id)
        try:
            snapshot = (await self._load_runs([run_id], is_probe=True))[0] if is_probe else await self._load_run(run_id)
            if snapshot:
                await self._verify_and_execute(snapshot, is_probe)
        except StaleWriteError:
            if run_id in self.active_runs:
                log.warning("run was taken over")
        except Unavailable:
            pass  # The run is still queued, and will be selected again.
        except Exception:
            log.exception("run was dropped; maintenance will requeue it")
        finally:
            self.active_runs.pop(run_id, None)

    async def drain(self, grace_seconds: float, is_user_loop_stuck: Callable[[], bool]) -> None:
        """Stop claiming, and return once every run is released.

        Runs with a call on a stuck loop are left to a takeover, which counts as a crash and so identifies the cause.
        """
        self.is_draining = True
        for run in self.active_runs.values():
            if not (is_user_loop_stuck() and run.user_loop_call_count):
                run.stop("shutdown", grace_seconds)
        while len(self.context.slots) > is_user_loop_stuck() * self._count_runs_on_user_loop():
            await asyncio.sleep(0.02)

    async def commit_outcome(self, snapshot: RunSnapshot, outcome: Outcome) -> None:
        """If a cancel has been requested, commit that instead."""
        writer, reason = self.context.writer, outcome.change.reason
        try:
            await writer.append(snapshot, [*outcome.preceding_steps, *outcome.final_steps], outcome.change)
        except CancelRequestedError:
            reason = None
            await append_cancel(writer, snapshot, snapshot.cancel or {}, preceding_steps=outcome.preceding_steps)
        if snapshot.state in FINISHED_STATES:
            metrics.runs_finished.labels(snapshot.agent, snapshot.state, reason or "").inc()
            metrics.run_turns.labels(snapshot.agent).observe(snapshot.turns)
            metrics.run_seconds.labels(snapshot.agent).observe(_get_seconds_since(snapshot.created_at))
        if snapshot.state == "dead":
            log.error("dead letter", run_id=snapshot.id, agent=snapshot.agent, reason=reason, turns=snapshot.turns)
        else:
            log.info(f"run {snapshot.state}", run_id=snapshot.id, agent=snapshot.agent, turns=snapshot.turns)

    def _count_runs_on_user_loop(self) -> int:
        return sum(run.user_loop_call_count > 0 for run in self.active_runs.values())

    async def _verify_and_execute(self, snapshot: RunSnapshot, is_probe: bool) -> None:
        """An error that is specific to the run makes it a dead letter, or it would be claimed again forever."""
        try:
            detail = self._find_chain_error(snapshot)
            if not detail and (unknown_type := _find_unknown_event_type(snapshot)):
                log.warning("run is left for a later release, since its trail has an unknown event", type=unknown_type)
                await retry_while_unavailable(reserve_for_later_release, self.context.database, snapshot.id)
                return
            if not (detail := detail or find_row_mismatch(snapshot.get_row_fields(), snapshot.steps)):
                await self._claim_and_execute(snapshot, is_probe)
                return
        except StaleWriteError:
            raise
        except Exception as error:
            log.exception("internal error")
            detail = f"{type(error).__name__}: {getattr(error, 'orig', error)}".partition("\n")[0]
        run = self.active_runs.get(snapshot.id) or ActiveRun(self.context, snapshot, RunState())
        await self.commit_outcome(snapshot, build_dead_letter(run, "internal_error", detail))

    async def _claim_and_execute(self, snapshot: RunSnapshot, is_probe: bool) -> None:
        state, snapshot.steps = RunState(snapshot.steps), []
        if state.isolated_crash_count >= MAX_ISOLATED_CRASHES:
            detail = (
                f"{state.crash_count} workers died while they held it, {MAX_ISOLATED_CRASHES} with no other suspect"
            )
            run = ActiveRun(self.context, snapshot, state)
            await self.commit_outcome(snapshot, build_dead_letter(run, "crash_loop", detail))
            return
        with ExitStack() as isolation:
            if is_suspect := is_crash_suspect(state):
                with self.context.slots.track_wait(snapshot.id):
                    await self._suspect_lock.acquire()
                isolation.callback(self._suspect_lock.release)
                # The lease or a pause may have changed during the wait.
                if await retry_while_unavailable(self._load_runs, [snapshot.id], is_probe=is_probe) == [None]:
                    return
            if not self.is_draining:
                run = ActiveRun(self.context, snapshot, state, is_probe=is_probe)
                run.end_isolation = isolation.close if is_suspect else None
                await self._claim_run(run, is_suspect)
                await self.commit_outcome(snapshot, await run_agent_loop(run))

    async def _claim_run(self, run: ActiveRun, is_isolated: bool) -> None:
        worker_id, snapshot = self.context.worker_id, run.snapshot
        claim = build_event_step(events.Claim(worker=worker_id, alone=is_isolated or None))
        await run.append_steps(claim, change=StateChange("claim", holder=worker_id))
        self.active_runs[snapshot.id] = run
        metrics.queue_wait_seconds.labels(snapshot.agent).observe(_get_seconds_since(snapshot.due_at))
        if self.is_draining:
            run.stop("shutdown")

    def _find_chain_error(self, snapshot: RunSnapshot) -> str | None:
        try:
            verify_chain(snapshot.id, snapshot.steps, snapshot.seq, snapshot.hash)
        except ChainIntegrityError as error:
            return f"its trail is not as it was written, at {error}"
        if not self.context.writer.is_sealed(snapshot):
            return "its seal does not match this worker's ERRANDS_AUDIT_KEY; see `errands verify` and `errands seal`"
        return None


def _find_unknown_event_type(snapshot: RunSnapshot) -> str | None:
    event_types = (str(step.data.get("type")) for step in snapshot.steps if step.kind == "event")
    return next((event_type for event_type in event_types if event_type not in events.EVENT_CLASSES), None)


def _get_seconds_since(time: datetime) -> float:
    return max((datetime.now(UTC) - time).total_seconds(), 0)
