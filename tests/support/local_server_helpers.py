"""Queries and process helpers for the tests of the local Postgres and Redis."""

import asyncio
from contextlib import suppress

import asyncpg
import psutil
import redis

from errands.testing.process import wait_until


def fetch_value(url, query):
    async def run_query():
        connection = await asyncpg.connect(url)
        try:
            return await connection.fetchval(query)
        finally:
            await connection.close()

    return asyncio.run(run_query())


def ping_redis(url):
    with redis.Redis.from_url(url, retry=None) as client:
        return client.ping()


def list_process_trees(*pids):
    return [member for process in map(psutil.Process, pids) for member in (process, *process.children())]


def have_exited(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                return False
    return True


def kill_processes(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    wait_until(lambda: have_exited(processes), 30)


def write_script(path, body):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path
