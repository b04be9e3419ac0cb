"""The tools and the model script of the runs in first.sql. The stored trails fix the tools' names and descriptions."""

from errands import tool
from errands.testing import Reply, call, thinking


@tool(idempotent=True)
async def weigh(parcel: str) -> str:
    """Weigh a parcel."""
    return "2 kg"


@tool(approval=True)
async def send(parcel: str) -> str:
    """Send a parcel."""
    return "sent"


def reply_to_goal(request):
    """A goal is a tool name followed by its `parcel` argument. The answer is the tool's result."""
    if request.turn:
        return request.results[0]["content"]
    name, parcel = request.goal.split(" ", 1)
    return Reply(thinking("One call will do."), call(name, {"parcel": parcel}, f"toolu_{name}"))
