"""An adaptive limit on this worker's request rate to a model. It adapts to 429s, so workers need no coordination."""

import asyncio
import heapq
import itertools
import time

# In requests per second. A finite initial rate lets the first 429 arrive before a whole backlog is sent.
_INITIAL_RATE = 50.0
_UNTHROTTLED_RATE = 1500.0
_MIN_RATE = 0.2
_BURST_SECONDS = 0.02  # How far requests may run ahead of the rate.
_MAX_REJECTION_STREAK = 15


class RateLimiter:
    """Each rejection reduces the rate by 5%. Accepted requests increase it, faster as their streak grows."""

    def __init__(self) -> None:
        self.rate = _INITIAL_RATE
        self._is_ramping_up = True  # Until a rejection, the rate grows fiftyfold in a second of use.
        self._streak = 0  # Consecutive acceptances if positive, rejections if negative.
        self._next_send_at = 0.0
        self._waiters: list[tuple[tuple[float, ...], int, asyncio.Future[None]]] = []
        self._arrival_counter = itertools.count()
        self._timer: asyncio.TimerHandle | None = None

    def try_acquire(self) -> bool:
        """Whether a request may be sent now."""
        return not self._waiters and self._consume_token()

    async def acquire(self, *sort_key: float) -> None:
        """Wait until a request may be sent. The lowest `sort_key` is served first."""
        future = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiters, (sort_key, next(self._arrival_counter), future))
        if not self._timer:
            self._wake_waiters()
        await future

    def release_unused(self) -> None:
        """Return the token of a request that will not be sent."""
        self._next_send_at -= 1 / self.rate
        if self._timer:
            self._timer.cancel()
            self._wake_waiters()

    def record_acceptance(self) -> None:
        self._streak = max(self._streak, 0) + 1
        # If the increase were larger at a higher rate, the faster worker would starve the slower.
        self.rate += min(min(0.006 * self.rate, 0.08) + 10 * (self._streak / 100) ** 3, 1)

    def record_rejection(self, rate_when_sent: float, retry_after: float) -> None:
        if rate_when_sent > 2 * self.rate:
            return  # The rate has already been reduced since then.
        self._streak = min(self._streak, 0) - 1
        if self.rate >= _UNTHROTTLED_RATE or self._is_ramping_up:
            self.rate, self._is_ramping_up = _INITIAL_RATE, False
        elif self._streak > -_MAX_REJECTION_STREAK:
            self.rate = max(self.rate * 0.95, _MIN_RATE)
        else:  # Every request is rejected at any rate, so keep the rate and only probe periodically.
            self._next_send_at = time.monotonic() + min(retry_after, 5)

    def _consume_token(self) -> bool:
        now = time.monotonic()
        if now < self._next_send_at - _BURST_SECONDS:
            return False
        if (
            self._next_send_at and (idle_seconds := now - self._next_send_at) > 1
        ):  # The learned rate is stale after idling.
            self.rate = min(self.rate * idle_seconds, _INITIAL_RATE)
            self._is_ramping_up = self.rate == _INITIAL_RATE
        if self._is_ramping_up:  # Do not wait for acceptances, which may arrive much later than rejections.
            self.rate += 4
        self._next_send_at = max(self._next_send_at, now) + 1 / self.rate
        return True

    def _wake_waiters(self) -> None:
        self._timer = None
        while self._waiters:
            future = self._waiters[0][-1]
            if not future.done():
                if not self._consume_token():
                    delay = self._next_send_at - _BURST_SECONDS / 2 - time.monotonic()
                    self._timer = asyncio.get_running_loop().call_later(delay, self._wake_waiters)
                    return
                future.set_result(None)
            heapq.heappop(self._waiters)
