"""The API process, from start to shutdown."""

import asyncio
import gc
import socket
from contextlib import suppress

import structlog
import uvicorn
from prometheus_client import REGISTRY

from errands.api.app import create_app
from errands.api.gauges import GaugeCollector
from errands.broker.notifications import Broker
from errands.config.file import load_config
from errands.config.settings import Settings
from errands.errors import Unavailable
from errands.process import serve_metrics
from errands.services.context import ServiceContext
from errands.store.database import Database

log = structlog.get_logger()


async def serve_api(listener: socket.socket, metrics_port: int | None, shutdown: asyncio.Event) -> None:
    settings = Settings()
    async with (
        Broker(settings.require_redis_url()) as broker,
        Database(settings.require_database_url(), connections=10, timeout=20) as database,
    ):
        context = ServiceContext(load_config(), database, broker, settings.audit_keys)
        with suppress(Unavailable):
            await database.check_schema()
            context.is_schema_checked = True
        host, port = listener.getsockname()[:2]
        if metrics_port is not None:
            REGISTRY.register(GaugeCollector(context))
            serve_metrics(host, metrics_port)
        watcher_task = asyncio.create_task(_run_watcher(context))
        watcher_task.add_done_callback(lambda _: shutdown.set())
        # Not `server.serve()`, which would replace the signal handlers of the caller, who sets `shutdown`.
        server = _create_server(context)
        await server.startup([listener])
        server_task = asyncio.create_task(server.main_loop())
        gc.freeze()
        log.info("api ready", host=host, port=port)
        await shutdown.wait()
        context.watcher.close()
        server.should_exit = True
        await server_task
        await server.shutdown([listener])
        if not watcher_task.cancel():
            watcher_task.result()


def _create_server(context: ServiceContext) -> uvicorn.Server:
    config = uvicorn.Config(
        create_app(context),
        log_config=None,
        access_log=False,
        lifespan="off",
        server_header=False,
        timeout_keep_alive=75,  # Longer than clients and load balancers keep an idle connection.
        timeout_graceful_shutdown=10,
    )
    config.load()
    server = uvicorn.Server(config)
    server.lifespan = config.lifespan_class(config)
    return server


async def _run_watcher(context: ServiceContext) -> None:
    if not context.is_schema_checked:
        await context.database.wait_until_ready()
        context.is_schema_checked = True
    await context.watcher.run_forever()
