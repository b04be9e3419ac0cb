"""Retrying a write that skipped a locked run. Waiting for the lock would occupy a connection that other runs need."""

from collections.abc import Awaitable, Callable
from typing import NoReturn

from tenacity import AsyncRetrying, retry_if_result, stop_after_delay, stop_never, wait_exponential

from errands.errors import Unavailable

LOCK_TIMEOUT_SECONDS = 10


class RunLockedError(Unavailable):
    code = "run_locked"


async def retry_while_locked(run_id: str, write: Callable[[], Awaitable[object]], timeout: float | None) -> None:
    """Call `write` until it returns a false value, which means that it was not skipped."""

    def raise_timeout(_: object) -> NoReturn:
        raise RunLockedError(f"run {run_id} is locked by another transaction")

    stop = stop_never if timeout is None else stop_after_delay(timeout)
    await AsyncRetrying(
        retry=retry_if_result(bool), wait=wait_exponential(0.01, max=0.5), stop=stop, retry_error_callback=raise_timeout
    )(write)
