"""Simulates workers' rate limiters against a provider's limit, on a virtual clock."""

import asyncio
import random
import selectors
from collections import deque
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest.mock import patch

from errands.providers import rate_limiter
from errands.providers.rate_limiter import RateLimiter


class _VirtualClockSelector(selectors.SelectSelector):
    now = 1000.0

    def select(self, timeout=None):
        self.now += timeout
        return []


def run_with_virtual_clock(coroutine):
    """Run a coroutine, with the rate limiters on the event loop's virtual clock."""
    clock = _VirtualClockSelector()
    loop = asyncio.SelectorEventLoop(clock)
    loop.time = lambda: clock.now
    with (
        patch.object(rate_limiter, "time", SimpleNamespace(monotonic=loop.time)),
        asyncio.Runner(loop_factory=lambda: loop) as runner,
    ):
        return runner.run(coroutine)


def build_token_bucket(per_second, burst_seconds=1.0):
    """A token bucket whose capacity is `burst_seconds` of `per_second`."""
    token_count, last_refill = max(per_second * burst_seconds, 1), 0

    def try_admit(now):
        nonlocal token_count, last_refill
        token_count, last_refill = (
            min(token_count + (now - last_refill) * per_second, max(per_second * burst_seconds, 1)),
            now,
        )
        token_count -= (admitted := token_count >= 1)
        return admitted

    return try_admit


def build_sliding_window(per_second):
    """A limit of `per_second` requests in any one-second window."""
    recent_times = deque([-1.0] * per_second, per_second)

    def try_admit(now):
        if admitted := recent_times[0] <= now - 1:
            recent_times.append(now)
        return admitted

    return try_admit


@dataclass
class Traffic:
    """Request times, in seconds since the start."""

    admitted: list = field(default_factory=list)
    rejected: list = field(default_factory=list)

    @property
    def rejected_fraction(self):
        return len(self.rejected) / (len(self.rejected) + len(self.admitted))

    def get_rate(self, start=0, end=None):
        end = end or self.admitted[-1]
        return sum(start <= timestamp <= end for timestamp in self.admitted) / (end - start)


def simulate_traffic(try_admit, request_count, worker_count=2, slot_count=200, latency=0.02, seed=0):
    """Each slot sends requests until the backlog is empty, and sleeps for a second after a rejection."""
    traffic, backlog, rng = Traffic(), iter(range(request_count)), random.Random(seed)

    async def run_slot(limiter, clock, start):
        for request_index in backlog:
            while True:
                if not limiter.try_acquire():
                    await limiter.acquire(request_index)
                rate = limiter.rate
                await asyncio.sleep(latency * rng.uniform(0.4, 0.6))
                admitted = try_admit(now := clock() - start)
                (traffic.admitted if admitted else traffic.rejected).append(now)
                await asyncio.sleep(latency / 2)
                if admitted:
                    limiter.record_acceptance()
                    break
                limiter.record_rejection(rate, 1)
                await asyncio.sleep(rng.uniform(1, 1.2))
            await asyncio.sleep(0.2)

    async def run_all_slots():
        clock, limiters = asyncio.get_running_loop().time, [RateLimiter() for _ in range(worker_count)]
        await asyncio.gather(*(run_slot(limiter, clock, clock()) for _ in range(slot_count) for limiter in limiters))

    run_with_virtual_clock(run_all_slots())
    return traffic
