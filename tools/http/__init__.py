"""The `http` tool kind."""

from errands.tools.http.toolset import Http

__all__ = ["Http"]
