"""A run while this worker holds it: its appends, its `max_seconds` clock, and its interruptible waits."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext
from typing import Literal

from errands.domain.run_state import RunState
from errands.domain.steps import StepRecord
from errands.store.snapshots import RunSnapshot
from errands.store.trail_writer import NO_CHANGE, CancelRequestedError, StaleWriteError, StateChange
from errands.worker.context import WorkerContext

StopCause = Literal["cancel", "shutdown", "fenced"]
_PAUSE_CACHE_SECONDS = 0.25


class WaitInterruptedError(Exception):
    """A wait was abandoned, because the run is stopping or has reached `max_seconds`."""


class ActiveRun:
    def __init__(
        self, context: WorkerContext, snapshot: RunSnapshot, state: RunState, *, is_probe: bool = False
    ) -> None:
        self.context, self.snapshot, self.state = context, snapshot, state
        self.agent = context.config.agents[snapshot.agent]
        self.is_probe = is_probe
        """It was started to test whether the API still rejects its agent's requests."""
        self.stop_cause: StopCause | None = None
        """Once this is set, the run starts no request or call."""
        self.end_isolation: Callable[[], None] | None = None
        """For a crash suspect: called once it has completed a turn."""
        self.user_loop_call_count = 0
        now = time.monotonic()
        self._clock_origin = now - state.seconds_worked
        self._hold_confirmed_at = self._outage_ended_at = self._appended_at = now
        self._half_lease_seconds = context.config.worker.lease_seconds / 2
        self._waits: dict[asyncio.Timeout, bool] = {}
        """Whether each gets the shutdown grace period."""

    @property
    def seconds_worked(self) -> float:
        """Over all of its claims."""
        return round(time.monotonic() - self._clock_origin, 3)

    @property
    def seconds_remaining(self) -> float:
        return self.state.limits["max_seconds"] - self.seconds_worked

    async def is_paused(self) -> bool:
        """Each append returns this, so Postgres is queried only after a wait."""
        if time.monotonic() - self._appended_at > _PAUSE_CACHE_SECONDS:
            self.snapshot.is_paused = await self.context.is_agent_paused(self.snapshot.agent)
        return self.snapshot.is_paused

    def exclude_time(self, seconds: float) -> None:
        """Exclude this much time from `max_seconds`."""
        self._clock_origin += seconds

    async def append_steps(self, *steps: StepRecord, change: StateChange = NO_CHANGE) -> None:
        """Return once they are durable. Raises StaleWriteError, or WaitInterruptedError if a cancel forbids them."""
        started_at = time.monotonic()
        try:
            await self.context.writer.append(self.snapshot, steps, change)
        except StaleWriteError:
            self.stop("fenced")
            raise
        except CancelRequestedError:
            raise WaitInterruptedError from None
        finally:
            if self.snapshot.cancel:
                self.stop("cancel")
        for step in steps:
            self.state.apply_step(step)
        if self.end_isolation and not self.state.crash_count:
            self.end_isolation()
        self._hold_confirmed_at = started_at
        self._appended_at = now = time.monotonic()
        if now - started_at > self._half_lease_seconds:
            # Exclude database outage time from `max_seconds`, only once for parallel calls that waited together.
            self.exclude_time(now - max(started_at, self._outage_ended_at))
            self._outage_ended_at = now
            await self._confirm_hold()

    def stop(self, cause: StopCause, grace_seconds: float = 0) -> None:
        """Interrupt its idle waits now, and its requests and idempotent calls after `grace_seconds`."""
        self.stop_cause = cause
        now = asyncio.get_running_loop().time()
        for timeout, has_grace in self._waits.items():
            deadline = now + (grace_seconds if has_grace else 0)
            if not timeout.expired():
                timeout.reschedule(min(deadline, timeout.when() or deadline))

    @asynccontextmanager
    async def interruptible(self, *, is_idle: bool, is_timed: bool = True) -> AsyncIterator[None]:
        """Raise WaitInterruptedError on `stop`, and at `max_seconds` if `is_timed`. Do not append inside it.

        An idle wait has no request or call in progress, so it gets no grace period, and frees the run's slot.
        """
        if not is_idle:
            await self._confirm_hold()
        if self.stop_cause:
            raise WaitInterruptedError
        started_at = time.monotonic()
        timeout = asyncio.timeout(self.seconds_remaining + 0.005 if is_timed else None)  # Timers may fire early.
        try:
            async with timeout:
                self._waits[timeout] = not is_idle
                with self.context.slots.track_wait(self.snapshot.id) if is_idle else nullcontext():
                    yield
        except TimeoutError:
            if timeout.expired():
                raise WaitInterruptedError from None
            raise
        finally:
            del self._waits[timeout]
            if not is_timed:
                self.exclude_time(time.monotonic() - started_at)

    async def _confirm_hold(self) -> None:
        """After a freeze or an outage, another worker may have taken the run over since the last append."""
        if (now := time.monotonic()) - self._hold_confirmed_at > self._half_lease_seconds:
            if not await self.context.is_run_held(self.snapshot.id):
                self.stop("fenced")
                raise StaleWriteError
            self._hold_confirmed_at = now
