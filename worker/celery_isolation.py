"""Separating Errands' Celery app from users' apps in the same process. Like the pool, this uses Celery's internals."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

import celery
import kombu
from celery import _state, signals
from celery.loaders.base import BaseLoader

_context_app: ContextVar[celery.Celery | None] = ContextVar("current_celery_app", default=None)


class IsolatedCelery(celery.Celery):  # type: ignore[misc]
    """An app that is never current, and ignores CELERY_* variables, users' tasks and users' signal handlers."""

    def __init__(self, name: str, create_connection: Callable[[], kombu.Connection]) -> None:
        super().__init__(name, loader=_EmptyLoader, set_as_current=False, fixups=[])
        self._create_connection = create_connection
        self.backend_cls = "disabled"  # Unlike the `result_backend` setting, this overrides CELERY_RESULT_BACKEND.
        # Celery copies users' tasks to each app when it is finalized, and later ones to each registered app.
        self.finalized = True
        _state._deregister_app(self)
        for name in signals.__all__:
            signal = getattr(signals, name)
            signal._live_receivers = partial(self._filter_receivers, signal._live_receivers)

    def connection_for_read(self, *_: object, **__: object) -> kombu.Connection:
        """The inherited method prefers CELERY_BROKER_URL and CELERY_BROKER_READ_URL to any setting."""
        return self._create_connection()

    connection_for_write = connection_for_read

    @property
    def pool(self) -> kombu.connection.ConnectionPool:
        """The inherited property also sets `broker_pool_limit` on every pool in the process, including users'."""
        return kombu.pools.connections[self.connection_for_write()]

    def _filter_receivers(self, list_receivers: Callable[[object], list[Any]], sender: object) -> list[Any]:
        """Signals are global, so handlers for users' workers and tasks would otherwise run on Errands' event loop."""
        return [] if getattr(sender, "app", sender) is self else list_receivers(sender)


class _EmptyLoader(BaseLoader):  # type: ignore[misc]
    def read_configuration(self) -> None:
        """The inherited method imports CELERY_CONFIG_MODULE."""


class _SharedCurrentApp:
    """The app that the current call made current, or else the last one created at start, or else the first since."""

    def __init__(self, app: celery.Celery | None) -> None:
        self._latest_app = app

    @property
    def current_app(self) -> celery.Celery | None:
        return _context_app.get() or self._latest_app

    @current_app.setter
    def current_app(self, app: celery.Celery | None) -> None:
        _context_app.set(app)
        if self._latest_app is None or (
            threading.current_thread() is threading.main_thread() and not _is_loop_running()
        ):
            self._latest_app = app


def _is_loop_running() -> bool:
    with suppress(RuntimeError):
        return bool(asyncio.get_running_loop())
    return False


def share_current_app() -> None:
    """Celery's current app is thread-local, so `@shared_task` in a tool's thread would use the default broker."""
    _state._tls = _SharedCurrentApp(_state._tls.current_app)
