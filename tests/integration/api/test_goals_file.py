"""`errands submit --file`, and `errands export --results`."""

import json
import subprocess
import sys

import pytest

from errands import ErrandsError
from errands.cli.common import GoalOptions
from errands.cli.submit import submit_goals
from support.text_formats import TEXT_FORMATS

GOALS = """\
{"goal": "Résumé of order 1\u2028“urgent”", "metadata": {"row": 1, "shop": "Zoë"}}
"Check order 2"
"Check order 2"
{"goal": "Check order 3", "priority": "high", "limits": {"max_turns": 5}}
"""
JSONL_FORMATS = TEXT_FORMATS | {
    "old Mac line ends": lambda text: text.replace("\n", "\r"),
    "joined files": lambda text: text.replace("\n", "\n\ufeff"),
    "keys in another order": lambda text: text.replace('"row": 1, "shop": "Zoë"', '"shop": "Zo\\u00eb", "row": 1'),
    "lines in another order": lambda text: "\n".join(reversed(text.split("\n"))),
    "nulls for omitted fields": lambda text: text.replace('"priority"', '"agent": null, "priority"'),
}


@pytest.fixture
def submit_file(deployment, tenant, tmp_path, monkeypatch):
    """Call the command in-process, to avoid its startup time. Return all runs of the tenant, oldest first."""

    def submit_file(content, batch=None, **options):
        (tmp_path / "goals.jsonl").write_bytes(content if isinstance(content, bytes) else content.encode())
        submit_goals(
            file=tmp_path / "goals.jsonl",
            batch=batch,
            options=GoalOptions(agent="unassigned", tenant=tenant, **options),
        )
        return list(deployment.client.runs(tenant=tenant))[::-1]

    for name in ("ERRANDS_URL", "ERRANDS_API_KEY"):
        monkeypatch.setenv(name, deployment.env[name])
    return submit_file


@pytest.mark.parametrize("format_name", JSONL_FORMATS)
def test_goals_file_parses_identically_in_every_format(submit_file, format_name):
    runs = submit_file(JSONL_FORMATS[format_name](GOALS), "tonight", metadata=["by=cron"])
    common_metadata = {"batch": "tonight", "by": "cron"}
    assert [
        (run.goal, run.priority, run.limits.max_turns, run.metadata) for run in sorted(runs, key=lambda run: run.goal)
    ] == [
        ("Check order 2", "normal", 30, common_metadata),
        ("Check order 2", "normal", 30, common_metadata),
        ("Check order 3", "high", 5, common_metadata),
        ("Résumé of order 1\u2028“urgent”", "normal", 30, common_metadata | {"row": 1, "shop": "Zoë"}),
    ]
    assert submit_file(GOALS, "tonight", metadata=["by=cron"]) == runs


def test_integer_limit_accepts_a_whole_float(submit_file):
    assert [run.limits.max_turns for run in submit_file('{"goal": "x", "limits": {"max_turns": 5.0}}')] == [5]


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        (b"Check order 4", "must be JSON"),
        (b"[", "must be JSON by itself"),
        (b'["x"]', "a string, or an object"),
        (b'"caf\xe9"', "save the file as UTF-8"),
        (b'" "', "goal"),
        (b'{"prompt": "x"}', "unknown key 'prompt'"),
        (b'{"goal": "x", "not_before": "2030-01-05 09:00"}', "not_before"),
        (b'{"goal": "x", "limits": {"max_cost_usd": NaN}}', "limits"),
        (b'{"goal": "x", "agent": "Unassigned"}', "did you mean unassigned"),
        (b'{"goal": "x", "webhook": "biling"}', "did you mean billing"),
        (b'{"goal": "x", "output_schema": {"type": "text"}}', "output_schema"),
        (b'{"goal": "x", "idempotency_key": "k"}', "line 1 has the same one"),
        (b'{"goal": "x", "metadata": {"batch": "mine"}}', "--batch"),
        pytest.param(b'"%b"' % (b"x" * 2**24), "16 MB", id="16 MB"),
    ],
)
def test_invalid_line_is_reported_before_any_submission(deployment, submit_file, tenant, line, expected_message):
    with pytest.raises(ErrandsError, match=f"line 1003: .*{expected_message}"):
        submit_file(b'{"goal": "first", "idempotency_key": "k"}\n\n' + b'"fine"\n' * 1000 + line)
    assert deployment.client.page(tenant=tenant).runs == []


def test_empty_file_is_rejected(submit_file):
    with pytest.raises(ErrandsError, match="no goals"):
        submit_file("\n")


def test_resubmitted_batch_creates_runs_only_for_new_lines(submit_file, tenant, capsys):
    submit_file('"a"\n"b"', tenant)
    assert [run.goal for run in submit_file('"c"\n"b"\n"a"\n"a"', tenant)] == ["a", "b", "c", "a"]
    expected_lines = [f"Batch {tenant}: 2 created, {duplicates} duplicates of existing runs" for duplicates in (0, 2)]
    assert capsys.readouterr().out.splitlines() == expected_lines


def test_resubmitted_batch_with_other_options_is_rejected(submit_file, tenant):
    submit_file('"a"\n"b"', tenant)
    with pytest.raises(ErrandsError, match="sent before with other options"):
        submit_file('"a"', tenant, priority="high")


def test_same_line_in_another_batch_creates_a_run(submit_file, tenant):
    submit_file('"a"\n"b"', tenant)
    assert len(submit_file('"a"', "another batch")) == 3


def test_redacted_line_is_skipped_without_blocking_other_lines(deployment, submit_file, tenant, capsys):
    deployment.client.redact(deployment.client.cancel(submit_file('"a"\n"b"\n"c"', tenant)[1]))
    assert [run.goal for run in submit_file('"a"\n"d"\n"b"\n"c"\n"e"', tenant)] == ["a", None, "c", "d", "e"]
    assert "Line 3 is skipped" in capsys.readouterr().err


def test_unnamed_batch_is_identified_by_file_and_options(submit_file):
    assert [len(submit_file('"a"', **options)) for options in ({}, {}, {"priority": "high"})] == [1, 1, 2]


def test_interrupted_submission_is_deduplicated_on_retry(deployment, submit_file, tenant, tmp_path):
    goals, file = [f"Goal {n:04}" for n in range(2100)], tmp_path / "many.jsonl"
    file.write_text("\n".join(map(json.dumps, goals)))
    arguments = ["submit", "--file", str(file), "--batch", tenant, "--agent", "unassigned", "--tenant", tenant]
    with subprocess.Popen(
        [sys.executable, "-Pm", "errands", *arguments], env=deployment.env, stderr=subprocess.PIPE
    ) as process:
        assert process.stderr.readline() == b"1,000 of 2,100\n"
        process.kill()
    assert sorted(run.goal for run in submit_file(file.read_text(), tenant)) == goals


def test_export_results_returns_the_answers_of_a_batch(deployment, tenant):
    lines = "".join(json.dumps({"goal": f"Order {n}", "metadata": {"row": n}}) + "\n" for n in range(3))
    submitted = deployment.run_command("submit", "--file", "-", "--batch", tenant, "--json", input=lines)
    assert json.loads(submitted.stdout) == {"batch": tenant, "count": 3, "created": 3, "duplicates": 0}
    for run in deployment.client.runs(metadata={"batch": tenant}):
        deployment.client.wait(run)
    results = map(json.loads, deployment.run_command("export", "--results", "--batch", tenant).stdout.splitlines())
    assert {run["metadata"]["row"]: run["answer"] for run in results} == {n: f"Did: Order {n}" for n in range(3)}
