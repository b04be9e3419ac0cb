"""The only way in which a run starts: select it in Postgres, give it a slot, and execute it as a Celery task."""

import asyncio

import structlog

from errands.broker.notifications import Broker
from errands.errors import Unavailable
from errands.store.dispatch import SelectedRun, select_next_runs
from errands.toolkit.user_loop import user_loop
from errands.worker.celery_pool import CeleryWorker
from errands.worker.run_executor import RunExecutor

log = structlog.get_logger()
_MAX_SELECTION_SIZE = 200


class RunDispatcher:
    def __init__(self, executor: RunExecutor, broker: Broker) -> None:
        self._executor, self._context, self._slots = executor, executor.context, executor.context.slots
        self._broker = broker
        self.celery_worker = CeleryWorker(
            self._context.worker_id, self._context.agents, self._slots.slot_count, broker, self._execute_task
        )
        self._pending_tasks: dict[str, bool] = {}
        """The runs whose task has been submitted but has not started, and whether each is a probe."""
        self._may_have_backlog = False
        self._previous_tenant = ""

    @property
    def has_capacity(self) -> bool:
        return self._is_accepting and self._slots.get_capacity().run_count > 0

    def wake(self) -> None:
        """Runs may have become selectable."""
        self._may_have_backlog = True
        self._slots.capacity_changed.set()

    def start_run(self, run: SelectedRun, *, is_probe: bool = False) -> None:
        if run.id not in self._slots and self._is_accepting:
            self._slots.acquire(run)
            self._pending_tasks[run.id] = is_probe
            self.celery_worker.submit_task(run.id)

    async def run_forever(self) -> None:
        await asyncio.gather(self._dispatch_runs(), self._receive_notifications())

    @property
    def _is_accepting(self) -> bool:
        return not (self._executor.is_draining or user_loop.is_blocked)

    async def _dispatch_runs(self) -> None:
        while await self._slots.capacity_changed.wait():
            self._slots.capacity_changed.clear()
            try:
                while self._may_have_backlog and self._is_accepting and await self._fill_slots():
                    pass
            except Unavailable:
                pass  # Maintenance calls `wake` periodically.
            except Exception:
                log.exception("dispatch failed")

    async def _fill_slots(self) -> bool:
        """Return whether another selection could start more runs."""
        capacity = self._slots.get_capacity()
        if not (limit := min(capacity.run_count, _MAX_SELECTION_SIZE)):
            return False
        self._may_have_backlog = False  # Before the query, so that a concurrent `wake` is not lost.
        context = self._context
        runs = await select_next_runs(
            context.database, context.worker_id, capacity.max_ranks, limit, self._previous_tenant
        )
        for run in runs:
            self._previous_tenant = run.tenant
            self.start_run(run)
        self._may_have_backlog |= len(runs) == limit or capacity.is_restricted
        return len(runs) == limit

    async def _receive_notifications(self) -> None:
        async for agents in self._broker.subscribe("queued"):
            if any(agent in self._context.agents for agent in agents):
                self.wake()

    async def _execute_task(self, run_id: str) -> None:
        """The body of the Celery task. A message from any other sender cannot bypass the policy: it only wakes it."""
        if run_id not in self._pending_tasks:
            return self.wake()
        try:
            await self._executor.execute_run(run_id, is_probe=self._pending_tasks.pop(run_id))
        finally:
            self._slots.release(run_id)
