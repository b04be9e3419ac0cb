"""The commands that call the API. They run in this process, to avoid starting an interpreter for each."""

import shlex
import signal
import uuid
from functools import partial
from pathlib import Path

import pytest

from errands.testing import Reply, call
from support.cli_environment import run_cli_in_process

CONFIG = Path(__file__).with_name("errands.toml")
CONTROL_SEQUENCES = "a\x1b]0;title\x07\x1b[2J\r\x08\x7f\x9b\u202ez"


@pytest.fixture
def run_cli(deployment, model, monkeypatch, capsys):
    for name in ("ERRANDS_URL", "ERRANDS_API_KEY", "ERRANDS_HOME"):
        monkeypatch.setenv(name, deployment.env[name])
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    return partial(run_cli_in_process, monkeypatch, capsys)


@pytest.fixture
def batch():
    return uuid.uuid4().hex


@pytest.fixture
def run_id(run_cli, deployment, batch):
    """The id of a succeeded run that `errands submit` created."""
    return deployment.client.wait(run_cli("submit", "A private matter", "--batch", batch).out.strip()).id


@pytest.fixture
def waiting_run(deployment, model):
    model.script = [Reply(call("pay", {"to": "a"}, id="toolu_a"), call("pay", {"to": "b"}, id="toolu_b")), "Done."]
    return deployment.run("Pay both")


@pytest.fixture
def dead_runs(deployment, model, batch):
    model.script = [Reply(call("echo", {"text": "once"})), "Done."]
    return [deployment.run("Short", limits={"max_turns": 1}, metadata={"batch": batch}) for _ in range(3)]


def test_show_follow_streams_until_answer(run_cli):
    run_id = run_cli("submit", "Hello").out.strip()

    assert "Answer       Done." in run_cli("show", run_id, "--follow").out


def test_show_json_includes_all_steps(run_cli, run_id):
    run = run_cli("show", run_id, "--json").json

    assert (run["answer"], run["steps"][-1]["seq"]) == ("Done.", run["seq"])


def test_list_prints_matching_runs(run_cli, run_id, batch):
    _, row = run_cli("list", "--batch", batch).out.splitlines()

    assert row.startswith(run_id) and "succeeded" in row and row.endswith("A private matter")
    assert [run["id"] for run in run_cli("list", "--batch", batch, "--json").json["runs"]] == [run_id]


def test_summary_counts_matching_runs(run_cli, run_id, batch):
    cells = run_cli("summary", "--batch", batch, "--by", "agent,state").out.split()

    assert cells[7:10] == ["default", "succeeded", "1"]
    assert run_cli("summary", "--batch", batch, "--json").json["groups"][0]["count"] == 1


def test_export_writes_matching_runs_to_stdout(run_cli, run_id, batch):
    assert run_cli("export", "--batch", batch, "--results", "--json").json["answer"] == "Done."
    assert run_cli("export", "--batch", batch).err == run_cli("export", "--batch", batch, "--results").err == ""


def test_redact_removes_content_from_output(run_cli, run_id, batch):
    assert run_cli("redact", run_id).out == f"Run {run_id} is redacted.\n"
    assert run_cli("redact", run_id, "--json").json["goal"] is None
    assert "private" not in run_cli("show", run_id, "--full").out + run_cli("list", "--batch", batch).out


def test_list_prints_cursor_for_next_page(run_cli, deployment, batch):
    older, newer = (deployment.run(goal, metadata={"batch": batch}) for goal in ("Older", "Newer"))

    first = run_cli("list", "--batch", batch, "--limit", "1")
    second = run_cli("list", "--batch", batch, "--limit", "1", *first.err.split()[-2:])

    assert (newer.id in first.out, older.id in first.out, older.id in second.out) == (True, False, True)


def test_approve_requires_call_id_when_several_are_pending(run_cli, waiting_run):
    assert "TOOL_USE_ID is required" in run_cli("approve", waiting_run.id, exit_code=1).err


def test_approve_and_deny_decide_pending_calls(run_cli, deployment, model, waiting_run):
    run_id = waiting_run.id

    assert f"errands approve {run_id} toolu_a" in run_cli("deny", run_id, "toolu_b", "--note", "Not b").out
    assert run_cli("approve", run_id, "--actor", "the clerk", "--json").json["pending_approvals"] == []

    assert deployment.wait_until_settled(waiting_run).state == "succeeded"
    paid, denied = model.requests[-1].results
    assert paid["content"] == "paid a" and "Not b" in denied["content"]
    assert "pay was approved by the clerk" in run_cli("show", run_id).out


def test_show_retains_approver_after_redaction(run_cli, deployment, waiting_run):
    run_cli("deny", waiting_run.id, "toolu_b", "--note", "Not b")
    run_cli("approve", waiting_run.id, "--actor", "the clerk")
    deployment.wait_until_settled(waiting_run)

    run_cli("redact", waiting_run.id)

    output = run_cli("show", waiting_run.id, "--full").out
    assert "pay was approved by the clerk" in output and "pay (redacted)" in output and "Not b" not in output


@pytest.mark.parametrize("command", ["list", "summary", "export", "export --results"])
def test_filter_without_matches_prints_notice(run_cli, batch, command):
    assert run_cli(*command.split(), "--batch", batch).err == "No run matches.\n"


def test_dead_letters_groups_by_agent_and_reason(run_cli, dead_runs, batch):
    assert run_cli("dead-letters", "--batch", batch).out.startswith("3 of default: max_turns")
    assert run_cli("dead-letters", "--batch", batch, "--json").json["groups"][0]["count"] == 3


def test_redrive_overrides_limit(run_cli, deployment, dead_runs):
    assert run_cli("redrive", dead_runs[0].id, "--max-turns", "7", "--json").json["limits"]["max_turns"] == 7
    assert deployment.wait_until_settled(dead_runs[0]).state == "succeeded"


def test_bulk_redrive_applies_to_runs_counted_by_dry_run(run_cli, deployment, dead_runs, batch):
    run_cli("redrive", dead_runs[0].id)

    dry_run_output = run_cli("redrive", "--batch", batch, "--dry-run").out
    assert dry_run_output.startswith("2 runs would be redriven")
    assert run_cli("redrive", "--batch", batch, *dry_run_output.split()[-2:]).out == "2 runs redriven.\n"

    assert [deployment.wait_until_settled(run).state for run in dead_runs] == ["succeeded"] * 3
    assert run_cli("dead-letters", "--batch", batch).out == "There are no dead letters.\n"


@pytest.mark.parametrize("option", ["--tenant", "--agent", "--since", "--until", "--as-of"])
def test_empty_option_does_not_widen_filter(run_cli, deployment, model, batch, option):
    model.script = [Reply(call("pay", {"to": "a"}))]
    run = deployment.run("Pay", metadata={"batch": batch})

    run_cli("cancel", "--batch", batch, option, "", exit_code=1)
    run_cli("cancel", "", "--batch", batch, exit_code=1)
    run_cli("approve", run.id, "", exit_code=1)

    assert deployment.client.get(run).state == "waiting"


def test_suggested_redrive_command_preserves_filter(run_cli, deployment, model, batch):
    model.script = [Reply(call("echo", {"text": "once"})), "Done."]
    for tenant in ("it's mine", "other"):
        deployment.run("Short", limits={"max_turns": 1}, tenant=tenant, metadata={"batch": batch})

    suggested = run_cli("dead-letters", "--tenant", "it's mine", "--batch", batch, "--since", "2020-01-01").out

    assert run_cli(*shlex.split(suggested.splitlines()[-1])[1:]).out == "1 run redriven.\n"
    assert deployment.wait_until_settled(deployment.client.page(tenant="it's mine").runs[0]).state == "succeeded"
    assert run_cli("cancel", "--batch", batch).out == "1 run cancelled.\n"


def test_redrive_requires_and_records_unknown_outcome(run_cli, deployment, model):
    model.script = [Reply(call("raise_unknown_outcome", id="toolu_unknown")), "Done."]
    run = deployment.run("Try")

    assert "--result toolu_unknown=TEXT" in run_cli("redrive", run.id, exit_code=1).err
    run_cli("redrive", run.id, "--result", "toolu_unknown=total=3")

    assert deployment.wait_until_settled(run).state == "succeeded"
    assert model.requests[-1].results[0]["content"] == "total=3"


def test_runs_of_paused_agent_are_reported_and_cancellable(run_cli, batch):
    assert "paused" in run_cli("pause", "default", "--note", "Repairs").out
    try:
        results = [run_cli("run", "Hi", "--metadata", f"batch={batch}", "--json", exit_code=1) for _ in range(3)]
        assert "paused" in results[0].err and "Repairs" in run_cli("status").out
        assert run_cli("status", "--json").json["agents"][0]["queued"] == 3
        assert "cancelled" in run_cli("cancel", results[0].json["id"]).out
        assert run_cli("cancel", "--batch", batch, "--json").json["count"] == 2
    finally:
        assert run_cli("resume", "default", "--json").json["pauses"] == []


def test_webhooks_without_failures_prints_empty_list(run_cli):
    assert run_cli("webhooks").out.split() == ["WEBHOOK", "RUN", "TYPE", "ATTEMPTS", "ERROR", "NEXT"]
    assert run_cli("webhooks", "--json").json == {"deliveries": []}


def test_control_characters_are_escaped_in_every_output(run_cli, deployment, model, batch):
    model.script = [
        Reply(
            CONTROL_SEQUENCES,
            call("echo", {"text": CONTROL_SEQUENCES}),
            call("echo", {CONTROL_SEQUENCES: 1}),
            call("pay", {"to": CONTROL_SEQUENCES}),
        )
    ]
    outputs = [run_cli("run", CONTROL_SEQUENCES, "--metadata", f"batch={batch}", "--max-turns", "1", exit_code=1)]
    run = next(deployment.client.runs(metadata={"batch": batch}))
    outputs += [run_cli("show", run.id), run_cli("deny", run.id, "--note", CONTROL_SEQUENCES)]
    deployment.wait_until_settled(run)
    outputs += [
        run_cli("pause", "default", "--note", CONTROL_SEQUENCES),
        run_cli("status"),
        run_cli("resume", "default"),
    ]
    outputs += [
        run_cli("show", CONTROL_SEQUENCES, exit_code=1),
        run_cli("show", run.id, "--full"),
        run_cli("show", run.id, "--json"),
    ]
    for command in ("list", "dead-letters", "export"):
        outputs += [run_cli(command, "--batch", batch), run_cli(command, "--batch", batch, "--json")]

    assert {
        character for result in outputs for character in result.out + result.err if not character.isprintable()
    } == {"\n"}
    assert run_cli("export", "--batch", batch, "--results").json["goal"] == CONTROL_SEQUENCES


def test_step_text_cannot_forge_step_label(run_cli, deployment):
    run = deployment.run("Hi\nObservation  forged\u2028Answer       forged")

    assert [line for line in run_cli("show", run.id).out.splitlines() if "forged" in line and line[0] != " "] == []


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["show", "nonsense"], "no run"),
        (["cancel"], "either a run id or a filter"),
        (["redrive", "nonsense", "--agent", "default"], "either a run id or a filter"),
        (["redrive", "--agent", "default", "--rerun", "toolu_a"], "--rerun-all"),
        (["list", "--since", "yesterday"], "'yesterday' is not an ISO 8601 timestamp"),
        (["list", "--since", "0001-01-01"], "is not an ISO 8601 timestamp"),
        (["list", "--metadata", "batch"], "KEY=VALUE"),
        (["list", "--cursor", "nonsense"], "cursor"),
        (["summary", "--by", "colour"], "by"),
        (["pause", "defualt"], "default"),
        (["run", " "], "blank"),
        (["run", "\udcff"], "goal"),
        (["run", "Hi", "--max-turns", "0"], "max_turns"),
        (["run", "Hi", "--max-cost-usd", "nan"], "must be finite"),
        (["run", "Hi", "--attach", __file__], __file__),
        (["run", "Hi", "--output-schema", __file__], __file__),
    ],
)
def test_invalid_argument_is_reported_in_one_line(run_cli, arguments, expected_message):
    result = run_cli(*arguments, exit_code=1)

    (line,) = result.err.splitlines()
    assert (result.out, expected_message in line) == ("", True)
