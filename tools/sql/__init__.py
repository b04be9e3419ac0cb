"""The `sql` tool kind."""

from errands.tools.sql.toolset import Sql

__all__ = ["Sql"]
