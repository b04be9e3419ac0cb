"""A worker's Prometheus metrics. No label contains a value that a user or the model chose."""

from collections.abc import Iterable
from itertools import product
from typing import Any, get_args

from prometheus_client import Counter, Gauge, Histogram, disable_created_metrics

from errands.domain.types import Reason
from errands.providers.messages_client import ModelErrorCause

disable_created_metrics()  # type: ignore[no-untyped-call]
_SECONDS_BUCKETS = (0.01, 0.05, 0.25, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 4 * 3600, 24 * 3600)
_TOKEN_KINDS = ("input", "output", "cache_read", "cache_write")
_CALL_OUTCOMES = ("ok", "error", "invalid", "timeout", "denied", "unknown")

runs_finished = Counter("errands_runs_finished", "Runs that ended in this worker", ["agent", "state", "reason"])
run_turns = Histogram("errands_run_turns", "Turns of a run", ["agent"], buckets=(1, 2, 3, 5, 10, 20, 30, 50, 100, 500))
run_seconds = Histogram("errands_run_seconds", "From submission to the end", ["agent"], buckets=_SECONDS_BUCKETS)
queue_wait_seconds = Histogram(
    "errands_queue_wait_seconds", "From being due to a claim", ["agent"], buckets=_SECONDS_BUCKETS
)
model_request_seconds = Histogram(
    "errands_model_request_seconds", "Duration of complete replies", ["model"], buckets=_SECONDS_BUCKETS[:-2]
)
model_errors = Counter("errands_model_errors", "Requests that failed", ["model", "type"])
tokens = Counter("errands_tokens", "Tokens billed", ["model", "kind"])
cost_usd = Counter("errands_cost_usd", "Dollars billed", ["agent"])
tool_calls = Counter("errands_tool_calls", "Call attempts; tool is empty for an unknown tool", ["tool", "outcome"])
tool_call_seconds = Histogram(
    "errands_tool_call_seconds", "Calls, with their waits", ["tool"], buckets=_SECONDS_BUCKETS[:-2]
)
takeovers = Counter("errands_takeovers", "Runs taken from dead workers")
slots_used = Gauge("errands_slots_used", "Runs that this worker holds")
slots = Gauge("errands_slots", "Runs that this worker can hold")
webhook_deliveries = Counter("errands_webhook_deliveries", "Attempts to deliver a webhook", ["webhook", "outcome"])


def count_usage(agent: str, model: str, usage: dict[str, Any]) -> None:
    cost_usd.labels(agent).inc(usage["cost_usd"])
    for kind in _TOKEN_KINDS:
        if count := usage[f"{kind}_tokens"]:
            tokens.labels(model, kind).inc(count)


def initialize_series(
    agents: Iterable[str], models: Iterable[str], tools: Iterable[str], webhooks: Iterable[str]
) -> None:
    """Start each series at zero, or `increase` would miss the first event of it."""
    series: list[tuple[Any, list[Iterable[str]]]] = [
        (runs_finished, [agents, ["succeeded", "cancelled"], [""]]),
        (runs_finished, [agents, ["dead"], get_args(Reason)]),
        *((metric, [agents]) for metric in (run_turns, run_seconds, queue_wait_seconds, cost_usd)),
        (model_request_seconds, [models]),
        (model_errors, [models, get_args(ModelErrorCause)]),
        (tokens, [models, _TOKEN_KINDS]),
        (tool_calls, [tools, _CALL_OUTCOMES]),
        (tool_calls, [[""], ["invalid"]]),
        (tool_call_seconds, [tools]),
        (webhook_deliveries, [webhooks, ["delivered", "failed"]]),
    ]
    for metric, labels in series:
        for values in product(*labels):
            metric.labels(*values)
