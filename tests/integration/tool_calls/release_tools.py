"""Tools whose definitions depend on the RELEASE variable."""

import os
from contextlib import asynccontextmanager

from errands import Toolset, tool

IS_OLD_RELEASE = os.environ["RELEASE"] == "old"
APPROVAL_LIMIT = 100 if IS_OLD_RELEASE else 1_000


def transfer(amount: int) -> str:
    return "done"


class ReleaseToolset(Toolset):
    @asynccontextmanager
    async def open(self):
        yield [
            tool(transfer, name="approval_removed", approval=IS_OLD_RELEASE),
            tool(transfer, name="approval_added", approval=not IS_OLD_RELEASE),
            tool(transfer, name="limit_raised", approval=lambda input: input["amount"] > APPROVAL_LIMIT),
            tool(transfer, name="removed" if IS_OLD_RELEASE else "added", approval=IS_OLD_RELEASE),
        ]
