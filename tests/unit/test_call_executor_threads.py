"""The lifetime of the threads that execute calls."""

import threading

from errands.testing.process import wait_until
from errands.toolkit import call_executor
from errands.toolkit.call_executor import CallExecutor


def test_idle_thread_exits(monkeypatch):
    monkeypatch.setattr(call_executor, "_MAX_IDLE_SECONDS", 0)
    with CallExecutor() as executor:
        thread = executor.submit(threading.current_thread).result()

    wait_until(lambda: not thread.is_alive(), 30)
