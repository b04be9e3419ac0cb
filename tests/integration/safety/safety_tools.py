"""Sample tools for the safety tests. Those with a side effect record each attempt in the run's call log."""

import socket
import time

import pandas

from errands import Attachment, Call, ToolError, UnknownOutcome, tool
from support.call_log import get_gate, record_attempt
from support.sample_media import build_pdf, build_png


@tool
def charge(failure: str, call: Call, cents: int = 100) -> str:
    """Fails as `failure` specifies until the gate is open."""
    record_attempt(call, "charge")
    if get_gate(call).is_open:
        return "charged"
    if failure == "read timeout":
        client, _server = socket.socketpair()
        client.settimeout(0.01)
        try:
            client.recv(1)
        except OSError as error:
            raise RuntimeError("the payment failed") from error
    if failure == "hang":
        time.sleep(60)
    errors = {"refused": ConnectionRefusedError(), "bug": KeyError("id"), "unknown": UnknownOutcome("no response")}
    raise errors.get(failure, ToolError("The card was declined."))


charge_with_key = tool(charge.function, name="charge_with_key", idempotent=True, timeout=1)


@tool(approval=True)
def refund(order: str) -> str:
    return f"refunded {order}"


@tool(idempotent=True)
def get_screenshot(width: int, height: int) -> bytes:
    return build_png(width, height)


@tool(idempotent=True)
def get_pdfs(count: int = 1, megabytes: int = 0, page_count: int = 1, password: str = "", length: int = 0) -> list:
    data = build_pdf(page_count, megabytes * 10**6, password)
    return ["The documents:", *[Attachment(data[: length or None])] * count]


@tool(idempotent=True)
def get_table() -> pandas.DataFrame:
    return pandas.DataFrame({"id": range(100), "note": "x" * 80, "ratio": 1 / 3})


@tool(
    approval=lambda input: input["filter[status]"] == "deleted",
    input_schema={"anyOf": [{"properties": {"filter[status]": {"type": "string"}}, "required": ["filter[status]"]}]},
)
def list_orders(input: dict) -> dict:
    return input
