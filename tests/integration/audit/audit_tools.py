from errands import tool


@tool(idempotent=True, retries=0)
async def get_balance(account: str) -> str:
    """Return the balance of an account."""
    if account.startswith("closed"):
        raise LookupError(f"{account} does not exist")
    return f"{account} holds 5"


@tool(approval=True)
async def send_payment(account: str) -> str:
    """Pay into an account."""
    return f"paid {account}"
