"""The tools of the agents in errands.toml."""

import asyncio
from pathlib import Path

from errands import Attachment, UnknownOutcome, tool
from support.sample_media import build_noise_png


@tool(idempotent=True)
async def echo_text(text: str, times: int = 1) -> str:
    """Return `text`, repeated."""
    return text * times


@tool(idempotent=True)
async def wait_for_file(path: str) -> str:
    """Block until `path` exists."""
    while not Path(path).exists():
        await asyncio.sleep(0.02)
    return "released"


@tool(idempotent=True)
async def get_image() -> Attachment:
    """Return a large image."""
    return Attachment(build_noise_png(400, 400))


@tool(approval=True)
async def refund_order(order: str) -> str:
    """Refund an order."""
    return "refunded"


@tool
async def send_message(text: str) -> str:
    """Always end with an unknown outcome."""
    raise UnknownOutcome("the connection was lost")
