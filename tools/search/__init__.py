"""The `search` tool kind."""

from errands.tools.search.toolset import Search

__all__ = ["Search"]
