"""Submit a support request, approve or deny its refunds in the terminal, and print the typed result."""

import sys
from typing import Literal

from pydantic import BaseModel, Field, NonNegativeInt

from errands import Client, NoAnswer


class Resolution(BaseModel):
    order: str
    decision: Literal["refunded", "declined", "answered", "escalated"]
    refunded_cents: NonNegativeInt
    reply: str = Field(description="What to tell the customer.")


def resolve(client: Client, request: str) -> Resolution:
    run = client.submit(request, agent="support", output_schema=Resolution)
    while True:
        try:
            return Resolution.model_validate(client.wait(run).output)
        except NoAnswer as error:
            if error.run.state != "waiting":
                raise
            for call in error.run.pending_approvals:
                send_decision = (
                    client.approve if input(f"Approve {call.tool} {call.input}? [y/N] ") == "y" else client.deny
                )
                send_decision(run, call.tool_use_id)


if __name__ == "__main__":
    with Client() as client:
        print(repr(resolve(client, " ".join(sys.argv[1:]))))
