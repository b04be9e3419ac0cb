"""The threads that run users' synchronous code. Each keeps its Django connections from one call to the next."""

import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextvars import Context
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from errands.toolkit.django_connections import close_all_connections, close_obsolete_connections, prepare_connections

type _WorkItem = Callable[[], None]
type _WorkQueue = SimpleQueue[_WorkItem | None]
"""One thread's input. None marks the end of a call."""

_MAX_IDLE_SECONDS = 60
_idle_queues: list[_WorkQueue] = []
"""A stack, so that the threads that a burst of calls started stay idle and exit."""


class CallExecutor(Executor):
    """Runs one call's functions in order on one thread, which it reserves from the first `submit` until `shutdown`.

    The number of threads is unbounded, so that calls which never return do not block other calls.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queue: _WorkQueue | None = None
        self._is_shut_down = False

    def submit[T](self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            self._queue = self._queue or _acquire_thread()
            self._queue.put(partial(_resolve_future, future, partial(function, *args, **kwargs)))
        if self._is_shut_down:  # Submitted by a background task that outlived its call.
            self.shutdown()
        return future

    def shutdown(self, wait: bool = False, *, cancel_futures: bool = False) -> None:
        """Release the thread once its pending functions have returned. Never waits or cancels."""
        with self._lock:
            if self._queue:
                self._queue.put(None)
            self._queue, self._is_shut_down = None, True


def _acquire_thread() -> _WorkQueue:
    try:
        return _idle_queues.pop()
    except IndexError:
        queue: _WorkQueue = SimpleQueue()
        threading.Thread(target=_serve_calls, args=[queue], name="tool", daemon=True, context=Context()).start()
        return queue


def _serve_calls(queue: _WorkQueue) -> None:
    work_item = queue.get()
    while work_item is not None:
        prepare_connections()
        while work_item is not None:
            work_item()
            work_item = queue.get()
        close_obsolete_connections()
        work_item = _wait_for_call(queue)
    close_all_connections()


def _wait_for_call(queue: _WorkQueue) -> _WorkItem | None:
    """The first work item of the next call, or None after `_MAX_IDLE_SECONDS`."""
    _idle_queues.append(queue)
    for _ in range(_MAX_IDLE_SECONDS):
        try:
            return queue.get(timeout=1)
        except Empty:
            close_obsolete_connections()
    try:
        _idle_queues.remove(queue)
    except ValueError:  # A call has just acquired this thread.
        return queue.get()
    return None


def _resolve_future[T](future: Future[T], function: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)
