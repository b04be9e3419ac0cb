"""Row locks that another transaction holds."""

import asyncio
from contextlib import contextmanager

import asyncpg


@contextmanager
def lock_run_rows(database_url, *run_ids):
    with asyncio.Runner() as runner:
        connection = runner.run(asyncpg.connect(database_url))
        try:
            runner.run(connection.execute("BEGIN"))
            runner.run(connection.execute("SELECT FROM errands.runs WHERE id = ANY ($1) FOR UPDATE", run_ids))
            yield
            runner.run(connection.execute("ROLLBACK"))
        finally:
            runner.run(connection.close())
