"""Reservations against an agent's daily budget. The run's next append releases its reservation."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from errands.store.database import Database

ReservationResult = Literal["reserved", "delayed", "exhausted"]
"""`delayed`: other reservations leave too little. `exhausted`: settled spend has reached the budget."""


class Reservation(NamedTuple):
    run_id: str
    seq: int
    cost_usd: float


async def reserve_budget(
    database: Database, agent_name: str, budget_usd: float, reservations: Sequence[Reservation]
) -> list[ReservationResult]:
    ids, seqs, costs = zip(*reservations, strict=True)
    query = "SELECT errands.reserve_budget(:agent, :budget, :ids, :seqs, :costs) AS result"
    rows = await database.fetch_rows(query, agent=agent_name, budget=budget_usd, ids=ids, seqs=seqs, costs=costs)
    return [row.result for row in rows]


async def get_spend_today(database: Database, agents: Sequence[str]) -> list[float]:
    """Each agent's settled spend in dollars since midnight UTC."""
    query = """
        SELECT agent, sum(cost_usd) AS cost_usd FROM errands.activity
        WHERE hour >= date_trunc('day', now(), 'UTC') AND agent = ANY (:agents) GROUP BY agent"""
    rows = await database.fetch_rows(query, agents=list(set(agents)))
    costs = {row.agent: round(row.cost_usd, 10) for row in rows}
    return [costs.get(agent, 0.0) for agent in agents]
