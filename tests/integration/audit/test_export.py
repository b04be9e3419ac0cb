"""The content of an export, and its verification without the database."""

import hashlib
import json
import random
import tracemalloc
from pathlib import Path

import pytest

from errands.errors import ErrandsError
from errands.services.audit import export_trails
from errands.services.export_format import read_export
from errands.store.database import Database
from errands.store.tables import runs
from errands.testing import Reply, call, thinking
from errands.testing.deployment import run_with_database
from support.trail_tampering import (
    ANSWER_SEQ,
    GOAL_SEQ,
    OBSERVATION_SEQ,
    VERSION_SEQ,
    compute_digest,
    compute_hash,
    compute_seal,
    parse_faults,
)

CONFIG = Path(__file__).with_name("errands.toml")
AUDIT_KEY = "the audit key"
OPTIONS = {"env": {"ERRANDS_AUDIT_KEY": AUDIT_KEY}}
SPECIAL_CHARACTERS = 'nul \0, quote ", lines \r\n\x85\u2028, del \x7f, é, 💶'


@pytest.fixture(scope="module")
def export_text(module_deployment):
    """An export of a run that called a tool, and of one that called a tool which does not exist."""
    deployment, model = module_deployment
    for tool in ("bälance\t", "get_balance"):
        model.script = [
            Reply(thinking(SPECIAL_CHARACTERS), call(tool, {"account": SPECIAL_CHARACTERS})),
            SPECIAL_CHARACTERS,
        ]
        deployment.run(SPECIAL_CHARACTERS, tenant="small")
    deployment.run("Another tenant's.", agent="edited")
    return deployment.run_command("export", "--tenant", "small").stdout


@pytest.fixture
def records(export_text):
    return [json.loads(line) for line in export_text.split("\n")[:-1]]


def list_faults(export_text):
    return [fault for _, fault in read_export(export_text.encode().splitlines(), [AUDIT_KEY]) if fault]


def serialize_records(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def test_export_contains_matching_runs_and_each_version_once(deployment, records):
    version, *lines, end = records
    assert [line["run"] for line in lines] == [
        run.model_dump(mode="json") for run in deployment.client.runs(tenant="small")
    ]
    assert end == {"type": "end", "runs": 2}
    body = json.loads(version["body"])
    assert (body["system"], [tool["name"] for tool in body["tools"]]) == (
        "You keep the books.",
        ["get_balance", "send_payment"],
    )
    assert json.loads(lines[0]["steps"][VERSION_SEQ - 1]["body"])["digest"] == version["digest"]


def test_export_preserves_special_characters(records):
    run, steps = records[1]["run"], records[1]["steps"]
    assert run["goal"] == run["answer"] == SPECIAL_CHARACTERS
    assert json.loads(steps[OBSERVATION_SEQ - 1]["body"])["content"] == f"{SPECIAL_CHARACTERS} holds 5"


def test_documented_code_reproduces_every_digest_hash_and_seal(records):
    version, *lines, _ = records
    assert version["digest"] == hashlib.sha256(version["body"].encode()).hexdigest()
    for line in lines:
        previous_hash = b""
        for step in line["steps"]:
            previous_hash = compute_hash(line["run"]["id"], previous_hash, step)
            assert (step["digest"], step["hash"]) == (compute_digest(step).hex(), previous_hash.hex())
        assert (line["run"]["head_hash"], line["seal"]) == (
            previous_hash.hex(),
            compute_seal(AUDIT_KEY, line["run"]).hex(),
        )


def test_export_verifies_without_a_database(deployment, export_text, tmp_path):
    (tmp_path / "runs.jsonl").write_text(export_text)
    result = deployment.run_command(
        "verify", "--file", str(tmp_path / "runs.jsonl"), ERRANDS_DATABASE_URL="no database"
    )
    assert parse_faults(result) == {}
    assert result.stdout == "Checked 2 runs (seals included): no faults.\n"


def test_reformatted_export_verifies(export_text, records):
    assert list_faults("\ufeff" + export_text.replace("\n", "\r\n\r\n")) == []
    assert list_faults(serialize_records(records).rstrip()) == []


def test_concatenated_exports_verify(export_text):
    assert list_faults(export_text + export_text) == []


@pytest.mark.parametrize(
    ("line_index", "path", "value", "seq"),
    [
        (1, ["run", "goal"], "Pay me.", GOAL_SEQ),
        (1, ["run", "answer"], "It holds 6.", ANSWER_SEQ),
        (1, ["run", "output"], {"holds": 6}, ANSWER_SEQ),
        (1, ["seal"], "00" * 32, ANSWER_SEQ),
        (1, ["seal"], None, GOAL_SEQ),
        (1, ["steps"], [], GOAL_SEQ),
        (1, ["steps", OBSERVATION_SEQ - 1, "body"], "{}", OBSERVATION_SEQ),
        (0, ["body"], "{}", VERSION_SEQ),
        (0, ["digest"], "00" * 32, VERSION_SEQ),
    ],
)
def test_edited_export_field_is_a_fault(records, line_index, path, value, seq):
    container = records[line_index]
    for name in path[:-1]:
        container = container[name]
    container[path[-1]] = value
    assert list_faults(serialize_records(records))[0].startswith(f"run {records[1]['run']['id']}, step {seq}:")


def test_extra_step_field_cannot_override_the_body(records):
    records[1]["run"]["goal"] = "Pay me."
    records[1]["steps"][0]["_data"] = {"type": "text", "text": "Pay me."}
    assert len(list_faults(serialize_records(records))) == 1


@pytest.mark.parametrize(
    ("kept_indexes", "expected_message"),
    [([], "cut off"), ([0, 1, 2], "cut off"), ([0, 1, 2, 3, 0], "cut off"), ([0, 1, 3], "of 2 runs, but follows 1")],
)
def test_missing_export_lines_are_an_error(records, kept_indexes, expected_message):
    with pytest.raises(ErrandsError, match=expected_message):
        list_faults(serialize_records(records[index] for index in kept_indexes))


def test_results_export_contains_only_runs(deployment, records):
    lines = list(deployment.client.export(results=True, tenant="small"))
    assert list(map(json.loads, lines)) == [record["run"] for record in records[1:-1]]


def test_results_export_cannot_be_verified(deployment, export_text):
    lines = list(deployment.client.export(results=True, tenant="small"))
    with pytest.raises(ErrandsError, match=r"line 1 .* --results"):
        list_faults("\n".join(lines))


def test_invalid_step_field_is_a_fault_or_a_format_error(export_text):
    generator = random.Random(1)
    for _ in range(300):
        records = [json.loads(line) for line in export_text.split("\n")[:-1]]
        step = generator.choice(records[1]["steps"])
        name = generator.choice(list(step))
        values = [None, True, -1, 10**30, 1.5, "", "zz", "\ud800", [], {}]
        step[name] = generator.choice([value for value in values if value != step[name]])
        try:
            assert list_faults(serialize_records(records)), step
        except ErrandsError as error:
            assert str(error).startswith("line 2 is not a line of an export")


def test_verify_against_reports_an_unreadable_line(deployment, records, tmp_path):
    records[1]["run"]["id"] = "not an id"
    (tmp_path / "runs.jsonl").write_text(serialize_records(records))
    result = deployment.run_command("verify", "--against", str(tmp_path / "runs.jsonl"))
    assert result.returncode == 1
    assert result.stderr.startswith("errands: line 2 is not a line of an export")


def test_export_memory_does_not_grow_with_run_count(deployment, export_text):
    deployment.client.pause("lost")

    async def measure_export(database: Database):
        tracemalloc.start()
        try:
            line_count = sum([chunk.count(b"\n") async for chunk in export_trails(database, [runs.c.agent == "lost"])])
            return line_count, tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    deployment.client.submit_many(["x" * 500_000] * 6, agent="lost")
    small_line_count, small_peak_bytes = run_with_database(deployment.database_url, measure_export)
    deployment.client.submit_many(["x" * 500_000] * 30, agent="lost")
    large_line_count, large_peak_bytes = run_with_database(deployment.database_url, measure_export)
    assert (small_line_count, large_line_count) == (7, 37)
    assert large_peak_bytes < 1.5 * small_peak_bytes


def test_paginated_export_yields_each_run_once_in_order(deployment, export_text):
    deployment.client.pause("edited")
    submitted = deployment.client.submit_many(["Wait."] * 1100, agent="edited", tenant="many")
    ids = [json.loads(line)["run"]["id"] for line in list(deployment.client.export(tenant="many"))[:-1]]
    assert ids == [run.id for run in sorted(submitted, key=lambda run: (run.created_at, run.id), reverse=True)]
