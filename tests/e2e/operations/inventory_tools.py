import os

from errands import tool


@tool(idempotent=True, retries=0)
async def get_stock(item: str) -> int:
    """Return the quantity in stock."""
    return {"nails": 5}[item]


@tool(approval=lambda input: input["item"] == "gold")
def ship_item(item: str) -> str:
    """Ship an item."""
    with open(os.environ["SHIPMENTS"], "a") as file:
        print(item, file=file)
    return "shipped"
