"""The `mcp` tool kind."""

from errands.tools.mcp.toolset import Mcp

__all__ = ["Mcp"]
