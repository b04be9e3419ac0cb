"""Each cell of the table in docs/audit.md. Each case tampers with one run, and one command verifies them all."""

import re
import uuid
from pathlib import Path

import pytest

from support.trail_tampering import (
    ACTION_SEQ,
    ANSWER_SEQ,
    AUDIT_DOC,
    GOAL_SEQ,
    OBSERVATION_SEQ,
    SINGLE_CALL_SCRIPT,
    SUBMIT_SEQ,
    VERSION_SEQ,
    adjust_run_row,
    export_runs_by_id,
    overwrite_steps,
    parse_faults,
    rehash_steps,
)

CONFIG = Path(__file__).with_name("errands.toml")
OPTIONS = {"env": {"ERRANDS_AUDIT_KEY": "the audit key"}}
COLUMNS = ["no key", "key", "against"]
DOCUMENTED_TABLE = dict(re.findall(r"^\| (.+?) \| ((?:not )?found.*) \|$", AUDIT_DOC, re.MULTILINE))


def build_field_edit(seq, **fields):
    return lambda steps: [step | fields if step["seq"] == seq else step for step in steps]


def swap_steps(steps):
    before, (action, observation), after = (
        steps[: ACTION_SEQ - 1],
        steps[ACTION_SEQ - 1 : OBSERVATION_SEQ],
        steps[OBSERVATION_SEQ:],
    )
    return [*before, observation | {"seq": ACTION_SEQ}, action | {"seq": OBSERVATION_SEQ}, *after]


def insert_step(steps):
    return steps[:ACTION_SEQ] + [step | {"seq": step["seq"] + 1} for step in steps[ACTION_SEQ - 1 :]]


def blank_steps(steps):
    return [step | {"body": None, "salt": None} for step in steps]


def append_step(steps, body='{"type":"approval","by":"nobody","approve":true}'):
    return [*steps, steps[-1] | {"seq": ANSWER_SEQ + 1, "kind": "event", "body": body}]


def forge_redaction(steps):
    return blank_steps(steps) + append_step(steps, '{"type":"redact","by":"nobody","events":[]}')[-1:]


# By case name: the edit, and the seq that `errands verify` must report.
EDITS = {
    "content": (
        build_field_edit(OBSERVATION_SEQ, body='{"type":"tool_result","content":"cash holds 6"}'),
        OBSERVATION_SEQ,
    ),
    "tool": (build_field_edit(ACTION_SEQ, tool="pay"), ACTION_SEQ),
    "call": (build_field_edit(ACTION_SEQ, tool_use_id="toolu_other"), ACTION_SEQ),
    "kind": (build_field_edit(ACTION_SEQ, kind="thought"), ACTION_SEQ),
    "turn": (build_field_edit(ACTION_SEQ, turn=7), ACTION_SEQ),
    "time": (build_field_edit(ACTION_SEQ, at="2020-01-05T09:00:00.000000+00:00"), ACTION_SEQ),
    "error flag": (build_field_edit(OBSERVATION_SEQ, is_error=True), OBSERVATION_SEQ),
    "salt": (build_field_edit(ACTION_SEQ, salt="00" * 16), ACTION_SEQ),
    "removed": (lambda steps: [step for step in steps if step["seq"] != ACTION_SEQ], ACTION_SEQ),
    "reordered": (swap_steps, ACTION_SEQ),
    "inserted": (insert_step, ACTION_SEQ + 1),
}
EDITS_WITHOUT_REHASH = EDITS | {
    "digest": (build_field_edit(ACTION_SEQ, digest="00"), ACTION_SEQ),
    "hash": (build_field_edit(ANSWER_SEQ, hash=""), ANSWER_SEQ),
    "prepended": (lambda steps: [steps[0] | {"seq": 0}, *steps], 0),
    "appended": (append_step, ANSWER_SEQ + 1),
    "last removed": (lambda steps: steps[:-1], ANSWER_SEQ),
    "all removed": (lambda steps: [], GOAL_SEQ),
    "one blanked": (build_field_edit(ACTION_SEQ, body=None, salt=None), ACTION_SEQ),
    "first blanked": (build_field_edit(GOAL_SEQ, body=None, salt=None), GOAL_SEQ),
    "all blanked": (blank_steps, GOAL_SEQ),
}
CORRUPT_BODIES = {"empty": "", "not JSON": "{oops", "a list": "[]", "null": "null", "too deep": "[" * 5000}
CASES_BY_ROW = {
    "changes, removes, reorders or adds a step, or blanks its content": list(EDITS_WITHOUT_REHASH),
    "does so, and works out the later hashes again": [f"{name}, rehashed" for name in EDITS],
    "changes or removes a stored prompt": ["prompt edited", "prompt lost"],
    "adds steps at the end, even a redaction, and adjusts the run's row": ["forged step", "forged redaction"],
    "cuts a run's tail off, and adjusts the run's row": ["tail cut", "tail cut and seal removed"],
    "puts back an older copy of a run, with its seal": ["rolled back"],
    "removes a run with all its steps": ["run removed"],
}


@pytest.fixture(scope="module")
def tampered_run_ids(module_deployment):
    """By case name, the id of the run that the case tampered with."""
    deployment, model = module_deployment
    model.script = SINGLE_CALL_SCRIPT
    unused_run_ids = [
        deployment.wait_until_settled(run).id for run in deployment.client.submit_many(["Count the cash."] * 52)
    ]
    run_ids = {f"prompt {agent}": deployment.run("Count.", agent=agent).id for agent in ("edited", "lost")}
    run_ids["rolled back"] = deployment.run("Count.", limits={"max_turns": 1}).id
    older_record = export_runs_by_id(deployment, state="dead")[run_ids["rolled back"]]
    deployment.wait_until_settled(deployment.client.redrive(run_ids["rolled back"]))
    (deployment.directory / "earlier.jsonl").write_text(deployment.run_command("export").stdout)
    records = export_runs_by_id(deployment)

    def tamper_with_run(name, edit, *, rehash=False):
        run_ids[name] = run_id = unused_run_ids.pop()
        steps = edit(records[run_id]["steps"])
        overwrite_steps(deployment, run_id, rehash_steps(run_id, steps) if rehash else steps, adjust_row=rehash)
        return run_id

    for name, (edit, _) in EDITS_WITHOUT_REHASH.items():
        tamper_with_run(name, edit)
    for name, (edit, _) in EDITS.items():
        tamper_with_run(f"{name}, rehashed", edit, rehash=True)
    for name, body in CORRUPT_BODIES.items():
        tamper_with_run(name, build_field_edit(VERSION_SEQ, body=body))
        tamper_with_run(f"{name}, rehashed", build_field_edit(VERSION_SEQ, body=body), rehash=True)
    tamper_with_run("forged step", append_step, rehash=True)
    adjust_run_row(deployment, tamper_with_run("forged redaction", forge_redaction, rehash=True))
    adjust_run_row(deployment, tamper_with_run("tail cut", lambda steps: steps[:SUBMIT_SEQ], rehash=True))
    tamper_with_run("whole trail cut", lambda steps: [], rehash=True)
    set_seal = "UPDATE errands.runs SET seal = decode(:seal, 'hex') WHERE id = :id"
    deployment.execute_sql(
        set_seal,
        seal=None,
        id=tamper_with_run("tail cut and seal removed", lambda steps: steps[:SUBMIT_SEQ], rehash=True),
    )
    adjust_run_row(deployment, run_ids["tail cut and seal removed"])
    overwrite_steps(deployment, run_ids["rolled back"], older_record["steps"], adjust_row=True)
    adjust_run_row(deployment, run_ids["rolled back"])
    deployment.execute_sql(set_seal, seal=older_record["seal"], id=run_ids["rolled back"])
    deployment.execute_sql("UPDATE errands.versions SET body = replace(body, 'gets edited', 'was edited')")
    deployment.execute_sql("DELETE FROM errands.versions WHERE body LIKE '%gets lost%'")
    run_ids["row removed"], run_ids["untouched"] = unused_run_ids.pop(), unused_run_ids.pop()
    deployment.execute_sql(
        "DELETE FROM errands.runs WHERE id = ANY (:ids)",
        ids=[run_ids["row removed"], tamper_with_run("run removed", lambda steps: [])],
    )
    return run_ids


@pytest.fixture(scope="module")
def reported_seqs(module_deployment, tampered_run_ids):
    """By table column and case name, the seq that `errands verify` reports, or None."""
    deployment = module_deployment[0]
    results = [
        deployment.run_command("verify", ERRANDS_AUDIT_KEY=""),
        deployment.run_command("verify"),
        deployment.run_command(
            "verify", "--against", str(deployment.directory / "earlier.jsonl"), ERRANDS_AUDIT_KEY=""
        ),
    ]
    return {
        column: {name: seq_by_run_id.get(run_id) for name, run_id in tampered_run_ids.items()}
        for column, seq_by_run_id in zip(COLUMNS, map(parse_faults, results), strict=True)
    }


def test_every_documented_row_has_a_case():
    assert list(DOCUMENTED_TABLE) == list(CASES_BY_ROW)


@pytest.mark.parametrize("column", COLUMNS)
@pytest.mark.parametrize("row", CASES_BY_ROW)
def test_verify_detects_what_the_documented_table_states(reported_seqs, row, column):
    is_detected = DOCUMENTED_TABLE[row].split(" | ")[COLUMNS.index(column)] != "not found"
    assert {name: reported_seqs[column][name] is not None for name in CASES_BY_ROW[row]} == dict.fromkeys(
        CASES_BY_ROW[row], is_detected
    )


@pytest.mark.parametrize("column", COLUMNS)
def test_untouched_run_is_not_reported(reported_seqs, column):
    assert reported_seqs[column]["untouched"] is None


@pytest.mark.parametrize(
    ("name", "seq"),
    [
        *((name, seq) for name, (_, seq) in EDITS_WITHOUT_REHASH.items()),
        *((name + suffix, VERSION_SEQ) for name in CORRUPT_BODIES for suffix in ("", ", rehashed")),
        ("prompt edited", VERSION_SEQ),
        ("whole trail cut", GOAL_SEQ),
        ("row removed", GOAL_SEQ),
    ],
)
def test_verify_reports_the_first_faulty_step(reported_seqs, name, seq):
    assert reported_seqs["no key"][name] == reported_seqs["key"][name] == seq


def test_seal_locates_the_first_forged_step(reported_seqs):
    assert reported_seqs["key"]["forged step"] == ANSWER_SEQ + 1


def test_verify_passes_a_single_intact_run(deployment, tampered_run_ids):
    result = deployment.run_command("verify", tampered_run_ids["untouched"])
    assert (result.returncode, result.stdout) == (0, "Checked 1 run (seals included): no faults.\n")


def test_verify_reports_a_single_tampered_run(deployment, tampered_run_ids):
    assert parse_faults(deployment.run_command("verify", tampered_run_ids["content"])) == {
        tampered_run_ids["content"]: OBSERVATION_SEQ
    }


def test_verify_fails_for_a_missing_run(deployment):
    result = deployment.run_command("verify", run_id := str(uuid.uuid4()))
    assert (result.returncode, result.stderr) == (1, f"errands: there is no run {run_id}\n")


def test_export_of_tampered_runs_has_the_same_faults(deployment, tampered_run_ids, reported_seqs, tmp_path):
    (tmp_path / "now.jsonl").write_text(deployment.run_command("export").stdout)
    seq_by_run_id = parse_faults(deployment.run_command("verify", "--file", str(tmp_path / "now.jsonl")))
    assert {name: seq_by_run_id.get(run_id) for name, run_id in tampered_run_ids.items()} == reported_seqs["key"] | {
        "row removed": None
    }
