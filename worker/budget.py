"""Reserving the estimated cost of each model request against its agent's `daily_budget_usd`."""

import asyncio
from collections import deque
from collections.abc import Callable
from functools import partial
from statistics import fmean
from typing import Any

from errands.batching import Batcher
from errands.domain.pricing import ModelSpec
from errands.store.budgets import Reservation, ReservationResult, reserve_budget
from errands.store.database import Database, retry_while_unavailable

_BYTES_PER_TOKEN = 4
_INITIAL_COST_USD = 0.25
_POLL_SECONDS = 0.05


class DailyBudget:
    """One agent's budget, as one worker uses it. The totals are in Postgres, so they hold over all workers."""

    def __init__(self, database: Database, agent_name: str, budget_usd: float) -> None:
        self._reserve: Batcher[Reservation, ReservationResult] = Batcher(
            partial(retry_while_unavailable, reserve_budget, database, agent_name, budget_usd)
        )
        self._recent_usages: deque[dict[str, Any]] = deque(maxlen=20)
        self._delayed_runs = asyncio.Lock()

    def record_usage(self, usage: dict[str, Any]) -> None:
        self._recent_usages.append(usage)

    def estimate_cost(self, model: ModelSpec, request_bytes: int, max_tokens: int) -> float:
        """The floor on output tokens bounds the overshoot when long replies suddenly follow short ones."""
        usages = self._recent_usages
        output_tokens = max(max((usage["output_tokens"] for usage in usages), default=max_tokens), max_tokens // 8)
        estimate = model.price_usage(
            {"input_tokens": request_bytes // _BYTES_PER_TOKEN, "output_tokens": output_tokens}
        )
        # Server tools and files by URL add costs that the request's size does not show.
        recent_cost_usd = fmean(usage["cost_usd"] for usage in usages) if usages else _INITIAL_COST_USD
        return float(max(estimate["cost_usd"], recent_cost_usd))

    async def try_reserve(self, reservation: Reservation) -> ReservationResult:
        return "delayed" if self._delayed_runs.locked() else await self._reserve(reservation)

    async def wait_to_reserve(self, build_reservation: Callable[[], Reservation]) -> ReservationResult:
        """In arrival order. Only the first delayed run polls Postgres."""
        async with self._delayed_runs:
            while (result := await self._reserve(build_reservation())) == "delayed":
                await asyncio.sleep(_POLL_SECONDS)
            return result
