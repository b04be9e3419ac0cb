"""Calling a function that a user wrote, such as a tool or a `credentials` provider."""

import asyncio
import contextvars
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

lazy from asgiref.sync import SyncToAsync, ThreadSensitiveContext

from errands.toolkit.call_executor import CallExecutor
from errands.toolkit.django_connections import close_all_connections, is_django_loaded
from errands.toolkit.user_loop import user_loop


async def call_user_function(function: Callable[[], Any]) -> Any:
    """Await a coroutine function on the users' event loop, or run a synchronous function in a thread."""
    with _scope_async_orm():
        if inspect.iscoroutinefunction(function):
            return await user_loop.run_awaitable(function())
        with CallExecutor() as executor:
            future = executor.submit(contextvars.copy_context().run, _call_in_thread, function)
        result = await asyncio.wrap_future(future)
        # A coroutine function behind a sync decorator returns an awaitable.
        return await user_loop.run_awaitable(result) if inspect.isawaitable(result) else result


@contextmanager
def _scope_async_orm() -> Iterator[None]:
    """Run this call's `sync_to_async` functions, which include Django's async ORM, on a CallExecutor.

    By default all calls would share one thread, whose connections nothing closes or replaces.
    """
    if is_django_loaded():
        # Not `ThreadSensitiveContext(executor=)`, which fails the queries of background tasks that outlive the call.
        context = ThreadSensitiveContext()
        with CallExecutor() as executor, SyncToAsync.thread_sensitive_context.set(context):
            SyncToAsync.context_to_thread_executor[context] = executor
            yield
    else:
        try:
            yield
        finally:
            if is_django_loaded():  # This call imported Django, so it used the shared thread.
                SyncToAsync.single_thread_executor.submit(close_all_connections)


def _call_in_thread(function: Callable[[], Any]) -> Any:
    try:
        return function()
    except StopIteration as error:  # A future cannot hold StopIteration, and would never complete.
        raise RuntimeError("the tool raised StopIteration") from error
