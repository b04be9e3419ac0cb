"""Redaction erases a run's content from every store, and nothing else."""

import json
import re
import subprocess
from pathlib import Path

import pytest
import redis

from errands.errors import Conflict
from errands.local.programs import find_program
from errands.testing import Error, Reply, call, thinking
from errands.testing.process import wait_until
from support.json_post_recorder import record_json_posts
from support.trail_tampering import parse_faults

CONFIG = Path(__file__).with_name("redaction.toml")
OPTIONS = {"env": {"ERRANDS_AUDIT_KEY": "the audit key"}}
CONTENT_MARKERS = {
    "goal",
    "attachment",
    "metadata",
    "schema",
    "thinking",
    "text",
    "input",
    "failure",
    "rejection",
    "answer",
}
NOTE_MARKERS = {"approval", "denial", "redrive", "cancel"}


@pytest.fixture(scope="module", autouse=True)
def receiver():
    """Responds with 503, so that every delivery stays in the database."""
    with record_json_posts(status=503) as recorder:
        OPTIONS["env"]["BILLING_URL"] = recorder.url
        yield recorder


def reply_with_private_content(request):
    if request.turn == 0:
        balance_calls = [
            call("get_balance", {"account": account}) for account in ("private-input", "closed private-failure")
        ]
        payment_calls = [call("send_payment", {"account": "private-input"}, id) for id in ("toolu_yes", "toolu_no")]
        return Reply(thinking("private-thinking"), "private-text", *balance_calls, *payment_calls)
    return '{"said": "private-answer"}' if request.attempt else Error(400, message="private-rejection")


def find_private_markers(text):
    return set(re.findall(r"private-([a-z]+)", text))


def dump_database(deployment):
    return subprocess.run(
        [find_program("pg_dump"), deployment.database_url], capture_output=True, text=True, check=True
    ).stdout


@pytest.fixture(scope="module")
def redacted_run(receiver, module_deployment):
    """Redact a run with every kind of content, and a cancelled run. Return the first, before and after redaction."""
    deployment, model = module_deployment
    model.script = reply_with_private_content
    options = {
        "attachments": [
            {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "private-attachment"}}
        ],
        "metadata": {"customer": "private-metadata"},
        "output_schema": {
            "type": "object",
            "properties": {"said": {"type": "string", "description": "private-schema"}},
        },
        "webhook": "billing",
    }
    run = deployment.run("private-goal", idempotency_key="order 7", actor="the submitter", **options)
    deployment.client.approve(run, "toolu_yes", note="private-approval", actor="the approver")
    deployment.client.deny(run, "toolu_no", note="private-denial", actor="the denier")
    assert deployment.wait_until_settled(run).reason == "model_rejected"
    run = deployment.client.wait(deployment.client.redrive(run, note="private-redrive", actor="the redriver"))
    cancelled = deployment.client.cancel(deployment.run("private-goal", **options), note="private-cancel")
    wait_until(lambda: len(deployment.client.failing_webhooks()) == 5)
    assert find_private_markers(dump_database(deployment)) == CONTENT_MARKERS | NOTE_MARKERS

    model.script = None
    deployment.run("Another goal, which stays.")
    (deployment.directory / "earlier.jsonl").write_text(deployment.run_command("export").stdout)
    result = deployment.run_command("redact", run.id, "--actor", "the redactor")
    assert result.returncode == 0, result.stderr
    deployment.client.redact(cancelled)
    return run, deployment.client.get(run)


def test_database_dump_contains_no_redacted_content(deployment, redacted_run):
    text = dump_database(deployment)
    assert find_private_markers(text) == set()
    assert "Another goal, which stays." in text


def test_logs_contain_no_run_content(deployment, redacted_run):
    logs = (
        deployment.api.log.read_text()
        + deployment.workers[0].log.read_text()
        + (deployment.postgres.data_directory / "log").read_text()
    )
    assert redacted_run[0].id in logs
    assert find_private_markers(logs) == set()


def test_redis_receives_only_run_ids_and_agent_names(deployment, redacted_run):
    with redis.Redis.from_url(deployment.redis.url) as server, server.monitor() as monitor:
        run = deployment.run("private-goal", metadata={"customer": "private-metadata"})
        deployment.client.redact(run)
        commands = ""
        while f"{run.id}." not in commands or "PUBLISH errands.queued" not in commands:
            commands += monitor.next_command()["command"].replace("\\", "") + "\n"
    topics = {*message.split() for message in re.findall(r"^PUBLISH \S+ (.*)", commands, re.MULTILINE)}
    assert topics == {run.agent, run.id, f"{run.id}."}
    assert "LPUSH" not in commands
    assert find_private_markers(commands) == set()


def test_pending_webhooks_are_sent_without_redacted_content(deployment, receiver, redacted_run):
    def get_redacted_webhooks():
        return {webhook["type"]: webhook for webhook in receiver.bodies if webhook["run"]["redacted"]}

    wait_until(lambda: deployment.client.retry_webhooks("billing") and len(get_redacted_webhooks()) == 4)
    assert find_private_markers(json.dumps(get_redacted_webhooks())) == set()


def test_redacted_run_keeps_its_totals(deployment, redacted_run):
    before, after = redacted_run
    erased_fields = {
        "goal": None,
        "answer": None,
        "output": None,
        "metadata": {},
        "redacted": True,
        "seq": before.seq + 1,
    }
    assert after == before.model_copy(update=erased_fields | {"head_hash": after.head_hash})


def test_redacted_trail_keeps_only_the_actors(deployment, redacted_run):
    before, after = redacted_run
    *steps, record = deployment.client.steps(after)
    assert [step.content for step in steps] == [None] * before.seq
    assert (record.content["by"], record.content["actor"]) == ("operator", "the redactor")
    assert [(event["type"], event["actor"]) for event in record.content["events"] if "actor" in event] == [
        ("submit", "the submitter"),
        ("approval", "the approver"),
        ("approval", "the denier"),
        ("redrive", "the redriver"),
    ]


def test_redacted_trail_verifies_against_an_earlier_export(deployment, redacted_run):
    assert (
        parse_faults(deployment.run_command("verify", "--against", str(deployment.directory / "earlier.jsonl"))) == {}
    )


def test_export_of_a_redacted_run_verifies_without_its_content(deployment, redacted_run, tmp_path):
    (tmp_path / "now.jsonl").write_text(text := deployment.run_command("export").stdout)
    assert parse_faults(deployment.run_command("verify", "--file", str(tmp_path / "now.jsonl"))) == {}
    assert find_private_markers(text) == set()


def test_repeated_redaction_changes_nothing(deployment, redacted_run):
    _, after = redacted_run
    assert deployment.client.redact(after) == after


def test_idempotency_key_of_a_redacted_run_is_a_conflict(deployment, redacted_run):
    for goal in ("private-goal", "another goal"):  # The original goal is no longer stored for comparison.
        with pytest.raises(Conflict, match="has since been redacted"):
            deployment.client.submit(goal, idempotency_key="order 7")


def test_waiting_or_dead_run_cannot_be_redacted(deployment, model, redacted_run):
    model.script = [Reply(call("send_payment", {"account": "cash"}))]
    waiting = deployment.run("Pay.")
    model.script = [Error(400)]
    for run in (waiting, deployment.run("Die.")):
        with pytest.raises(Conflict, match=f"is {run.state}; only a succeeded or cancelled run"):
            deployment.client.redact(run)
        assert deployment.client.get(run) == run
