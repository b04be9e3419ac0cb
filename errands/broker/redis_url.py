"""Parsing ERRANDS_REDIS_URL into the redis-py connection arguments that every Redis client of Errands uses."""

import math
import os
import re
from typing import Any
from urllib.parse import parse_qs, urlsplit

from redis.connection import parse_url

from errands.domain.validation import suggest_name
from errands.errors import ConfigError

_DEFAULTS = {"host": "localhost", "port": 6379, "db": 0, "socket_timeout": 2, "socket_connect_timeout": 2}
_CONNECTION_PARAMETERS = {
    "client_name",
    "db",
    "health_check_interval",
    "lib_name",
    "lib_version",
    "password",
    "protocol",
    "socket_connect_timeout",
    "socket_keepalive",
    "socket_read_size",
    "socket_timeout",
    "username",
}
_TLS_PATH_PARAMETERS = {"ssl_ca_certs", "ssl_ca_path", "ssl_certfile", "ssl_keyfile"}
_TLS_PARAMETERS = _TLS_PATH_PARAMETERS | {
    "ssl_ca_data",
    "ssl_cert_reqs",
    "ssl_check_hostname",
    "ssl_ciphers",
    "ssl_exclude_verify_flags",
    "ssl_include_verify_flags",
    "ssl_min_version",
    "ssl_password",
}
_IGNORED_PARAMETERS = {
    "decode_responses",
    "encoding",
    "encoding_errors",
    "legacy_responses",
    "max_connections",
    "retry_on_error",
    "retry_on_timeout",
    "timeout",
}
"""Valid in a URL shared with another application, but Errands depends on its own decoding, pool size and retries."""
_KNOWN_PARAMETERS = _CONNECTION_PARAMETERS | _TLS_PARAMETERS | _IGNORED_PARAMETERS


def parse_redis_url(url: str) -> dict[str, Any]:
    """Keyword arguments for redis-py's connection classes, and `ssl`, which says which of those classes to use."""
    if not url.startswith(("redis://", "rediss://")):
        raise ConfigError("ERRANDS_REDIS_URL must start with redis:// or rediss://")
    try:
        _validate_syntax(url)
        options: dict[str, Any] = _DEFAULTS | parse_url(url)  # type: ignore[no-untyped-call]
        options["ssl"] = options.pop("connection_class", None) is not None
        if "ssl_cert_reqs" in options:  # Celery's documentation writes CERT_REQUIRED, which redis-py rejects.
            options["ssl_cert_reqs"] = options["ssl_cert_reqs"].lower().removeprefix("cert_")
        _validate_values(options)
    except ValueError as error:
        raise ConfigError(f"ERRANDS_REDIS_URL: {error}") from None
    return {name: value for name, value in options.items() if name not in _IGNORED_PARAMETERS}


def _validate_syntax(url: str) -> None:
    try:
        parts = urlsplit(url)
        _ = parts.port
    except ValueError:  # Its message may quote a part of the password.
        raise ValueError("the host or port is invalid; percent-encode any / ? # [ ] in the password") from None
    if not re.fullmatch(r"/?\d*/?", parts.path):  # redis-py would silently select database 0.
        raise ValueError("the path must be a database number, such as /0")
    for name in parse_qs(parts.query, keep_blank_values=True):
        if name not in _KNOWN_PARAMETERS:
            raise ValueError(f"unknown parameter {name!r}; {suggest_name(name, _KNOWN_PARAMETERS)}")
        if name in _TLS_PARAMETERS and parts.scheme != "rediss":
            raise ValueError(f"{name} requires the scheme rediss://")


def _validate_values(options: dict[str, Any]) -> None:
    for name, value in options.items():
        if name == "ssl_cert_reqs" and value not in ("required", "optional", "none"):
            raise ValueError(f"ssl_cert_reqs must be required, optional or none, not {value!r}")
        if name == "protocol" and value not in (2, 3):
            raise ValueError(f"protocol must be 2 or 3, not {value}")
        if name == "db" and value < 0:
            raise ValueError(f"db must be at least 0, not {value}")
        if name in ("socket_timeout", "socket_connect_timeout", "socket_read_size") and not 0 < value < math.inf:
            raise ValueError(f"{name} must be a finite number above 0, not {value}")
        if name in _TLS_PATH_PARAMETERS and not os.path.exists(value):
            raise ValueError(f"{name} is {value!r}, which does not exist")
