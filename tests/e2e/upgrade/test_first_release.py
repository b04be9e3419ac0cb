"""Upgrading from the first release: first.sql is a dump of its database, and first.jsonl is its export."""

import json
import subprocess
from datetime import UTC, datetime
from pathlib import Path

import pytest
from first_release_tools import reply_to_goal

from errands import Client
from errands.local.programs import find_program
from errands.testing.process import wait_until
from support.json_post_recorder import record_json_posts

DATA_DIRECTORY = Path(__file__).parent
RECORDS = map(json.loads, (DATA_DIRECTORY / "first.jsonl").read_bytes().splitlines())
STORED_RUNS = {record["run"]["goal"]: record["run"] for record in RECORDS if record["type"] == "run"}
EXPECTED_STATES = {
    "weigh a box": "succeeded",
    None: "succeeded",
    "send a mistake": "cancelled",
    "weigh a crate": "dead",
    "send a lost card": "dead",
    "send a letter": "waiting",
    "weigh a sack slowly": "running",
    "send a tube slowly": "running",
    "weigh a \0 and a 📦": "queued",
}


AUDIT_KEY, OPERATOR_KEY = "the first audit key", "the-first-operator-key"


@pytest.fixture
def receiver():
    with record_json_posts() as recorder:
        yield recorder


@pytest.fixture
def new_deployment(deploy, receiver):
    """A deployment with the current schema and no running process."""
    env = {"ERRANDS_AUDIT_KEY": AUDIT_KEY, "BILLING_URL": receiver.url}
    deployment = deploy(DATA_DIRECTORY / "errands.toml", workers=0, env=env)
    deployment.api.kill()
    return deployment


def run_successful_command(deployment, *arguments):
    result = deployment.run_command(*arguments)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def dump_schema(deployment):
    command = [find_program("pg_dump"), "--schema-only", "--no-toast-compression", deployment.database_url]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    return [line for line in lines if line and not line.startswith(("--", "\\"))]


def load_dumps(deployment, *names):
    deployment.execute_sql("DROP SCHEMA errands CASCADE")
    file_options = [f"--file={DATA_DIRECTORY / name}" for name in names]
    subprocess.run(
        [find_program("psql"), "-Xq", "-v", "ON_ERROR_STOP=1", *file_options, deployment.database_url], check=True
    )


def upgrade_from_dumps(deployment, *names):
    """Load and migrate the dumps, start the API, and connect `deployment.client` with the stored operator key."""
    load_dumps(deployment, *names)
    assert deployment.run_command("migrate").returncode == 0
    deployment.start_api()
    deployment.client.close()
    deployment.client = Client(deployment.url, OPERATOR_KEY)
    return deployment


def test_migration_exposes_unresolved_unknown_calls(new_deployment):
    deployment = upgrade_from_dumps(new_deployment, "first.sql", "first_cancelled.sql")
    runs = list(deployment.client.runs(has_unknown_calls=True, state="cancelled"))
    assert [run.goal for run in runs] == [
        "send a parcel slowly, until the worker is killed",
        "send a parcel that a service cancelled",
    ]
    assert deployment.client.resolve_calls(runs[0], {"toolu_send": {"result": "sent"}}).unknown_calls == []
    assert deployment.run_command("verify").stdout == "Checked 12 runs (seals included): no faults.\n"


def test_bulk_dry_run_with_as_of_counts_migrated_runs(new_deployment):
    """The migration must backfill the time of each open run's last state change."""
    client = upgrade_from_dumps(new_deployment, "first.sql", "first_cancelled.sql").client
    assert client.cancel_all({"state": "dead"}, dry_run=True, as_of=datetime(2027, 1, 6, tzinfo=UTC)).count == 2


def test_migrated_schema_equals_a_new_schema(new_deployment):
    expected_schema = dump_schema(new_deployment)
    load_dumps(new_deployment, "first.sql")
    run_successful_command(new_deployment, "migrate")
    assert dump_schema(new_deployment) == expected_schema, "a schema change requires a new migration"


def test_stored_export_verifies(new_deployment):
    stdout = run_successful_command(new_deployment, "verify", "--file", str(DATA_DIRECTORY / "first.jsonl"))
    assert stdout == "Checked 9 runs (seals included): no faults.\n"


def test_migrated_runs_equal_the_stored_export(new_deployment):
    runs = {run.goal: run for run in upgrade_from_dumps(new_deployment, "first.sql").client.runs()}
    assert {goal: run.state for goal, run in runs.items()} == EXPECTED_STATES
    for goal, stored_run in STORED_RUNS.items():
        assert runs[goal].model_dump(mode="json", include=set(stored_run)) == stored_run


def test_open_runs_finish_after_the_migration(new_deployment, scripted_model, receiver):
    scripted_model.script = reply_to_goal
    deployment = upgrade_from_dumps(new_deployment, "first.sql")
    client = deployment.client
    runs = {run.goal: run for run in client.runs()}

    deployment.start_worker()
    assert deployment.wait_until_settled(runs["send a tube slowly"]).reason == "unknown_outcome"
    client.redrive(runs["send a tube slowly"], resolve={"toolu_send": "rerun"})
    client.redrive(runs["send a lost card"], resolve={"toolu_send": {"result": "found"}})
    client.redrive(runs["weigh a crate"])
    client.approve(runs["send a letter"], "toolu_send")
    assert {goal: deployment.wait_until_settled(run).answer for goal, run in runs.items()} == {
        **{goal: "2 kg" for goal in EXPECTED_STATES if goal and goal.startswith("weigh")},
        None: None,
        "send a mistake": None,
        "send a lost card": "found",
        "send a letter": "sent",
        "send a tube slowly": "sent",
    }
    assert [request.goal for request in scripted_model.requests if not request.turn] == ["weigh a \0 and a 📦"]
    assert wait_until(lambda: receiver.bodies)[0]["run"]["answer"] == "2 kg"
    stdout = run_successful_command(deployment, "verify", "--against", str(DATA_DIRECTORY / "first.jsonl"))
    assert stdout == "Checked 9 runs (seals included): no faults.\n"
