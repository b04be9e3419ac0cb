"""The token bucket that implements the scripted model's rate limits."""

import math
import time


class TokenBucket:
    """Its capacity is `rate` for one second. A larger cost is admitted when it is full, and makes `level` negative."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.rate: float | None = None
        self.level = math.inf
        self.refilled_at = 0.0

    def refill(self, rate: float | None) -> None:
        now = time.monotonic()
        self.level = math.inf if rate is None else min(rate, self.level + (now - self.refilled_at) * rate)
        self.rate, self.refilled_at = rate, now

    def wait(self, cost: float) -> float:
        """Return the seconds until a request of this `cost` can be admitted."""
        if self.rate is None:
            return 0
        return max(0, min(cost, self.rate) - self.level) / self.rate if self.rate else 1

    def build_headers(self) -> dict[str, str]:
        if self.rate is None:
            return {}
        reset_time = time.gmtime(math.ceil(time.time() + self.wait(self.rate)))
        return {
            # The API reports limits per minute, even when it enforces them over shorter intervals.
            f"anthropic-ratelimit-{self.name}-limit": str(round(self.rate * 60)),
            f"anthropic-ratelimit-{self.name}-remaining": str(max(0, int(self.level))),
            f"anthropic-ratelimit-{self.name}-reset": time.strftime("%Y-%m-%dT%H:%M:%SZ", reset_time),
        }
