"""The synchronous client: AsyncClient's methods over a blocking transport."""

from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator
from functools import wraps
from typing import Any, Concatenate, Self

from errands.client.operations import AsyncClient
from errands.client.transport import BlockingTransport


class _BlockingAsyncClient(AsyncClient):
    _transport_class = BlockingTransport


def _run_coroutine[R](coroutine: Coroutine[Any, Any, R]) -> R:
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    raise AssertionError("a blocking transport never suspends")


def _wrap_coroutine[**P, R](
    method: Callable[Concatenate[AsyncClient, P], Coroutine[Any, Any, R]],
) -> Callable[Concatenate[Client, P], R]:
    @wraps(method)
    def call_method(client: Client, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return _run_coroutine(method(client._async_client, *args, **kwargs))

    return call_method


def _wrap_generator[**P, R](
    method: Callable[Concatenate[AsyncClient, P], AsyncGenerator[R]],
) -> Callable[Concatenate[Client, P], Iterator[R]]:
    @wraps(method)
    def iterate_items(client: Client, /, *args: P.args, **kwargs: P.kwargs) -> Iterator[R]:
        generator = method(client._async_client, *args, **kwargs)
        try:
            while True:
                yield _run_coroutine(generator.asend(None))
        except StopAsyncIteration:
            return
        finally:
            _run_coroutine(generator.aclose())

    return iterate_items


class Client:
    """The synchronous equivalent of AsyncClient. It is thread-safe."""

    def __init__(self, url: str | None = None, api_key: str | None = None, *, retry_seconds: float = 60) -> None:
        self._async_client = _BlockingAsyncClient(url, api_key, retry_seconds=retry_seconds)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    close = _wrap_coroutine(AsyncClient.close)
    submit = _wrap_coroutine(AsyncClient.submit)
    submit_many = _wrap_coroutine(AsyncClient.submit_many)
    get = _wrap_coroutine(AsyncClient.get)
    wait = _wrap_coroutine(AsyncClient.wait)
    steps = _wrap_coroutine(AsyncClient.steps)
    stream = _wrap_generator(AsyncClient.stream)
    page = _wrap_coroutine(AsyncClient.page)
    runs = _wrap_generator(AsyncClient.runs)
    summary = _wrap_coroutine(AsyncClient.summary)
    dead_letters = _wrap_coroutine(AsyncClient.dead_letters)
    export = _wrap_generator(AsyncClient.export)
    cancel = _wrap_coroutine(AsyncClient.cancel)
    approve = _wrap_coroutine(AsyncClient.approve)
    deny = _wrap_coroutine(AsyncClient.deny)
    redrive = _wrap_coroutine(AsyncClient.redrive)
    resolve_calls = _wrap_coroutine(AsyncClient.resolve_calls)
    redact = _wrap_coroutine(AsyncClient.redact)
    cancel_all = _wrap_coroutine(AsyncClient.cancel_all)
    redrive_all = _wrap_coroutine(AsyncClient.redrive_all)
    status = _wrap_coroutine(AsyncClient.status)
    pause = _wrap_coroutine(AsyncClient.pause)
    resume = _wrap_coroutine(AsyncClient.resume)
    failing_webhooks = _wrap_coroutine(AsyncClient.failing_webhooks)
    retry_webhooks = _wrap_coroutine(AsyncClient.retry_webhooks)
