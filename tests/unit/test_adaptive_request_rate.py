"""The request rate that a worker's rate limiter learns from rejections."""

import asyncio

import pytest

from errands.providers.rate_limiter import RateLimiter
from support.rate_limit_simulation import (
    build_sliding_window,
    build_token_bucket,
    run_with_virtual_clock,
    simulate_traffic,
)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("build_limit", [build_token_bucket, build_sliding_window])
@pytest.mark.parametrize(("worker_count", "latency"), [(2, 0.02), (2, 0.1), (1, 0.02)])
def test_backlog_reaches_the_rate_limit_with_few_rejections(build_limit, worker_count, latency, seed):
    traffic = simulate_traffic(build_limit(50), 2000, worker_count, latency=latency, seed=seed)
    assert len(traffic.admitted) == 2000
    assert traffic.get_rate() >= 0.9 * 50
    assert traffic.rejected_fraction < 0.15


def test_rate_follows_a_raised_limit():
    low, high = build_token_bucket(20), build_token_bucket(100)
    traffic = simulate_traffic(lambda now: low(now) if now < 20 else high(now), 4000)
    assert traffic.get_rate(35, 45) >= 90


def test_outage_sends_few_requests_and_preserves_the_rate():
    limit = build_token_bucket(50)
    traffic = simulate_traffic(lambda now: not 10 < now < 70 and limit(now), 2000)
    assert sum(15 < timestamp < 70 for timestamp in traffic.rejected) < 3 * 55
    assert traffic.get_rate(80, 90) >= 45


def test_waiters_are_served_in_order_and_cancelled_waiters_are_skipped():
    async def serve_waiters():
        limiter, served = RateLimiter(), []
        while limiter.try_acquire():
            pass

        async def acquire(*order):
            await limiter.acquire(*order)
            served.append(order)

        tasks = [asyncio.create_task(acquire(*order)) for order in [(9, 0), (6, 1), (0, 0), (6, 0), (3, 1)]]
        await asyncio.sleep(0)
        tasks.pop(2).cancel()
        await asyncio.gather(*tasks)
        return served

    assert run_with_virtual_clock(serve_waiters()) == [(3, 1), (6, 0), (6, 1), (9, 0)]
