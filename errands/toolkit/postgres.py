"""Connecting to Postgres by URL, for the store and the `sql` tool.

asyncpg implements a subset of libpq's URL parameters and sends the others to the server, which rejects them.
"""

import configparser
import difflib
import functools
import os
import random
import re
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, unquote_plus, urlencode

import asyncpg
import structlog

from errands.errors import ConfigError

log = structlog.get_logger()
type Parameters = dict[str, str]

# Unlike `urlsplit`, this accepts several hosts, and an unescaped `@`, `?` or `#` in the credentials.
_URL = re.compile(
    r"(?:jdbc:)?postgres(?:ql)?(?:\+\w+)?://(?:(?P<credentials>[^/?]*|[^/?@:]*:[^/@]*)@)?"
    r"(?P<hosts>[^/?]*)(?:/(?P<dbname>[^?]*))?(?:\?(?P<query>.*))?"
)
# The names that JDBC, Prisma and SQLAlchemy's drivers use.
_PARAMETER_ALIASES = {
    "ApplicationName": "application_name",
    "channelBinding": "channel_binding",
    "connectTimeout": "connect_timeout",
    "currentSchema": "search_path",
    "database": "dbname",
    "targetServerType": "target_session_attrs",
    "unix_sock": "host",
}
_SSL_MODES = ("disable", "allow", "prefer", "require", "verify-ca", "verify-full")
_SSL_MODE_ALIASES = {"true": "require", "1": "require", "no-verify": "require", "false": "disable", "0": "disable"}
_TLS_VERSIONS = ("TLSv1", "TLSv1.1", "TLSv1.2", "TLSv1.3")
_TCP_OPTIONS = {
    "keepalives_idle": "TCP_KEEPIDLE" if hasattr(socket, "TCP_KEEPIDLE") else "TCP_KEEPALIVE",
    "keepalives_interval": "TCP_KEEPINTVL",
    "keepalives_count": "TCP_KEEPCNT",
    "tcp_user_timeout": "TCP_USER_TIMEOUT",
}
_INTEGER_PARAMETERS = {"connect_timeout", "keepalives", *_TCP_OPTIONS}
# A value that asyncpg cannot enforce, such as gssencmode=require, is omitted so that it is an error.
_PARAMETER_CHOICES = {
    "channel_binding": ("disable", "prefer", "require"),
    "gssencmode": ("disable", "prefer"),
    "load_balance_hosts": ("disable", "random"),
    "min_protocol_version": ("3.0",),
    "pgbouncer": ("true", "false"),
    "replication": ("false", "off", "no", "0"),
    "ssl_max_protocol_version": _TLS_VERSIONS,
    "ssl_min_protocol_version": _TLS_VERSIONS,
    "sslaccept": ("strict", "accept_invalid_certs"),
    "sslcertmode": ("allow", "disable"),
    "sslfactory": ("org.postgresql.ssl.NonValidatingFactory",),
    "sslmode": _SSL_MODES,
    "sslnegotiation": ("postgres", "direct"),
    "target_session_attrs": ("any", "primary", "standby", "prefer-standby", "read-write", "read-only"),
}
_PASSED_TO_ASYNCPG = {
    *("dbname", "user", "password", "passfile", "krbsrvname", "gsslib", "sslmode", "sslnegotiation"),
    *("sslcert", "sslkey", "sslpassword", "ssl_min_protocol_version", "ssl_max_protocol_version"),
}
_SERVER_SETTINGS = {
    *("application_name", "options", "search_path", "timezone", "TimeZone", "default_transaction_read_only"),
    *("statement_timeout", "lock_timeout", "idle_in_transaction_session_timeout"),
}
# Tuning for other clients, and providers' markers. None of them affects authentication or encryption.
_IGNORED_PARAMETERS = {
    *("client_encoding", "gssdelegation", "max_protocol_version", "sslcompression", "sslsni"),
    *("connection_limit", "pool_timeout", "socket_timeout", "statement_cache_size", "max_connection_lifetime"),
    *("max_idle_connection_lifetime", "prepared_statement_cache_size", "supa", "workaround", "uselibpqcompat"),
    *("loginTimeout", "socketTimeout", "tcpKeepAlive", "prepareThreshold", "reWriteBatchedInserts"),
    *("pool", "pool_max_conns", "pool_min_conns", "reconnect", "serverVersion"),
}
_UNSUPPORTED_PARAMETERS = {
    *("require_auth", "requirepeer", "scram_client_key", "scram_server_key", "sslidentity"),
    *("oauth_issuer", "oauth_client_id", "oauth_client_secret", "oauth_scope"),
}
_SUPPORTED_PARAMETERS = {
    *("host", "hostaddr", "port", "service", "schema", "fallback_application_name"),
    *("ssl", "requiressl", "sslrootcert", "sslcrl", "sslcrldir", "sslkeylogfile"),
}.union(
    _PARAMETER_ALIASES,
    _INTEGER_PARAMETERS,
    _PARAMETER_CHOICES,
    _PASSED_TO_ASYNCPG,
    _SERVER_SETTINGS,
    _IGNORED_PARAMETERS,
)
# asyncpg reads the other PG* variables itself.
_READ_FROM_ENVIRONMENT = (
    *("channel_binding", "sslmode", "sslrootcert", "sslcert", "sslkey", "sslcrl", "sslcrldir"),
    *("ssl_min_protocol_version", "ssl_max_protocol_version"),
)
# asyncpg has no exception class for the first. PgBouncer reports the others with the SQLSTATE of its transient errors.
_PERMANENT_ERROR = re.compile(
    r"rejected SSL upgrade|unsupported startup parameter|authentication failed|no such (database|user)|SSL required"
)


class _Host(NamedTuple):
    name: str
    address: str
    port: int | None


class _Connection(asyncpg.Connection):  # type: ignore[misc]
    def __init__(self, protocol: Any, transport: Any, *arguments: Any) -> None:
        super().__init__(protocol, transport, *arguments)
        self.socket = transport.get_extra_info("socket")


class _SslContext(ssl.SSLContext):
    """Verifies the certificate against `host` when the connection is made to `hostaddr`."""

    host_name = ""

    def wrap_bio(  # type: ignore[override]
        self, incoming: ssl.MemoryBIO, outgoing: ssl.MemoryBIO, *, server_hostname: str, **options: Any
    ) -> ssl.SSLObject:
        return super().wrap_bio(incoming, outgoing, server_hostname=self.host_name or server_hostname, **options)


async def connect_to_postgres(url: str, *, apply_schema: bool = True, **options: Any) -> asyncpg.Connection:
    """Connect to the first suitable host of `url`. Behind a pooler, the connection uses no named prepared statement.

    Args:
        apply_schema: Whether the URL's `schema` sets `search_path`, which a pooler may reject.
        options: Keyword arguments of `asyncpg.connect`, except `connection_class`. `timeout` applies to each host,
            and the URL's `connect_timeout` overrides it.

    Raises:
        ConfigError: The URL is invalid, or TLS cannot be established as it specifies.
    """
    parameters = _parse_url(url)
    hosts = _list_hosts(parameters)
    settings = _get_server_settings(parameters, apply_schema) | (options.get("server_settings") or {})
    timeout = int(parameters.get("connect_timeout", 0)) or options.get("timeout", 60)
    options |= {"server_settings": settings, "timeout": timeout, "connection_class": _Connection}
    if parameters.get("pgbouncer") == "true":
        options["statement_cache_size"] = 0
    target = parameters.get("target_session_attrs")
    errors: list[Exception] = []
    for attributes, host in product(["standby", "any"] if target == "prefer-standby" else [target], hosts):
        try:
            return await _connect_to_host(host, parameters, {"target_session_attrs": attributes} | options)
        except (OSError, ValueError, asyncpg.PostgresError, asyncpg.TargetServerAttributeNotMatched) as error:
            # In TLS 1.3 the server rejects a client certificate after the handshake, as a lost connection.
            cause = error.__cause__ if isinstance(error, asyncpg.ConnectionDoesNotExistError) else error
            if _is_config_error(cause):
                errors.insert(0, ConfigError(str(cause)))
            elif isinstance(error, OSError | asyncpg.CannotConnectNowError):
                errors.append(error)
            elif not isinstance(error, asyncpg.TargetServerAttributeNotMatched):
                raise
    raise errors[0] if errors else ConfigError(f"no host satisfies target_session_attrs={attributes}")


async def _connect_to_host(host: _Host, parameters: Parameters, options: dict[str, Any]) -> asyncpg.Connection:
    dsn = "postgresql://?" + urlencode({name: parameters[name] for name in _PASSED_TO_ASYNCPG & parameters.keys()})
    context = None if host.address.startswith("/") else _create_ssl_context(parameters, host.name)
    connection = await asyncpg.connect(dsn, **{"host": host.address, "port": host.port, "ssl": context} | options)
    try:
        _set_keepalive_options(connection.socket, parameters)
        if options.get("statement_cache_size") == 0 or not await _is_pooled(connection, options["timeout"]):
            return connection
    except BaseException:
        connection.terminate()
        raise
    await connection.close(timeout=options["timeout"])
    return await _connect_to_host(host, parameters, options | {"statement_cache_size": 0})


async def _is_pooled(connection: asyncpg.Connection, timeout: float) -> bool:
    """A pooler handles cancel requests itself, so the process id in its handshake is not that of the backend."""
    query = f"SELECT 1 WHERE pg_catalog.pg_backend_pid() = {connection.get_server_pid()}"
    status: str = await connection.execute(query, timeout=timeout)  # Without arguments, it prepares no statement.
    return status == "SELECT 0"


def _is_config_error(error: BaseException | None) -> bool:
    if isinstance(error, ssl.SSLEOFError | ssl.SSLSyscallError | ssl.SSLZeroReturnError):
        return False  # The connection was lost during the handshake.
    if isinstance(error, ConnectionError | asyncpg.ProtocolViolationError):
        return bool(_PERMANENT_ERROR.search(str(error)))
    return isinstance(error, ssl.SSLError | ValueError)


def _parse_url(url: str) -> Parameters:
    """Validated parameters under libpq's names. The URL overrides the service file, which overrides the environment."""
    if not (match := _URL.fullmatch(url.strip())):
        raise ConfigError("the URL must start with postgres:// or postgresql://")
    user, _, password = (match["credentials"] or "").partition(":")
    hosts, ports = zip(*map(_split_port, match["hosts"].split(",")), strict=True)
    if re.search(r":\d*[^\d,]", re.sub(r"\[.*?\]", "", match["hosts"])):
        raise ConfigError("the URL's port must be an integer; percent-encode any / in the password")
    parts = {"user": user, "password": password, "dbname": match["dbname"] or ""}
    parts |= {"host": ",".join(hosts), "port": ",".join(ports) if any(ports) else ""}
    parameters = {name: unquote(value) for name, value in parts.items() if value} | _parse_query(match["query"] or "")
    variables = {name: os.environ.get("PG" + name.replace("_", "").upper()) for name in _READ_FROM_ENVIRONMENT}
    defaults = {name: value for name, value in variables.items() if value} | _read_service(parameters.get("service"))
    parameters = defaults | parameters
    _validate_parameters(parameters)
    return _resolve_ssl_mode(parameters)


def _parse_query(query: str) -> Parameters:
    parameters: Parameters = {}
    for pair in filter(None, query.split("&")):
        name, separator, value = pair.partition("=")
        name = unquote(_PARAMETER_ALIASES.get(name, name))
        if not separator:
            raise ConfigError(f"the URL parameter {name!r} has no value")
        value = unquote_plus(value) if name == "options" else unquote(value)
        if name == "host" and name in parameters:  # SQLAlchemy's syntax for several hosts.
            value = f"{parameters[name]},{value}"
        if value:
            parameters[name] = value
    if mode := parameters.get("sslmode") or parameters.get("ssl") or parameters.get("requiressl"):
        parameters["sslmode"] = _SSL_MODE_ALIASES.get(mode.lower(), mode)
    return parameters


def _read_service(name: str | None) -> Parameters:
    if not name:
        return {}
    path = os.environ.get("PGSERVICEFILE") or os.path.expanduser("~/.pg_service.conf")
    services = configparser.ConfigParser(interpolation=None)
    with suppress(configparser.Error):  # Its message quotes the line, which may contain a password.
        services.read(path)
        return dict(services.items(name))
    raise ConfigError(f"service={name} is not defined in {path}, or that file is malformed")


def _validate_parameters(parameters: Parameters) -> None:
    """Before connecting: the server would reject a misspelt `sslmode` only after it has received the password."""
    for name, value in parameters.items():
        if name in _UNSUPPORTED_PARAMETERS:
            raise ConfigError(f"the URL parameter {name!r} is not supported by the asyncpg driver")
        if name not in _SUPPORTED_PARAMETERS and "." not in name:
            matches = difflib.get_close_matches(name, _SUPPORTED_PARAMETERS, n=1)
            hint = f"did you mean {matches[0]!r}? " if matches else ""
            raise ConfigError(f"unknown URL parameter {name!r}: {hint}Pass a server setting as options=-c%20name=value")
        if name in _PARAMETER_CHOICES and value not in _PARAMETER_CHOICES[name]:
            raise ConfigError(f"{name}={value} is not supported: expected one of {', '.join(_PARAMETER_CHOICES[name])}")
        if name in _INTEGER_PARAMETERS and not value.isdecimal():
            raise ConfigError(f"{name} must be a non-negative integer, got {value!r}")


def _resolve_ssl_mode(parameters: Parameters) -> Parameters:
    """Raise `sslmode` to the minimum that the other parameters imply."""
    if "sslaccept" in parameters and "sslcert" in parameters and "sslkey" not in parameters:
        parameters["sslrootcert"] = parameters.pop("sslcert")  # Prisma's name for the root certificate.
    if parameters.get("sslaccept") == "strict":
        parameters.setdefault("sslrootcert", "system")
    mode = parameters.get("sslmode", "prefer")
    for name, value, minimum in (
        ("channel_binding", "require", "require"),
        ("sslaccept", "strict", "verify-full"),
        ("sslrootcert", "system", "verify-full"),
    ):
        if parameters.get(name) == value:
            if mode == "disable":
                raise ConfigError(f"{name}={value} requires TLS, but sslmode=disable")
            mode = max(mode, minimum, key=_SSL_MODES.index)
    return parameters | {"sslmode": mode}


def _split_port(host: str) -> tuple[str, str]:
    """Accepts `name`, `name:port`, `[address]` and `[address]:port`. Any other value is a host without a port."""
    match = re.fullmatch(r"(?:\[(.+)\]|([^:]*))(?::(\d*))?", host)
    return (match[1] or match[2], match[3] or "") if match else (host, "")


def _list_hosts(parameters: Parameters) -> list[_Host]:
    columns = [parameters.get(name, "").split(",") for name in ("host", "hostaddr", "port")]
    host_count = max(len(column) for column in columns[:2])
    if any(len(column) not in (1, host_count) for column in columns):
        raise ConfigError(f"host, hostaddr and port must each have 1 or {host_count} values")
    hosts = []
    for host, address, default_port in zip(*(column * (host_count // len(column)) for column in columns), strict=True):
        name, port = _split_port(host)
        port = port or default_port
        if port and not (port.isdecimal() and 0 < int(port) < 65536):
            raise ConfigError("port must be an integer from 1 to 65535")
        hosts.append(_Host(name, address or name, int(port) if port else None))
    if parameters.get("load_balance_hosts") == "random":
        random.shuffle(hosts)
    return hosts


def _get_server_settings(parameters: Parameters, apply_schema: bool) -> Parameters:
    settings = {name: value for name, value in parameters.items() if name in _SERVER_SETTINGS or "." in name}
    if "fallback_application_name" in parameters:
        settings.setdefault("application_name", parameters["fallback_application_name"])
    # `public` is in the default search_path, and PgBouncer rejects that startup parameter.
    if apply_schema and (schema := parameters.get("schema", "public")) != "public":
        settings.setdefault("search_path", '"' + schema.replace('"', '""') + '"')
    return settings


def _create_ssl_context(parameters: Parameters, host_name: str) -> ssl.SSLContext | None:
    """None if TLS is optional, which asyncpg supports only with a context of its own."""
    if (mode := parameters["sslmode"]) == "disable":
        return None
    context = _SslContext(ssl.PROTOCOL_TLS_CLIENT)
    certificate = _find_tls_file(parameters, "sslcert", "postgresql.crt")
    if certificate and parameters.get("sslcertmode") != "disable":
        key = _find_tls_file(parameters, "sslkey", "postgresql.key")
        with _report_invalid_parameter(f"sslcert={certificate}" + (f" with sslkey={key}" if key else "")):
            context.load_cert_chain(certificate, key, lambda: parameters.get("sslpassword", ""))
    if mode in ("allow", "prefer"):
        return None
    context.host_name, context.check_hostname = host_name, mode == "verify-full"
    context.set_alpn_protocols(["postgresql"])  # sslnegotiation=direct requires it.
    if version := parameters.get("ssl_min_protocol_version"):
        context.minimum_version = ssl.TLSVersion[version.replace(".", "_")]
    if version := parameters.get("ssl_max_protocol_version"):
        context.maximum_version = ssl.TLSVersion[version.replace(".", "_")]
    if path := parameters.get("sslkeylogfile"):
        with _report_invalid_parameter(f"sslkeylogfile={path}"):
            context.keylog_filename = path
    if root := _find_tls_file(parameters, "sslrootcert", "root.crt"):
        _load_root_certificates(context, root, parameters)
    elif mode != "require":
        raise ConfigError(f"sslmode={mode} requires sslrootcert: the path of a root certificate file, or `system`")
    else:
        context.verify_mode = ssl.CERT_NONE
    if parameters.get("channel_binding") == "require" and not context.check_hostname:
        _warn_about_channel_binding(host_name)
    return context


def _load_root_certificates(context: ssl.SSLContext, root: str, parameters: Parameters) -> None:
    with _report_invalid_parameter(f"sslrootcert={root}"):
        if root == "system":
            context.load_default_certs()
        else:
            context.load_verify_locations(root)
    crl_file, crl_directory = _find_tls_file(parameters, "sslcrl", "root.crl"), parameters.get("sslcrldir")
    if crl_file or crl_directory:
        with _report_invalid_parameter(f"sslcrl={crl_file}"):
            context.load_verify_locations(crl_file, crl_directory)
        context.verify_flags |= ssl.VERIFY_CRL_CHECK_CHAIN


def _find_tls_file(parameters: Parameters, name: str, default_name: str) -> str | None:
    default_path = os.path.expanduser(Path("~/.postgresql", default_name))
    return parameters.get(name) or (default_path if os.path.exists(default_path) else None)


@contextmanager
def _report_invalid_parameter(description: str) -> Iterator[None]:
    """Callers would treat the OSError as an outage, and it does not name the parameter."""
    try:
        yield
    except OSError as error:
        raise ConfigError(f"cannot use {description}: {error}") from None


@functools.cache
def _warn_about_channel_binding(host_name: str) -> None:
    log.warning(
        "channel_binding=require enforces only TLS, because asyncpg has no channel binding; "
        "to authenticate the server, add sslrootcert=system, or sslmode=verify-full with a root certificate file",
        host=host_name,
    )


def _set_keepalive_options(client_socket: socket.socket, parameters: Parameters) -> None:
    if client_socket.family == socket.AF_UNIX:
        return
    client_socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, int(parameters.get("keepalives", 1)))
    for name, option in _TCP_OPTIONS.items():
        if (value := int(parameters.get(name, 0))) and hasattr(socket, option):
            with _report_invalid_parameter(f"{name}={value}"):
                client_socket.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
