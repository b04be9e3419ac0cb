"""Real processes, scraped by a real Prometheus with deploy/'s own rules, which alerts through a real Alertmanager."""

import json
import re
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import get_args

import httpx2
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from errands.domain.types import Reason
from errands.testing import Error, Reply, call
from errands.testing.process import allocate_port, wait_until
from support.external_programs import require_program
from support.json_post_recorder import record_json_posts

ROOT = Path(__file__).parents[3]
DEPLOY = ROOT / "deploy"
CONFIG = """
[agents.default]
tools = ["inventory_tools:get_stock"]
max_turns = 2

[webhooks.billing]
url = "${RECEIVER_URL}/billing"
secret = "c2lnbmluZyBzZWNyZXQgb2YgMjQgYnl0ZXMgb3IgbW9yZQ=="
"""
OPTIONS = {"env": {"PYTHONPATH": str(Path(__file__).parent)}}
AGENT_LABEL, MODEL_LABEL, TOOL_LABEL = {"agent": "default"}, {"model": "claude-sonnet-5-6"}, {"tool": "get_stock"}
API_SERIES = [
    *(("runs", AGENT_LABEL | {"state": state}) for state in ("queued", "running", "waiting")),
    *(("dead_letters", AGENT_LABEL | {"reason": reason}) for reason in get_args(Reason)),
    ("last_dead_letter_timestamp_seconds", AGENT_LABEL | {"reason": "max_turns"}),
    ("oldest_queued_seconds", AGENT_LABEL | {"priority": "low"}),
    ("oldest_waiting_seconds", AGENT_LABEL),
    ("paused", AGENT_LABEL | {"cause": "refused_key"}),
    ("cost_usd_today", AGENT_LABEL),
    ("failing_webhooks", {"webhook": "billing", "state": "given_up"}),
]
WORKER_SERIES = [
    ("runs_finished_total", AGENT_LABEL | {"state": "succeeded", "reason": ""}),
    *(("runs_finished_total", AGENT_LABEL | {"state": "dead", "reason": reason}) for reason in get_args(Reason)),
    ("run_turns_count", AGENT_LABEL),
    ("run_seconds_bucket", AGENT_LABEL | {"le": "1800.0"}),
    ("queue_wait_seconds_count", AGENT_LABEL),
    ("model_request_seconds_count", MODEL_LABEL),
    ("model_errors_total", MODEL_LABEL | {"type": "overloaded"}),
    ("tokens_total", MODEL_LABEL | {"kind": "cache_read"}),
    ("cost_usd_total", AGENT_LABEL),
    ("tool_calls_total", TOOL_LABEL | {"outcome": "error"}),
    ("tool_call_seconds_count", TOOL_LABEL),
    ("webhook_deliveries_total", {"webhook": "billing", "outcome": "failed"}),
    ("takeovers_total", {}),
    ("slots_used", {}),
]


@pytest.fixture(scope="module", autouse=True)
def receiver():
    """Receives both the webhooks of Errands and the notifications of Alertmanager."""
    with record_json_posts() as recorder:
        OPTIONS["env"]["RECEIVER_URL"] = recorder.url
        yield recorder


@pytest.fixture(scope="module", autouse=True)
def initial_samples(receiver, module_deployment):
    """The samples of the API and of the worker, scraped before the first run."""
    deployment = module_deployment[0]
    with httpx2.Client(trust_env=False, verify=False, timeout=30) as http_client:
        pages = [
            http_client.get(f"http://127.0.0.1:{process.metrics_port}/metrics").text
            for process in (deployment.api, *deployment.workers)
        ]
    return [[sample for family in text_string_to_metric_families(page) for sample in family.samples] for page in pages]


@pytest.fixture
def old_dead_letters(deployment, model):
    model.script = [Reply(call("get_stock", {"item": "nails"}))]
    for _ in range(2):
        deployment.run("Count.")
    deployment.execute_sql("UPDATE errands.runs SET finished_at = finished_at - interval '1 day'")


@pytest.fixture
def query_prometheus(deployment, old_dead_letters, receiver, tmp_path):
    """Yield a function that queries a real Prometheus. Only addresses and intervals differ from deploy/."""
    ports = {"prometheus": allocate_port(), "alertmanager": allocate_port()}
    config = yaml.safe_load((DEPLOY / "prometheus.yml").read_text())
    config["global"] = dict.fromkeys(config["global"], "1s")
    config["rule_files"] = [str(DEPLOY / name) for name in config["rule_files"]]
    config["alerting"]["alertmanagers"][0]["static_configs"] = [{"targets": [f"127.0.0.1:{ports['alertmanager']}"]}]
    for job, process in zip(config["scrape_configs"], [deployment.api, *deployment.workers], strict=True):
        del job["dns_sd_configs"]
        job["static_configs"] = [{"targets": [f"127.0.0.1:{process.metrics_port}"]}]
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
    text = (DEPLOY / "alertmanager.yml").read_text().replace("# webhook_", "webhook_").replace("YOUR_URL", receiver.url)
    (tmp_path / "alertmanager.yml").write_text(re.sub(r"(group_wait|group_interval): \w+", r"\1: 1s", text))
    commands = {
        "prometheus": [require_program("prometheus"), "--storage.tsdb.path=series"],
        "alertmanager": [
            require_program("prometheus-alertmanager"),
            "--storage.path=alerts",
            "--cluster.listen-address=",
        ],
    }

    def run_query(query):
        with suppress(httpx2.TransportError):
            response = http_client.get(f"http://127.0.0.1:{ports['prometheus']}/api/v1/query", params={"query": query})
            if response.status_code != 503:
                return [series["value"][1] for series in response.raise_for_status().json()["data"]["result"]]
        return []

    with ExitStack() as stack, httpx2.Client(trust_env=False, verify=False) as http_client:
        for name, command in commands.items():
            options = [f"--config.file={name}.yml", f"--web.listen-address=127.0.0.1:{ports[name]}"]
            stack.callback(stack.enter_context(subprocess.Popen([*command, *options], cwd=tmp_path)).kill)
        yield run_query


def test_every_series_starts_at_zero(initial_samples):
    for samples, expected_series in zip(initial_samples, [API_SERIES, WORKER_SERIES], strict=True):
        zero_series = [(sample.name.removeprefix("errands_"), sample.labels) for sample in samples if sample.value == 0]
        assert [series for series in expected_series if series not in zero_series] == []


def test_capacity_gauges_are_set_at_startup(initial_samples):
    values = {sample.name: sample.value for samples in initial_samples for sample in samples}
    assert [values[f"errands_{name}"] for name in ("workers", "agent_workers", "postgres_up", "slots")] == [
        1,
        1,
        1,
        200,
    ]


def test_alert_rules_reference_only_existing_series(initial_samples):
    referenced_names = set(re.findall(r"(?<![\w:#-])errands_\w+", (DEPLOY / "alerts.yml").read_text()))
    assert referenced_names
    assert referenced_names <= {sample.name for samples in initial_samples for sample in samples}


def test_new_dead_letter_alerts_despite_old_ones_and_populates_the_dashboard(
    deployment, model, receiver, query_prometheus
):
    wait_until(lambda: query_prometheus("errands_dead_letters{reason='max_turns'} == 2"))
    wait_until(lambda: len(query_prometheus("ALERTS{alertname='ErrandsDeadLettersLeft'}")) == 1)
    assert not query_prometheus("ALERTS{alertname='ErrandsNewDeadLetter'}")
    wait_until(lambda: query_prometheus("errands_model_errors_total{type='server'} == 0"))

    deployment.client.cancel(next(deployment.client.runs(state="dead")))  # The total number of dead letters stays at 2.
    stock_reply = Reply(call("get_stock", {"item": "nails"}), call("get_stock", {"item": "air"}))
    model.script = lambda request: stock_reply if request.attempt else Error(500, retry_after=0)
    assert deployment.run("Count for ever.", webhook="billing").reason == "max_turns"
    [alert] = wait_until(lambda: [alert for body in receiver.bodies for alert in body.get("alerts", [])])
    assert (
        alert["labels"]
        == {"alertname": "ErrandsNewDeadLetter", "reason": "max_turns", "severity": "critical"} | AGENT_LABEL
    )
    assert alert["annotations"]["summary"] == "default has a new dead letter: max_turns (2 in all)."
    assert "`get_stock` failed in 2 of 4 calls, last with: KeyError" in deployment.client.dead_letters()[0].diagnosis

    panels = json.loads((DEPLOY / "grafana" / "dashboards" / "errands.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel.get("targets", [])]
    queries = [query.replace("$agent", ".*").replace("$__rate_interval", "5m") for query in queries]
    wait_until(lambda: query_prometheus("errands_runs_finished_total{reason='max_turns'} == 3"))
    assert queries
    for query in queries:  # One slow scrape leaves a gap.
        wait_until(lambda query=query: set(query_prometheus(query)) - {"NaN"})
