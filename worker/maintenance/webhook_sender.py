"""Delivering webhooks, at least once each. Every endpoint has its own sender, so a slow one delays no other."""

import asyncio
import time
from base64 import b64decode
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from typing import Self

import aiohttp
import standardwebhooks
import structlog

from errands.batching import Batcher
from errands.config.file import WebhookConfig, expand_variables
from errands.config.http_urls import find_proxy, parse_http_url
from errands.domain.json_codec import to_text
from errands.errors import ConfigError, Unavailable
from errands.observability.secrets import register_secret
from errands.schemas.responses import Run
from errands.store.database import Database
from errands.store.deliveries import (
    THROTTLING_STATUSES,
    abandon_blocked_deliveries,
    delete_deliveries,
    disable_endpoint,
    lease_deliveries,
    record_delivery_failure,
)
from errands.worker import metrics
from errands.worker.maintenance.scheduler import run_periodically

log = structlog.get_logger()
_MAX_CONCURRENCY = 64
_MIN_SECRET_BYTES = 24
_TIMEOUT_SECONDS = 15  # Must stay below the lease of `lease_deliveries`.
_THROTTLE_SECONDS = 1
_MAX_RETRY_AFTER_SECONDS = 86_400


@dataclass(frozen=True)
class _AttemptResult:
    error: str | None
    """It omits the URL, which may contain a token."""
    status: int | None = None
    retry_after: float | None = None


class WebhookSender:
    def __init__(self, name: str, webhook: WebhookConfig, database: Database) -> None:
        table = expand_variables(webhook.model_dump(), "webhooks", name)
        self._signers = _create_signers(table["secret"], f"webhooks.{name}.secret")
        self._proxy = find_proxy(parse_http_url(table["url"], f"webhooks.{name}.url"))
        self._name, self._url, self._database = name, table["url"], database
        self._delete_delivery: Batcher[str, None] = Batcher(lambda ids: delete_deliveries(database, ids))
        self._delivery_tasks: set[asyncio.Task[None]] = set()
        self._concurrency, self._throttled_until = _MAX_CONCURRENCY, 0.0

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(
            timeout=aiohttp.ClientTimeout(_TIMEOUT_SECONDS), cookie_jar=aiohttp.DummyCookieJar(), proxy=self._proxy
        )
        self._poll_task = asyncio.create_task(run_periodically(0.5, self._send_due_deliveries))
        return self

    async def __aexit__(self, *_: object) -> None:
        self._poll_task.cancel()
        if self._delivery_tasks:
            await asyncio.wait(self._delivery_tasks, timeout=3)
        await self._session.close()

    async def _send_due_deliveries(self) -> None:
        await abandon_blocked_deliveries(self._database, self._name)
        while time.monotonic() >= self._throttled_until:
            if len(self._delivery_tasks) > self._concurrency // 2:
                await asyncio.wait(self._delivery_tasks, return_when=asyncio.FIRST_COMPLETED)
                continue
            if not (
                runs_by_delivery := await lease_deliveries(
                    self._database, self._name, self._concurrency - len(self._delivery_tasks)
                )
            ):
                return
            for delivery_id, run in runs_by_delivery.items():
                self._delivery_tasks.add(task := asyncio.create_task(self._attempt_delivery(delivery_id, run)))
                task.add_done_callback(self._delivery_tasks.discard)

    async def _attempt_delivery(self, delivery_id: str, run: Run) -> None:
        result = await self._post_event(delivery_id, run)
        metrics.webhook_deliveries.labels(self._name, "failed" if result.error else "delivered").inc()
        if result.status in THROTTLING_STATUSES:
            self._concurrency, self._throttled_until = 1, time.monotonic() + _THROTTLE_SECONDS
        else:
            self._concurrency = min(self._concurrency + 1, _MAX_CONCURRENCY)
        with suppress(Unavailable):  # It will be sent again.
            if not result.error:
                await self._delete_delivery(delivery_id)
                return
            log.warning("webhook failed", webhook=self._name, run_id=run.id, error=result.error)
            if result.status == HTTPStatus.GONE:
                await disable_endpoint(self._database, self._name)
            else:
                await record_delivery_failure(self._database, delivery_id, result.error, result.retry_after)

    async def _post_event(self, delivery_id: str, run: Run) -> _AttemptResult:
        now = datetime.now(UTC)
        body = to_text({"type": f"run.{run.state}", "seq": run.seq, "run": run.model_dump(mode="json")})
        headers = {
            "content-type": "application/json",
            "webhook-id": delivery_id,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": " ".join(signer.sign(delivery_id, now, body) for signer in self._signers),
        }
        try:
            async with self._session.post(self._url, data=body, headers=headers, allow_redirects=False) as response:
                error = None if 200 <= response.status < 300 else f"HTTP {response.status}"
                return _AttemptResult(
                    error, response.status, _parse_retry_after(response.headers.get("retry-after", ""))
                )
        except (aiohttp.ClientError, OSError, ValueError) as exception:
            return _AttemptResult(type(exception).__name__)


def _create_signers(setting: str | list[str], path: str) -> list[standardwebhooks.Webhook]:
    signers = []
    advice = "`openssl rand -base64 32` generates one"
    for secret in (setting if isinstance(setting, str) else " ".join(setting)).split():
        register_secret(secret)
        try:
            key = b64decode(secret.removeprefix("whsec_").rstrip("="), validate=True, padded=False)
        except ValueError:
            raise ConfigError(f"{path}: it must be base64, with or without whsec_ before it") from None
        if len(key) < _MIN_SECRET_BYTES:
            raise ConfigError(f"{path}: it must decode to at least {_MIN_SECRET_BYTES} bytes, not {len(key)}; {advice}")
        signers.append(standardwebhooks.Webhook(key))
    if not signers:
        raise ConfigError(f"{path}: at least one secret is required; {advice}")
    return signers


def _parse_retry_after(header: str) -> float | None:
    """Return the seconds to wait, or None unless the header is a positive number or a future HTTP date."""
    try:
        seconds = float(header)
    except ValueError:
        try:
            date = parsedate_to_datetime(header)
        except ValueError, OverflowError:
            return None
        seconds = (date.replace(tzinfo=date.tzinfo or UTC) - datetime.now(UTC)).total_seconds()
    return min(seconds, _MAX_RETRY_AFTER_SECONDS) if seconds > 0 else None
