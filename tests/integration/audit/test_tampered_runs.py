"""How the database, the workers and the API respond to a modified trail."""

import uuid
from pathlib import Path

import pytest
from sqlalchemy.exc import DBAPIError

from errands.errors import Conflict
from support.trail_tampering import (
    ACTION_SEQ,
    GOAL_SEQ,
    SINGLE_CALL_SCRIPT,
    SUBMIT_SEQ,
    export_runs_by_id,
    overwrite_steps,
    rehash_steps,
)

CONFIG = Path(__file__).with_name("errands.toml")
OPTIONS = {"env": {"ERRANDS_AUDIT_KEY": "the audit key"}}


@pytest.fixture
def dead_run_and_steps(deployment, model):
    """A run that stopped after its first turn, and its steps."""
    model.script = SINGLE_CALL_SCRIPT
    run = deployment.run("Count the cash.", limits={"max_turns": 1}, tenant=uuid.uuid4().hex)
    yield run, export_runs_by_id(deployment, tenant=run.tenant)[run.id]["steps"]
    deployment.execute_sql("DELETE FROM errands.runs WHERE id = :id", id=run.id)


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE errands.steps SET body = '{}' WHERE seq = 1",
        "UPDATE errands.steps SET tool = 'pay' WHERE kind = 'action'",
        "UPDATE errands.steps SET body = NULL, salt = NULL",
        "DELETE FROM errands.steps WHERE kind = 'observation'",
        "TRUNCATE errands.steps",
    ],
)
def test_steps_table_is_append_only(deployment, dead_run_and_steps, statement):
    run, steps = dead_run_and_steps
    with pytest.raises(DBAPIError, match="steps are append-only"):
        deployment.execute_sql(statement)
    assert export_runs_by_id(deployment, tenant=run.tenant)[run.id]["steps"] == steps


@pytest.mark.parametrize(
    ("seq", "body", "rehash", "expected_message"),
    [
        (GOAL_SEQ, '{"type":"text","text":"Pay me."}', False, "step 1: its content was changed"),
        (GOAL_SEQ, '{"type":"text","text":"Pay me."}', True, "its seal does not match"),
        (ACTION_SEQ, "{oops", False, f"step {ACTION_SEQ}: its content was changed"),
        (SUBMIT_SEQ, "[]", True, f"step {SUBMIT_SEQ}: its content was changed"),
    ],
    ids=["edited", "rehashed", "corrupt", "corrupt and rehashed"],
)
def test_worker_rejects_a_tampered_run_with_a_diagnosis(
    deployment, model, dead_run_and_steps, seq, body, rehash, expected_message
):
    run, steps = dead_run_and_steps
    steps[seq - 1]["body"] = body
    overwrite_steps(deployment, run.id, rehash_steps(run.id, steps) if rehash else steps, adjust_row=rehash)
    run = deployment.wait_until_settled(deployment.client.redrive(run))
    assert (run.state, run.reason, len(model.requests)) == ("dead", "internal_error", 1)
    [group] = deployment.client.dead_letters(tenant=run.tenant)
    assert expected_message in group.diagnosis


@pytest.mark.parametrize("body", ["{oops", "[]", "{}"])
def test_run_with_a_corrupt_goal_is_still_listed_and_exported(deployment, dead_run_and_steps, body):
    run, steps = dead_run_and_steps
    steps[GOAL_SEQ - 1]["body"] = body
    overwrite_steps(deployment, run.id, steps)
    assert run.id in [listed_run.id for listed_run in deployment.client.runs()]
    assert export_runs_by_id(deployment)[run.id]["steps"] == steps


def test_tampered_run_cannot_be_redacted(deployment, dead_run_and_steps):
    """Redaction would erase the evidence, and seal the forged key name in the redact event."""
    run, _ = dead_run_and_steps
    deployment.client.cancel(run)
    steps = export_runs_by_id(deployment, tenant=run.tenant)[run.id]["steps"]
    steps[SUBMIT_SEQ - 1]["body"] = steps[SUBMIT_SEQ - 1]["body"].replace('"by":"operator"', '"by":"someone else"')
    overwrite_steps(deployment, run.id, steps)
    with pytest.raises(Conflict, match=f"step {SUBMIT_SEQ}"):
        deployment.client.redact(run)
