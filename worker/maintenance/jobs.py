"""The periodic jobs of every worker, so that nothing depends on a notification arriving or a process surviving."""

import asyncio
from contextlib import suppress

import structlog

from errands.domain import events
from errands.domain.steps import build_event_step
from errands.store import leases
from errands.store.dispatch import promote_deferred_runs, select_probe_run
from errands.store.pauses import PROBED_CAUSES, delete_pauses, list_pauses
from errands.store.retention import delete_expired_runs
from errands.store.snapshots import RunSnapshot
from errands.store.trail_writer import StaleWriteError, StateChange
from errands.worker import metrics
from errands.worker.dispatcher import RunDispatcher
from errands.worker.maintenance.scheduler import run_periodically
from errands.worker.outcomes import Outcome
from errands.worker.run_executor import RunExecutor

log = structlog.get_logger()


class MaintenanceJobs:
    def __init__(self, executor: RunExecutor, dispatcher: RunDispatcher) -> None:
        self._executor, self._dispatcher, self._context = executor, dispatcher, executor.context
        self._config, self._database = executor.context.config, executor.context.database
        self._worker_id = executor.context.worker_id
        self._takeovers: dict[str, asyncio.Task[None]] = {}
        """By run id. Each is a task, so that a locked run delays no other."""

    async def run_forever(self) -> None:
        lease_seconds = self._config.worker.lease_seconds
        await asyncio.gather(
            run_periodically(0.25, self._forward_cancel_requests),
            run_periodically(0.5, self._poll_queue),
            run_periodically(0.5, self._take_over_dead_workers),
            run_periodically(2 * lease_seconds, self._requeue_dropped_runs),
            run_periodically(lease_seconds, self._stop_fenced_runs),
            run_periodically(3, self._review_pauses),
            run_periodically(60, self._apply_retention),
        )

    async def _forward_cancel_requests(self) -> None:
        if self._executor.active_runs:
            for row in await leases.list_cancel_requests(self._database, self._worker_id):
                if run := self._executor.active_runs.get(row.id):
                    run.stop("cancel")

    async def _poll_queue(self) -> None:
        """Finds delayed runs that have become due, and every run while Redis is down."""
        self._dispatcher.wake()
        while await promote_deferred_runs(self._database):
            self._dispatcher.wake()

    async def _take_over_dead_workers(self) -> None:
        lease_seconds = self._config.worker.lease_seconds
        for dead_worker_id in await leases.list_dead_workers(self._database, self._worker_id, lease_seconds):
            if dead_worker_id == self._worker_id:
                continue
            if snapshots := await leases.list_orphaned_runs(self._database, dead_worker_id, list(self._takeovers)):
                log.warning("taking over the runs of a dead worker", worker=dead_worker_id, runs=len(snapshots))
            for snapshot in snapshots:
                self._start_takeover(snapshot, dead_worker_id)

    async def _requeue_dropped_runs(self) -> None:
        """Runs that this worker holds according to Postgres, but is no longer executing."""
        slots = self._context.slots
        for snapshot in await leases.list_held_runs(
            self._database, self._worker_id, [*slots.run_ids, *self._takeovers]
        ):
            if snapshot.id not in slots:
                self._start_takeover(snapshot, self._worker_id)

    async def _stop_fenced_runs(self) -> None:
        """A run that is only waiting does not append, so it would not notice a takeover, and would keep its slot."""
        if runs := dict(self._executor.active_runs):
            held_flags = await leases.check_runs_held(self._database, self._worker_id, list(runs))
            for run, is_held in zip(runs.values(), held_flags, strict=True):
                if not is_held:
                    run.stop("fenced")

    async def _review_pauses(self) -> None:
        for pause in await list_pauses(self._database):
            if pause.agent not in self._context.agents:
                continue
            if pause.cause in PROBED_CAUSES and self._dispatcher.has_capacity:
                if run := await select_probe_run(self._database, pause.agent, self._config.worker.probe_seconds):
                    self._dispatcher.start_run(run, is_probe=True)
            elif pause.cause == "daily_budget":
                budget_usd = self._config.agents[pause.agent].daily_budget_usd
                if not budget_usd or await self._context.get_spend_today(pause.agent) < budget_usd:
                    await delete_pauses(self._database, [pause.agent], [pause.cause])

    async def _apply_retention(self) -> None:
        while (days := self._config.worker.retention_days) and await delete_expired_runs(self._database, days):
            await asyncio.sleep(0.1)

    def _start_takeover(self, snapshot: RunSnapshot, previous_holder: str) -> None:
        self._takeovers[snapshot.id] = asyncio.create_task(self._take_over_run(snapshot, previous_holder))

    async def _take_over_run(self, snapshot: RunSnapshot, previous_holder: str) -> None:
        step = build_event_step(events.Takeover(worker=self._worker_id, lost=previous_holder))
        try:
            with suppress(StaleWriteError):
                await self._executor.commit_outcome(snapshot, Outcome(StateChange("takeover"), [step]))
                metrics.takeovers.inc()
                self._dispatcher.wake()
        except Exception:
            log.exception("takeover failed", run_id=snapshot.id)
        finally:
            del self._takeovers[snapshot.id]
