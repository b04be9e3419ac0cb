"""The worker process, from start to shutdown."""

import asyncio
import gc
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from typing import Any

import structlog

from errands.broker.notifications import Broker
from errands.config.file import load_config
from errands.config.settings import Settings
from errands.process import install_shutdown_handlers, report_ready, serve_metrics
from errands.providers.messages_client import MessagesClient
from errands.store.database import Database, retry_while_unavailable
from errands.store.lease_renewal import Lease
from errands.store.pauses import PROBED_CAUSES, delete_pauses
from errands.store.trail_writer import TrailWriter
from errands.toolkit.user_loop import user_loop
from errands.worker import metrics
from errands.worker.context import WorkerContext
from errands.worker.dispatcher import RunDispatcher
from errands.worker.lease_keeper import LeaseKeeper
from errands.worker.maintenance.jobs import MaintenanceJobs
from errands.worker.maintenance.webhook_sender import WebhookSender
from errands.worker.run_executor import RunExecutor
from errands.worker.tool_registry import ToolRegistry
from errands.worker.watchdog import USER_CODE_STUCK_PERIODS, Watchdog, exit_as_stuck

log = structlog.get_logger()


async def serve_worker(
    agent_names: Sequence[str], slot_count: int, grace_seconds: float, metrics_address: tuple[str, int] | None
) -> None:
    config, settings = load_config(), Settings()
    agents, database_url = config.select_agents(agent_names), settings.require_database_url()
    async with AsyncExitStack() as stack:
        broker = await stack.enter_async_context(Broker(settings.require_redis_url()))
        messages_client = await stack.enter_async_context(MessagesClient(config.worker.stall_seconds))
        database = await stack.enter_async_context(Database(database_url, connections=4))
        webhook_senders = [WebhookSender(name, webhook, database) for name, webhook in config.webhooks.items()]
        tool_registry = await stack.enter_async_context(ToolRegistry(config, agents))
        writer = TrailWriter(database, broker, settings.audit_keys, waits_for_database=True)
        context = WorkerContext(config, list(agents), slot_count, writer, messages_client, tool_registry)
        executor = RunExecutor(context)
        _serve_metrics(executor, metrics_address)
        await database.wait_until_ready()
        # This worker may have a valid API key that the others lacked.
        await retry_while_unavailable(delete_pauses, database, context.agents, PROBED_CAUSES)
        dispatcher = RunDispatcher(executor, broker)
        lease = Lease(context.worker_id, list(agents), slot_count, config.worker.lease_seconds)
        max_silence_seconds = USER_CODE_STUCK_PERIODS * config.worker.stuck_seconds
        await stack.enter_async_context(LeaseKeeper(database_url, lease, max_silence_seconds, dispatcher.wake))
        watchdog = stack.enter_context(Watchdog(config.worker.stuck_seconds))
        for webhook_sender in webhook_senders:
            await stack.enter_async_context(webhook_sender)
        await _run_until_shutdown(executor, dispatcher, watchdog, grace_seconds)


async def _run_until_shutdown(
    executor: RunExecutor, dispatcher: RunDispatcher, watchdog: Watchdog, grace_seconds: float
) -> None:
    context, celery_thread = executor.context, dispatcher.celery_worker.thread
    shutdown_task = asyncio.create_task(install_shutdown_handlers().wait())
    stuck_task = asyncio.create_task(watchdog.wait_until_user_loop_is_stuck())
    celery_thread.start()
    background_tasks = asyncio.gather(dispatcher.run_forever(), MaintenanceJobs(executor, dispatcher).run_forever())
    gc.freeze()
    log.info("worker ready", worker=context.worker_id, agents=context.agents, slots=context.slots.slot_count)
    report_ready()
    stop_conditions: list[asyncio.Future[Any]] = [shutdown_task, stuck_task, background_tasks]
    while celery_thread.is_alive() and not any(condition.done() for condition in stop_conditions):
        await asyncio.wait(stop_conditions, timeout=1, return_when=asyncio.FIRST_COMPLETED)
    log.info("worker stopping", runs=len(executor.active_runs))
    await executor.drain(grace_seconds, is_user_loop_stuck=stuck_task.done)
    if stuck_task.done():
        exit_as_stuck(user_loop.thread_id)
    background_tasks.cancel()
    with suppress(asyncio.CancelledError):
        await background_tasks


def _serve_metrics(executor: RunExecutor, address: tuple[str, int] | None) -> None:
    context = executor.context
    models = {context.config.agents[name].model for name in context.agents}
    tool_names = {*agent_tools.tools for agent_tools in context.tool_registry.tools_by_agent.values()}
    metrics.initialize_series(context.agents, models, tool_names, context.config.webhooks)
    metrics.slots.set(context.slots.slot_count)
    metrics.slots_used.set_function(lambda: len(executor.active_runs))
    if address:
        serve_metrics(*address)
