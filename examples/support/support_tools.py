import sqlite3
from contextlib import closing
from pathlib import Path

from pydantic import PositiveInt

from errands import Call, ToolError, tool


@tool(approval=True)
def refund(order: str, cents: PositiveInt, call: Call) -> str:
    """Pay money back for an order. A person approves each refund first.

    Args:
        order: The order's id, such as A-1001.
        cents: How much to pay back.
    """
    create_refund(order, cents, call.idempotency_key)
    return f"Refunded {cents} cents of order {order}."


def create_refund(order: str, cents: int, idempotency_key: str) -> None:
    """Simulate a payment provider, which deduplicates requests by `idempotency_key`."""
    with closing(sqlite3.connect(Path(__file__).with_name("shop.db"))) as connection, connection:
        connection.execute("INSERT OR IGNORE INTO refunds VALUES (?, ?, ?)", (idempotency_key, order, cents))
        query = "SELECT total_cents - sum(cents) FROM orders JOIN refunds ON order_id = id WHERE id = ?"
        [remaining_cents] = connection.execute(query, (order,)).fetchone()
        if remaining_cents is None:
            raise ToolError(f"There is no order {order}.")
        if remaining_cents < 0:
            raise ToolError(f"Only {remaining_cents + cents} cents of order {order} are left to refund.")
