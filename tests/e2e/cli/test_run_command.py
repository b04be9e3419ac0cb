"""`errands run` with nothing configured."""

import base64
import json
import pty
import re

from errands.testing import Error, Reply, call, thinking
from support.sample_media import build_png

PNG = build_png()


def test_run_prints_steps_to_stderr_and_answer_to_stdout_and_persists_trail(cli, scripted_model):
    scripted_model.script = [Reply(thinking("I should ask."), call("echo", {"text": "828 m"})), "It is \x1b[1m828 m."]

    run = cli.start_command("run", "How tall?").wait_for_exit(0)

    assert cli.list_processes() == []
    assert run.out == "It is \\x1b[1m828 m.\n"
    steps_pattern = (
        r'Goal +How tall\?\s+Turn 1\nThought +I should ask\.\nAction +echo .*"828 m"}\nObservation +echo .*828 m\n'
    )
    assert re.search(steps_pattern, run.err)
    assert "succeeded, 2 turns" in run.err
    assert re.search(steps_pattern + r"\s+Turn 2\nAnswer +It is", cli.start_command("show").wait_for_exit(0).out)


def test_default_agent_without_config_has_python_and_accepts_attachments(cli, scripted_model, tmp_path):
    scripted_model.script = [Reply(call("python", {"code": "print(6 * 7)"})), "42"]
    (tmp_path / "sum.png").write_bytes(PNG)

    run = cli.start_command(
        "run", "Calculate", "--attach", tmp_path / "sum.png", "--json", ERRANDS_CONFIG=None
    ).wait_for_exit(0)

    assert (run.json["state"], run.json["answer"], run.json["turns"]) == ("succeeded", "42", 2)
    first, last = scripted_model.requests
    (image,) = (block for block in first.body["messages"][0]["content"] if block["type"] == "image")
    assert base64.b64decode(image["source"]["data"]) == PNG
    assert last.results[0]["content"].strip() == "42"


def test_command_without_config_file_prints_notice(cli):
    assert "no errands.toml here" in cli.start_command("dead-letters", ERRANDS_CONFIG=None).wait_for_exit(0).err


def test_dead_letter_is_logged_and_reported_on_stderr(cli, scripted_model):
    scripted_model.script = [Reply("Final answer: done", call("echo", {"text": "again"}))]

    run = cli.start_command("run", "Loop", "--max-turns", "2").wait_for_exit(1)

    (log_record,) = (json.loads(line) for line in run.err.splitlines() if line.startswith("{"))
    assert (log_record["level"], log_record["event"], log_record["reason"]) == ("error", "dead letter", "max_turns")
    assert "a dead letter (max_turns), 2 turns" in run.err
    assert f"errands redrive {log_record['run_id']}" in run.err
    assert run.out == ""


def test_run_queued_by_rejected_api_key_resumes_at_next_start(cli, scripted_model):
    scripted_model.script = [Error(401, message="invalid x-api-key")]
    rejected = cli.start_command("run", "First", "--json").wait_for_exit(1)
    assert rejected.json["state"] == "queued"
    assert "refused the API key" in rejected.err
    assert f"errands cancel {rejected.json['id']}" in rejected.err

    def reply_after_first_run(request):
        first_is_done = any(earlier.goal == "First" for earlier in scripted_model.requests)
        return "Done." if first_is_done else Error(500)

    scripted_model.requests.clear()
    scripted_model.script = reply_after_first_run
    assert "1 other active run" in cli.start_command("run", "Second").wait_for_exit(0).err


def test_pending_approval_exits_when_stdin_is_not_terminal(cli, scripted_model):
    scripted_model.script = [Reply(call("pay", {"to": "the baker"}, id="toolu_pay"))]

    run = cli.start_command("run", "Pay", "--json").wait_for_exit(1)

    assert run.json["state"] == "waiting"
    assert f"errands approve {run.json['id']} toolu_pay" in run.err


def test_terminal_prompts_for_each_approval(cli, scripted_model):
    scripted_model.script = [Reply(call("pay", {"to": "the baker"}), call("pay", {"to": "a\x9bthief"})), "Paid one."]
    master_fd, slave_fd = pty.openpty()
    with open(master_fd, "wb", buffering=0) as terminal_input, open(slave_fd) as stdin:
        run = cli.start_command("run", "Pay both", stdin=stdin)
        run.wait_for_output('Allow pay {"to":"the baker"}? [y/N]')
        terminal_input.write(b"y\n")
        run.wait_for_output('Allow pay {"to":"a\\x9bthief"}? [y/N]')
        terminal_input.write(b"\n")
        assert run.wait_for_exit(0).out == "Paid one.\n"

    allowed, denied = scripted_model.requests[-1].results
    assert (allowed["content"], denied["is_error"]) == ("paid the baker", True)
    assert "pay was denied" in run.err
