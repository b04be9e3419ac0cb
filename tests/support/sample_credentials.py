"""`credentials` functions for the tests of the `http` and `mcp` tools."""

import asyncio

from errands import Call


def get_token(call: Call) -> dict[str, str]:
    return {"token": f"token-of-{call.tenant}"}


def get_tenant_as_value(call: Call) -> dict[str, str | None]:
    """Lets a test choose a credential's value through the tenant."""
    return {"value": call.tenant}


def get_required_token(call: Call) -> dict[str, str]:
    return {"token": {"acme": "Bearer acme-token"}[call.tenant]}


async def wait_forever(call: Call) -> None:
    await asyncio.Future()
