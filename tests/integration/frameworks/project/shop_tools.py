"""Tools that use Django's ORM. They import Django at their first call, unless `shop_eager_tools` already has."""

import asyncio
import importlib
import sys
import threading

barrier = threading.Barrier(5)
async_barrier = asyncio.Barrier(5)
background_tasks = []
background_start = asyncio.Event()


def select_backend_pid():
    return importlib.import_module("shop_models").select_backend_pid()


def query_sync(concurrent: bool = False) -> int:
    """Return the id of the Postgres backend."""
    backend_pid = select_backend_pid().first()
    if concurrent:
        barrier.wait(30)
    return backend_pid


async def query_async(concurrent: bool = False) -> int:
    """Return the id of the Postgres backend."""
    backend_pid = await select_backend_pid().afirst()
    if concurrent:
        await async_barrier.wait()
    assert await select_backend_pid().afirst() == backend_pid
    return backend_pid


def query_in_new_loop() -> int:
    """Return the id of the Postgres backend."""
    return asyncio.run(query_async())


async def start_background_query() -> str:
    """Start a query that runs after this call has ended."""

    async def query_later():
        await background_start.wait()
        return await select_backend_pid().afirst()

    background_tasks.append(asyncio.create_task(query_later()))
    return "started"


async def finish_background_query() -> int:
    """Return the result of the background query."""
    background_start.set()
    return await background_tasks.pop()


def break_cleanup() -> str:
    """Make the next cleanup of this thread's connection raise."""
    query_sync()
    connection = sys.modules["django.db"].connections["default"]

    def raise_once():
        del connection.close
        raise RuntimeError("close failed")

    connection.close = raise_once
    return "finished"


def list_django_modules() -> str:
    """List the imported Django modules, apart from `django.utils.functional`, which kombu itself imports."""
    return str(sorted({"django.conf", "django.db", "asgiref"} & sys.modules.keys()))
