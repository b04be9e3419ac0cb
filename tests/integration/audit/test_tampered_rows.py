"""The claim and `verify` compare a run's row with its trail."""

import json
import uuid
from pathlib import Path

import pytest

from support.trail_tampering import SINGLE_CALL_SCRIPT, parse_faults

CONFIG = Path(__file__).with_name("errands.toml")
OPTIONS = {"env": {"ERRANDS_AUDIT_KEY": "the audit key"}}
REQUEUE_ASSIGNMENTS = "state = 'queued', finished_at = NULL, reason = NULL"


@pytest.fixture
def dead_run(deployment, model):
    model.script = SINGLE_CALL_SCRIPT
    metadata = {"user": 2**70, "large": 1e300, "ratio": 0.1}
    run = deployment.run("Count the cash.", limits={"max_turns": 1}, tenant=uuid.uuid4().hex, metadata=metadata)
    assert run.reason == "max_turns"
    return run


def update_row(deployment, run, assignments):
    deployment.execute_sql(f"UPDATE errands.runs SET {assignments} WHERE id = :id", id=run.id)


def test_cancelled_run_cannot_be_requeued_by_editing_its_row(deployment, model, dead_run):
    deployment.client.cancel(dead_run)
    update_row(deployment, dead_run, f"{REQUEUE_ASSIGNMENTS}, tenant = 'other'")
    assert "contradicts its trail in tenant, state" in deployment.wait_until_settled(dead_run).detail
    update_row(deployment, dead_run, f"tenant = '{dead_run.tenant}'")
    assert "contradicts its trail in state" in deployment.wait_until_settled(deployment.client.redrive(dead_run)).detail
    assert len(model.requests) == 1 and dead_run.id in parse_faults(deployment.run_command("verify", dead_run.id))


@pytest.mark.parametrize(
    ("assignment", "field"),
    [
        ("tenant = NULL", "tenant"),
        ("agent = 'edited'", "agent"),
        ("priority = 'high'", "priority"),
        ("webhook = 'elsewhere'", "webhook"),
        (f"metadata = metadata || jsonb_build_object('user', {2**70 + 1})", "metadata"),
        ("cost_usd = 0", "cost_usd"),
        ("model = 'claude-opus-5-6'", "model"),
    ],
)
def test_edited_row_is_rejected_by_claim_and_verify(deployment, model, dead_run, assignment, field):
    update_row(deployment, dead_run, assignment)
    assert f"contradicts its trail in {field}" in deployment.run_command("verify", dead_run.id).stdout
    run = deployment.wait_until_settled(deployment.client.redrive(dead_run))
    assert (run.reason, len(model.requests)) == ("internal_error", 1) and field in run.detail


def test_redrive_ignores_limits_edited_in_the_row(deployment, dead_run):
    update_row(deployment, dead_run, "limits = limits || jsonb_build_object('max_cost_usd', 99)")
    assert "contradicts its trail in limits" in deployment.run_command("verify", dead_run.id).stdout
    assert deployment.wait_until_settled(deployment.client.redrive(dead_run)).limits.max_cost_usd == 5


@pytest.mark.parametrize("is_redacted", [False, True])
def test_verify_compares_an_exported_run_with_its_steps(deployment, dead_run, tmp_path, is_redacted):
    deployment.wait_until_settled(deployment.client.redrive(dead_run))
    if is_redacted:
        deployment.client.redact(dead_run)
    *versions, record, end = map(json.loads, deployment.client.export(tenant=dead_run.tenant))

    def verify_with_changes(changes):
        lines = [*versions, record | {"run": record["run"] | changes}, end]
        (tmp_path / "export.jsonl").write_text("\n".join(map(json.dumps, lines)))
        return deployment.run_command("verify", "--file", str(tmp_path / "export.jsonl"))

    assert verify_with_changes({}).returncode == 0
    changes = {"tenant": "other", "usage": record["run"]["usage"] | {"cost_usd": 0}, "state": "cancelled", "turns": 9}
    assert "contradicts its trail in turns, cost_usd, tenant, state" in verify_with_changes(changes).stdout
