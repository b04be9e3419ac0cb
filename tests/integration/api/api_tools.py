from errands import UnknownOutcome, tool


@tool(approval=True)
def refund_order() -> str:
    """Refund the order."""
    return "refunded"


@tool
def wire_money() -> str:
    """Wire the money."""
    raise UnknownOutcome("the bank closed the connection")


@tool(idempotent=True)
def increment_number(number: int) -> int:
    """Add 1 to the number."""
    return number + 1
