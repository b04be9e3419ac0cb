"""When a run retries after a transient error or a worker crash, and how long it waits first."""

import random
from typing import Literal

from errands.domain.run_state import RunState

MAX_ISOLATED_CRASHES = 3
_MAX_MALFORMED_RETRIES = 2
_MAX_RATE_LIMITED_SECONDS = 86_400
_OUTAGE_CAUSES = ("overloaded", "server", "connection")
_MAX_IN_PROCESS_DELAY_SECONDS = 5
_MAX_IN_PROCESS_RETRIES = 3
# Two crashes are common in a bad deploy.
_SUSPECT_CRASHES_IN_CALL = 3
# A run that only waits for the model seldom causes a crash, so it outlasts one crash loop before it is a suspect.
_SUSPECT_CRASHES = _SUSPECT_CRASHES_IN_CALL + MAX_ISOLATED_CRASHES + 1


def find_exhaustion_reason(
    state: RunState, cause: str, outage_seconds: float
) -> Literal["invalid_output", "model_unavailable"] | None:
    """The dead letter's reason, if a model request that failed with this transient `cause` must not be retried."""
    if cause == "malformed" and state.retry_counts[cause] >= _MAX_MALFORMED_RETRIES:
        return "invalid_output"
    if cause == "rate_limit":
        return "model_unavailable" if state.retry_seconds[cause] >= _MAX_RATE_LIMITED_SECONDS else None
    return "model_unavailable" if sum(state.retry_seconds[name] for name in _OUTAGE_CAUSES) >= outage_seconds else None


def compute_request_delay(state: RunState, cause: str, retry_after: float | None) -> float:
    if retry_after is None:
        return _compute_backoff(state.retry_counts[cause] + (cause in ("overloaded", "rate_limit")))
    return round(retry_after + random.uniform(0.02, 0.2), 3)


def compute_toolset_delay(state: RunState) -> float:
    return max(_compute_backoff(state.retry_counts["tools"] + 2), 1)


def compute_call_delay(failure_count: int) -> float:
    return min(0.1 * 2.0 ** min(failure_count, 10), 10)


def should_requeue(state: RunState, cause: str, delay: float) -> bool:
    """Whether the run waits in the queue instead of in the worker. `state` must include the retry."""
    return delay > _MAX_IN_PROCESS_DELAY_SECONDS or state.retry_counts[cause] > _MAX_IN_PROCESS_RETRIES


def is_crash_suspect(state: RunState) -> bool:
    """A worker executes one suspect at a time, so that a further crash is attributed to it."""
    return state.crash_count >= (_SUSPECT_CRASHES_IN_CALL if state.open_calls else _SUSPECT_CRASHES)


def _compute_backoff(retry_count: int) -> float:
    return round(min(0.5 * 2.0 ** min(retry_count, 10), 30) * random.uniform(0.5, 1), 3)
