"""One stream of log lines on stderr, from structlog and the standard library alike."""

import io
import json
import logging
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from typing import Any

import structlog
from structlog.typing import EventDict, Processor

from errands.config.settings import Settings
from errands.errors import ConfigError
from errands.observability.secrets import mask_secrets, register_environment_secrets

_encode_json = json.JSONEncoder(default=str, separators=(",", ":")).encode
_has_private_descriptor = False


def configure_logging(command_level: str | None = None) -> None:
    """Log JSON, unless stderr is a terminal. Servers pass no `command_level`, and default to `info`."""
    global _has_private_descriptor
    if not (command_level or _has_private_descriptor or sys.stderr.isatty()) and sys.stderr is sys.__stderr__:
        # The log gets a descriptor that no child process inherits.
        sys.stderr, _has_private_descriptor = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace"), True
    register_environment_secrets()
    level_name = Settings().log_level or command_level or "info"
    if (level := logging.getLevelNamesMapping().get(level_name.upper())) is None:
        raise ConfigError(f"ERRANDS_LOG_LEVEL is {level_name!r}; choose from debug, info, warning, error")
    renderer: Any = structlog.dev.ConsoleRenderer(repr_native_str=True) if sys.stderr.isatty() else _render_json
    processors: list[Processor] = [
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper("iso"),
        _format_exception_stack,
        # Mask before rendering: a secret such as 1234 could also match a JSON number.
        lambda logger, method, event: renderer(logger, method, _mask_value(event)),
    ]
    structlog.configure(
        processors=processors,
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
        cache_logger_on_first_use=True,
    )
    handler = logging.StreamHandler()
    stdlib_processors = [structlog.stdlib.add_logger_name, structlog.stdlib.ProcessorFormatter.remove_processors_meta]
    handler.setFormatter(structlog.stdlib.ProcessorFormatter(processors=[*stdlib_processors, *processors]))
    # Below WARNING, libraries log URLs and payloads, which contain user and model content.
    logging.basicConfig(handlers=[handler], level=max(level, logging.WARNING), force=True)
    for library in ("uvicorn.error", "celery.worker.consumer.connection"):
        logging.getLogger(library).setLevel(max(level, logging.INFO))
    for library in ("mcp", "pypdf"):  # Their errors quote what a server sent, or a file's content.
        logging.getLogger(library).setLevel(logging.CRITICAL)
    logging.captureWarnings(True)


class _CapturedStderr(io.TextIOWrapper):
    """Writes to the capture pipe. `fileno` bypasses it: `faulthandler` writes when no thread can read the pipe."""

    def __init__(self, log_descriptor: int) -> None:
        super().__init__(io.FileIO(2, "w", closefd=False), errors="backslashreplace", line_buffering=True)
        self._log_descriptor = log_descriptor

    def fileno(self) -> int:
        return self._log_descriptor


@contextmanager
def capture_output() -> Iterator[None]:
    """In a server that logs JSON, log each line that a tool or its child process prints."""
    if not _has_private_descriptor:
        yield
        return
    read_descriptor, write_descriptor = os.pipe()
    reader = threading.Thread(target=_log_captured_lines, args=[read_descriptor], daemon=True)
    reader.start()
    saved_descriptors = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    for descriptor in saved_descriptors:
        os.dup2(write_descriptor, descriptor)
    os.close(write_descriptor)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    try:
        with redirect_stderr(_CapturedStderr(sys.stderr.fileno())):
            yield
    finally:
        sys.stdout.flush()
        for descriptor, saved_descriptor in saved_descriptors.items():
            os.dup2(saved_descriptor, descriptor)
            os.close(saved_descriptor)
        reader.join(0.5)  # A child that is still alive holds the pipe open.


@contextmanager
def preserve_logging_config() -> Iterator[None]:
    """Undo a `structlog.configure` in users' code, which would turn off the masking of secrets in Errands' log."""
    saved_config = structlog.get_config()
    saved_config["processors"] = list(saved_config["processors"])
    try:
        yield
    finally:
        structlog.configure(**saved_config)


def _log_captured_lines(read_descriptor: int) -> None:
    with open(read_descriptor, errors="replace") as lines:
        while line := lines.readline(2**20):
            if line.strip():
                structlog.get_logger().info("output", text=mask_secrets(line.rstrip())[:2_000])


def _mask_value(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _mask_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_mask_value(item) for item in value]
    return value if value is None or isinstance(value, int | float) else mask_secrets(str(value))


def _render_json(logger: object, method: str, event: EventDict) -> str:
    return _encode_json(event)


def _format_exception_stack(logger: object, method: str, event: EventDict) -> EventDict:
    """An exception's type and stack are logged, but not its message, which may quote a goal or a result."""
    if exc_info := event.pop("exc_info", None):
        error = (
            exc_info
            if isinstance(exc_info, BaseException)
            else exc_info[1]
            if isinstance(exc_info, tuple)
            else sys.exception()
        )
        frames = traceback.extract_tb(error.__traceback__) if error else []
        stack = "".join(f"{frame.filename}:{frame.lineno} in {frame.name}\n" for frame in frames)
        event["exception"] = stack + type(error).__qualname__
    return event
