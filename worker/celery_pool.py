"""The Celery worker, with a pool that executes tasks on the event loop. It depends on Celery's internals."""

import asyncio
import os
import sys
import threading
import time
import uuid
from collections.abc import Awaitable, Callable, Sequence
from contextvars import Context
from functools import partial
from typing import Any

import kombu
from billiard.einfo import ExceptionInfo
from celery.concurrency.base import BasePool
from celery.worker import state
from celery.worker.request import Request
from greenlet import getcurrent, greenlet

from errands.broker.connection import create_broker_connection
from errands.broker.notifications import Broker
from errands.worker.celery_isolation import IsolatedCelery

TASK_NAME = "errands.work"


class CeleryWorker:
    def __init__(
        self,
        worker_id: str,
        agents: Sequence[str],
        slot_count: int,
        broker: Broker,
        execute_task: Callable[[str], Awaitable[None]],
    ) -> None:
        self._app = IsolatedCelery("errands", partial(create_broker_connection, broker.redis_options))
        self._app.conf.update(
            broker_connection_retry_on_startup=True,
            broker_connection_max_retries=None,
            broker_channel_error_retry=True,
            # Not no_ack: Celery acknowledges anyway, and kombu would then keep each delivery tag forever.
            task_queues=[kombu.Queue(f"errands.{agent}") for agent in agents],
            task_ignore_result=True,
            worker_enable_prefetch_count_reduction=False,
            worker_cancel_long_running_tasks_on_connection_loss=False,
            worker_detect_quorum_queues=False,
        )

        @self._app.task(name=TASK_NAME, shared=False, lazy=False)  # type: ignore[untyped-decorator]
        def run_task(run_id: str) -> None:
            _await_in_greenlet(execute_task(run_id))

        self._controller = self._app.WorkController(
            hostname=f"errands@{worker_id}",
            pool_cls=_AsyncioPool,
            concurrency=slot_count,
            without_gossip=True,
            without_mingle=True,
            without_heartbeat=True,
        )
        # Otherwise an error that Celery does not expect, such as a malformed message, would stop its thread.
        self._controller.consumer.channel_errors += (Exception,)
        self.thread = threading.Thread(target=self._controller.start, name="celery", daemon=True)
        """It serves `celery inspect` and `control`, and ends on `control shutdown`."""

    def submit_task(self, run_id: str) -> None:
        """Pass the task straight to the pool, so that its order is kept and it does not depend on Redis."""
        headers = {"task": TASK_NAME, "id": str(uuid.uuid4()), "argsrepr": repr((run_id,)), "kwargsrepr": "{}"}
        request = Request(
            kombu.Message(headers=headers),
            body=([run_id], {}, {}),
            decoded=True,
            app=self._app,
            hostname=self._controller.hostname,
        )
        state.task_reserved(request)
        request.execute_using_pool(self._controller.pool)


class _AsyncioPool(BasePool):  # type: ignore[misc]
    signal_safe = False
    body_can_be_buffer = True
    task_join_will_block = False  # Process-wide: if True, `result.get()` raises RuntimeError in users' tools.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[None]] = set()

    def on_apply(self, target: Callable[..., Any], args: Any, kwargs: Any, **options: Any) -> None:
        options["accept_callback"](os.getpid(), time.monotonic())
        self._loop.call_soon_threadsafe(self._start_task, partial(target, *args, app=self.app, **kwargs), options)

    def terminate_job(self, pid: int, signal: int | None = None) -> None:
        """Celery's `revoke` has no effect, since runs are cancelled in Postgres."""

    def _start_task(self, trace_task: Callable[[], Any], options: dict[str, Any]) -> None:
        task = self._loop.create_task(_run_tracer(trace_task, options), context=Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


async def _run_tracer(trace_task: Callable[[], Any], options: dict[str, Any]) -> None:
    """Celery's tracer is synchronous, so it runs in a greenlet, which switches back here with each awaitable."""
    tracer = greenlet(trace_task)
    try:
        value = tracer.switch()
        while not tracer.dead:
            try:
                await value
            except Exception as error:
                value = tracer.throw(error)
            else:
                value = tracer.switch()
    except Exception:
        options["error_callback"](ExceptionInfo(sys.exc_info()))
    else:
        options["callback"](value)


def _await_in_greenlet(awaitable: Awaitable[None]) -> None:
    parent = getcurrent().parent
    assert parent
    parent.switch(awaitable)
