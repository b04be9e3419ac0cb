"""Commands for a deployment's own processes."""

import asyncio
import os
import signal
import sys
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Annotated, Any, NoReturn

import structlog
import uvloop
from cyclopts import Parameter, validators

from errands.cli.output import print_diagnostic
from errands.config.settings import Settings
from errands.errors import ErrandsError
from errands.observability.logs import configure_logging
from errands.process import create_listener, install_shutdown_handlers, prepare_process
lazy from errands.api.main import serve_api
lazy from errands.cli.database import open_database_url
lazy from errands.migrations import migrate
lazy from errands.store.database import Database
lazy from errands.worker.main import serve_worker
lazy from errands.worker.tool_loading import import_tool_modules


def start_api(*, host: str = "127.0.0.1", port: int = 8000, metrics_port: int | None = None) -> None:
    """Serve the API and the console.

    Args:
        host: The address to listen on; 0.0.0.0 for all.
        metrics_port: Serve /metrics here, on the same host.
    """
    serve = serve_api  # Imports it now, before the event loop starts.
    _run_server(lambda: serve(create_listener(host, port), metrics_port, install_shutdown_handlers()))


def start_worker(
    *,
    concurrency: Annotated[int, Parameter(validator=validators.Number(gte=1))] = 200,
    agent: Annotated[tuple[str, ...], Parameter(negative=(), show_default=False)] = (),
    grace: Annotated[float, Parameter(validator=validators.Number(gte=0))] = 20,
    metrics_port: int | None = None,
    metrics_host: str = "127.0.0.1",
) -> None:
    """Execute runs until SIGTERM.

    Args:
        concurrency: How many runs at once.
        agent: Execute only this agent's runs; may be repeated.
        grace: Seconds that model requests and idempotent calls get after SIGTERM. Unsafe calls are always waited for.
        metrics_port: Serve /metrics here.
        metrics_host: The address for /metrics; 0.0.0.0 for all.
    """
    metrics_address = None if metrics_port is None else (metrics_host, metrics_port)
    serve = serve_worker  # Imports it now, while a local deployment's stores are still starting.
    _run_server(
        lambda: serve(agent, concurrency, grace, metrics_address), before_loop=lambda: import_tool_modules(agent)
    )


def migrate_schema() -> None:
    """Create or upgrade the schema. It is safe to run again, and while the servers are running."""

    async def upgrade_schema(url: str) -> None:
        async with Database(url, timeout=None) as database:
            await database.get_revision()
            await migrate(database)

    with open_database_url() as url:
        asyncio.run(upgrade_schema(url))
    print_diagnostic("The schema is up to date.")


def _run_server(
    start: Callable[[], Coroutine[Any, Any, None]], before_loop: Callable[[], None] = lambda: None
) -> NoReturn:
    async def main() -> None:
        await start()

    prepare_process()
    configure_logging()
    exit_code, is_local = 1, Settings().has_parent_socket
    try:
        before_loop()
        uvloop.new_event_loop().run_until_complete(main())
        exit_code = 0
    except ErrandsError as error:
        if is_local:
            with suppress(OSError):
                os.write(0, b"!" + str(error).encode(errors="replace"))
        else:
            structlog.get_logger().error("cannot start", error=str(error))
    except KeyboardInterrupt:
        exit_code = 130
    except Exception:
        structlog.get_logger().exception("crashed")
    sys.stdout.flush()
    if is_local and not exit_code and os.getpgrp() == os.getpid():
        os.killpg(0, signal.SIGKILL)  # The command that would end its tools' children may be gone.
    os._exit(exit_code)  # An ordinary exit would wait for tools that hang.
