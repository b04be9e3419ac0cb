"""For commands that need only the database."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager

from errands.cli.output import print_diagnostic
from errands.config.settings import Settings
from errands.local import address, stack
from errands.store.database import Database


def open_database_url() -> AbstractContextManager[str]:
    if Settings().api_url and not (Settings().database_url or address.find_dev_address()):
        print_diagnostic(
            "ERRANDS_DATABASE_URL is not set, so this uses the local database, not the one behind ERRANDS_URL."
        )
    return stack.open_stores()


def run_with_database[T](function: Callable[[Database], Awaitable[T]]) -> T:
    async def call_connected(url: str) -> T:
        async with Database(url, timeout=None) as database:
            await database.check_schema()
            return await function(database)

    with open_database_url() as url:
        return asyncio.run(call_connected(url))
