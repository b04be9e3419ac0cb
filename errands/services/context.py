"""What the services of one process share."""

import asyncio
import time
from functools import partial

from errands.batching import Batcher
from errands.broker.notifications import Broker
from errands.config.file import Config
from errands.errors import Unavailable
from errands.schemas.responses import Run
from errands.services.run_watcher import RunWatcher
from errands.store.database import Database
from errands.store.keys import ApiKey, find_key
from errands.store.run_queries import get_runs
from errands.store.submissions import RunInserter
from errands.store.trail_writer import TrailWriter

KEY_CACHE_SECONDS = 2


class ServiceContext:
    def __init__(self, config: Config, database: Database, broker: Broker, audit_keys: list[str]) -> None:
        self.config, self.database = config, database
        self.writer = TrailWriter(database, broker, audit_keys)
        self.inserter = RunInserter(self.writer)
        self.watcher = RunWatcher(database, broker)
        self.get_run: Batcher[str, Run | None] = Batcher(partial(get_runs, database))
        self.is_schema_checked = False
        self._key_lookups: dict[bytes, asyncio.Task[ApiKey | None]] = {}
        self._key_cache_expires_at = 0.0

    async def find_key(self, digest: bytes) -> ApiKey | None:
        """A valid key is cached for `KEY_CACHE_SECONDS`."""
        if not self.is_schema_checked:
            raise Unavailable("the database schema has not been checked yet")
        if time.monotonic() > self._key_cache_expires_at:
            self._key_lookups, self._key_cache_expires_at = {}, time.monotonic() + KEY_CACHE_SECONDS
        if digest not in self._key_lookups:
            self._key_lookups[digest] = asyncio.create_task(find_key(self.database, digest))
        key = None
        try:
            key = await asyncio.shield(self._key_lookups[digest])
            return key
        finally:
            if not key:
                self._key_lookups.pop(digest, None)
