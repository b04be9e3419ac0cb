"""Claude agents as durable, audited background jobs."""

from errands.errors import ApiError, ConfigError, ErrandsError, NoAnswer, ToolError, UnknownOutcome
lazy from errands.client import AsyncClient, Client
lazy from errands.schemas.responses import Run, Step
lazy from errands.toolkit.attachment import Attachment
lazy from errands.toolkit.definitions import Call, Tool, Toolset, tool

__all__ = [
    "ApiError",
    "AsyncClient",
    "Attachment",
    "Call",
    "Client",
    "ConfigError",
    "ErrandsError",
    "NoAnswer",
    "Run",
    "Step",
    "Tool",
    "ToolError",
    "Toolset",
    "UnknownOutcome",
    "tool",
]
