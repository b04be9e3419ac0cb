"""Django's handling of the current thread's database connections around a request. Never imports Django itself."""

import sys
from collections.abc import Callable
from typing import Any

import structlog

log = structlog.get_logger()


def is_django_loaded() -> bool:
    """False also while another thread is still importing `django.db`."""
    return hasattr(sys.modules.get("django.db"), "close_old_connections")


def prepare_connections() -> None:
    """The equivalent of Django's `request_started` handlers."""
    _apply_to_connections(_prepare_connection)


def close_obsolete_connections() -> None:
    """The equivalent of Django's `request_finished` handler: applies CONN_MAX_AGE and closes unusable connections."""
    _apply_to_connections(lambda connection: connection.close_if_unusable_or_obsolete())


def close_all_connections() -> None:
    _apply_to_connections(lambda connection: connection.close())


def _prepare_connection(connection: Any) -> None:
    connection.queries_log.clear()
    connection.close_if_unusable_or_obsolete()
    # As with CONN_HEALTH_CHECKS. Otherwise a database restart would fail one call per persistent connection.
    connection.health_check_enabled = True


def _apply_to_connections(action: Callable[[Any], None]) -> None:
    """Log errors instead of raising them, because they do not change the outcome of a call."""
    try:
        if not is_django_loaded() or not sys.modules["django.conf"].settings.configured:
            return
        connections = sys.modules["django.db"].connections.all(initialized_only=True)
    except Exception:
        log.exception("cannot list Django's database connections")
        return
    for connection in connections:
        try:
            action(connection)
        except Exception:
            log.exception("cannot clean up a Django database connection", alias=connection.alias)
