"""Full-text search in a directory of text and Markdown files."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing

from pydantic import Field

from errands.errors import ConfigError
from errands.toolkit.definitions import ConfigPath, Tool, Toolset, tool
from errands.tools.search.index import SearchIndex

MAX_INLINE_REFRESH_FILES = 1_000
"""An index of up to this many files is refreshed before each search; a larger one, in the background."""


class Search(Toolset):
    folder: ConfigPath
    passages: int = Field(5, ge=1, le=100)
    """The maximum number of passages that a search returns."""

    @asynccontextmanager
    async def open(self) -> AsyncIterator[list[Tool]]:
        if not self.folder.is_dir():
            raise ConfigError(f"tools.{self.name}.folder: {self.folder} is not a directory")

        @tool(name=self.name, idempotent=True, concurrency=2)
        def search_documents(query: str) -> str:
            """Search the documents by keywords. Returns the best passages, each with its source."""
            if not self.folder.is_dir():
                raise FileNotFoundError("The document directory does not exist.")
            if len(index) <= MAX_INLINE_REFRESH_FILES:
                index.refresh_documents()
            matches = index.find_passages(query, self.passages)
            return "\n\n".join(f"[{source}]\n{text}" for source, text in matches) or "Nothing found. Try other words."

        with closing(SearchIndex(self.folder)) as index:
            await asyncio.to_thread(index.refresh_documents)
            refresh_task = asyncio.create_task(_refresh_periodically(index))
            try:
                yield [search_documents]
            finally:
                refresh_task.cancel()


async def _refresh_periodically(index: SearchIndex) -> None:
    """Refresh a large index, using about 1% of a core. Polling also works on network and container mounts."""
    while True:
        await asyncio.sleep(max(1, len(index) / 2_500))
        if len(index) > MAX_INLINE_REFRESH_FILES:
            await asyncio.to_thread(index.refresh_documents)
