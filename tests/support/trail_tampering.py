"""Export trails, rehash them with the code in docs/audit.md, and write them directly to the database."""

import hashlib
import hmac
import json
import re
from pathlib import Path

from errands.domain.row_check import fold_row_fields
from errands.domain.steps import StepRecord
from errands.testing import Reply, call, thinking

AUDIT_DOC = (Path(__file__).parents[2] / "docs" / "audit.md").read_text()
doc_namespace = {"hashlib": hashlib, "hmac": hmac, "json": json}
exec(re.search(r"```python\n(.+?)```", AUDIT_DOC, re.DOTALL)[1], doc_namespace)
compute_digest, compute_hash, compute_seal = (
    doc_namespace["digest_of"],
    doc_namespace["hash_of"],
    doc_namespace["seal_of"],
)

SINGLE_CALL_SCRIPT = [Reply(thinking("Look first."), call("get_balance", {"account": "cash"})), "It holds 5."]
# The seq of each step in the trail of SINGLE_CALL_SCRIPT.
GOAL_SEQ, SUBMIT_SEQ, CLAIM_SEQ, VERSION_SEQ, REPLY_SEQ = range(1, 6)
THOUGHT_SEQ, ACTION_SEQ, OBSERVATION_SEQ, LAST_REPLY_SEQ, ANSWER_SEQ = range(6, 11)


def export_runs_by_id(deployment, **run_filter):
    """Return the run records of an export, by run id."""
    records = map(json.loads, deployment.client.export(**run_filter))
    return {record["run"]["id"]: record for record in records if record["type"] == "run"}


def rehash_steps(run_id, steps):
    previous_hash = b""
    for seq, step in enumerate(steps, 1):
        step["seq"] = seq
        if step["body"] is not None:
            step["digest"] = compute_digest(step).hex()
        previous_hash = compute_hash(run_id, previous_hash, step)
        step["hash"] = previous_hash.hex()
    return steps


def overwrite_steps(deployment, run_id, steps, *, adjust_row=False):
    """Replace the run's steps with triggers disabled, as the table's owner can."""
    rows = [
        step | {"run_id": run_id} | {name: step[name] and rf"\x{step[name]}" for name in ("salt", "digest", "hash")}
        for step in steps
    ]
    head = (len(rows), rows[-1]["hash"] if rows else "")
    answer_seq = next((step["seq"] for step in steps if step["kind"] == "answer"), "answer_seq")
    assignments = "seq = {}, hash = '{}', answer_seq = {}".format(*head, answer_seq)
    adjustment = f"UPDATE errands.runs SET {assignments} WHERE id = '{run_id}';"
    statement = f"""DO $do$ BEGIN
        SET LOCAL session_replication_role = replica;
        DELETE FROM errands.steps WHERE run_id = '{run_id}';
        INSERT INTO errands.steps
        SELECT * FROM json_populate_recordset(NULL::errands.steps, $rows${json.dumps(rows)}$rows$);
        {adjustment if adjust_row else ""}
    END $do$"""
    deployment.execute_sql(statement.replace(":", r"\:"))


def adjust_run_row(deployment, run_id):
    """Update the run's row to match its overwritten steps. `due_at` is far ahead, so that no worker claims it."""
    steps = deployment.execute_sql(
        "SELECT kind, body, seq, turn FROM errands.steps WHERE run_id = :id ORDER BY seq", id=run_id
    )
    fields = fold_row_fields(
        [StepRecord(step.kind, step.body and step.body.encode(), seq=step.seq, turn=step.turn) for step in steps]
    )
    statement = """
        UPDATE errands.runs AS run SET
            (state, reason, turns, limits, redacted, input_tokens, output_tokens, cost_usd) = (
                SELECT state, reason, turns, limits, redacted, input_tokens, output_tokens, cost_usd
                FROM jsonb_populate_record(run, CAST(CAST(:fields AS text) AS jsonb))),
            answer_seq = CASE WHEN :state = 'succeeded' THEN answer_seq END, due_at = '2100-01-01',
            finished_at = CASE WHEN :state <> 'queued' THEN finished_at END
        WHERE id = :id"""
    deployment.execute_sql(statement, id=run_id, state=fields["state"], fields=json.dumps(fields, default=str))


def parse_faults(result):
    """Return, by run id, the seq that the output of `errands verify` or `errands seal` reports."""
    assert not result.stderr
    seq_by_run_id = {run_id: int(seq) for run_id, seq in re.findall(r"run ([\w-]{36}), step (\d+):", result.stdout)}
    assert result.returncode == bool(seq_by_run_id), result.stdout
    return seq_by_run_id
