"""Deciding from a tool's exception whether its side effect may have happened.

Client libraries share no base class, and importing them all is not an option, so classes are matched by name.
"""

import re
import socket
import ssl
import traceback
from contextlib import suppress

from errands.errors import ToolError, UnknownOutcome

_NOT_SENT_ERRORS = (ConnectionRefusedError, socket.gaierror, ssl.SSLCertVerificationError)
_NOT_SENT_NAME = re.compile(
    r"Connect(Error|Timeout)|ConnectionTimeout|ClientConnector|NewConnection|EndpointConnection|NameResolution"
    r"|PoolTimeout|ServerSelectionTimeout"
)
_RESPONSE_LOST_NAME = re.compile(
    r"Read(Timeout|Error)|Write(Timeout|Error)|Disconnected|IncompleteRead|RemoteProtocol|ChunkedEncoding|ClientPayload"
    r"|ConnectionReset|ConnectionAborted|BrokenPipe|SSLEOF|BadStatusLine"
)
# These wrap failures both before and after sending. Only a connect error among their causes shows which.
_NETWORK_ERROR_NAME = re.compile(r"Time[dD]?[oO]ut|Deadline|Connection|Reconnect|NetworkError")
# Database drivers and gRPC use one class for every failure.
_GENERIC_DRIVER_NAME = re.compile(r"OperationalError|InterfaceError|RpcError|AdminShutdown")
_CONNECTION_LOST_MESSAGE = re.compile(
    r"(lost|closed|closed the|terminating) connection|connection (is |was )?(lost|closed|reset)|closed unexpectedly"
    r"|gone away|socket closed|consuming input failed|\beof\b|broken pipe|timed out|deadline.exceeded|link failure",
    re.IGNORECASE,
)
_EOF_MODULES = ("ftplib", "imaplib", "multiprocessing.connection")
_GATEWAY_STATUSES = (502, 504, 520, 524)
_MAX_CHAIN_LENGTH = 100  # A chain may have a cycle.


def may_have_taken_effect(error: BaseException | None, depth: int = 0) -> bool:
    """Whether `error` or one of its causes is an UnknownOutcome, a timeout or a lost connection."""
    is_ambiguous = is_connecting = False
    while error is not None and not isinstance(error, ToolError) and (depth := depth + 1) < _MAX_CHAIN_LENGTH:
        class_names = " ".join(base.__name__ for base in type(error).__mro__)
        is_os_error = type(error).__module__ in ("builtins", "socket", "ssl") and isinstance(error, OSError)
        if isinstance(error, UnknownOutcome):
            return True
        if isinstance(error, _NOT_SENT_ERRORS) or _NOT_SENT_NAME.search(class_names):
            if type(error) is ConnectionRefusedError and error.errno is None and error.__suppress_context__:
                return False  # Raised by a tool, and not by a socket, to say that nothing was sent.
            is_ambiguous, is_connecting = False, not is_os_error
        elif is_connecting:
            # A connect error's own causes end at an OSError. Anything below that is an earlier attempt.
            is_connecting = not is_os_error
        elif isinstance(error, BaseExceptionGroup):
            if any(may_have_taken_effect(member, depth) for member in error.exceptions):
                return True
        elif type(error) is TimeoutError or _is_response_lost(error, class_names):
            return True
        elif _NETWORK_ERROR_NAME.search(class_names):
            is_ambiguous = True
        # `raise ... from None` hides a timeout from the traceback, but does not undo the request.
        error = error.__cause__ or error.__context__
    return is_ambiguous


def _is_response_lost(error: BaseException, class_names: str) -> bool:
    if _RESPONSE_LOST_NAME.search(class_names):
        return True
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if frames and frames[-1].f_globals.get("__name__") in _EOF_MODULES and re.search("EOFError|abort", class_names):
        return True
    with suppress(Exception):  # `__str__` and properties are users' code.
        if _GENERIC_DRIVER_NAME.search(class_names):
            return bool(_CONNECTION_LOST_MESSAGE.search(str(error)))
        sources = error, getattr(error, "response", None)
        statuses = [getattr(source, name, None) for source in sources for name in ("status_code", "status", "errcode")]
        return any(status in _GATEWAY_STATUSES for status in statuses)
    return False
