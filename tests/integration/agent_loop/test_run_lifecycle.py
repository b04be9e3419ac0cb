"""A run from its goal to an audited answer or a dead letter."""

import json
import shutil
import socket
from urllib.parse import urlsplit

import pytest
from agent_loop_setup import CONFIG, ECHO_REPLY, WORKER_OPTIONS

from errands.testing.process import wait_until
from errands.testing.script import Error, Reply, call, thinking

CACHE_CONTROL = {"type": "ephemeral"}


def test_goal_without_tool_calls_takes_one_turn(runner):
    run = runner.submit_sequence(Reply(thinking("I know this."), "828 m."))
    run = runner.assert_succeeds(run, "828 m.")
    assert (run.turns, len(runner.get_requests(run)), run.model) == (1, 1, "claude-sonnet-5-6")
    assert runner.get_transcript(run) == [("thought", "I know this."), ("answer", "828 m.")]


def test_calls_run_concurrently_and_results_keep_their_ids(runner):
    inputs_by_id = {
        "a": {"name": "last", "after": "broken"},
        "b": {"name": "broken", "after": "first"},
        "c": {"name": "first"},
    }
    run = runner.submit_sequence(
        Reply(*(call("finish_after", input, id) for id, input in inputs_by_id.items())), "Done."
    )
    runner.assert_succeeds(run)
    expected_results = [
        ("a", "last finished", False),
        ("b", "RuntimeError: the call failed", True),
        ("c", "first finished", False),
    ]
    sent_results = runner.get_requests(run)[1].results
    assert [
        (result["tool_use_id"], result["content"], result.get("is_error", False)) for result in sent_results
    ] == expected_results
    assert (
        sorted(
            (step.tool_use_id, step.content, step.is_error)
            for step in runner.list_content_steps(run)
            if step.kind == "observation"
        )
        == expected_results
    )


@pytest.fixture
def two_turn_run(runner):
    first_usage = {"input_tokens": 1000, "output_tokens": 200, "cache_creation_input_tokens": 4000}
    second_usage = {"input_tokens": 50, "output_tokens": 30, "cache_read_input_tokens": 4000}
    run = runner.submit_sequence(
        Reply(thinking("Hm."), "I will ask.", call("echo", {"text": "a\0b"}, "one"), usage=first_usage),
        Reply("Done.", usage=second_usage),
    )
    return runner.assert_succeeds(run)


def test_every_step_is_stored_as_a_row(deployment, runner, two_turn_run):
    run = two_turn_run
    assert [
        (step.turn, step.kind, step.content, step.tool_use_id, step.tool) for step in runner.list_content_steps(run)
    ] == [
        (0, "goal", run.goal, None, None),
        (1, "thought", "Hm.", None, None),
        (1, "thought", "I will ask.", None, None),
        (1, "action", {"text": "a\0b"}, "one", "echo"),
        (1, "observation", "a\0b", "one", "echo"),
        (2, "answer", "Done.", None, None),
    ]
    steps = deployment.client.steps(run)
    rows = deployment.execute_sql("SELECT seq, kind FROM errands.steps WHERE run_id = :id ORDER BY seq", id=run.id)
    assert [tuple(row) for row in rows] == [(seq, step.kind) for seq, step in enumerate(steps, 1)]
    assert run.head_hash == steps[-1].hash


def test_usage_is_recorded_per_turn_and_summed_on_the_run(runner, two_turn_run):
    run = two_turn_run
    # The scripted model reports usage twice, like the real API: in `message_start` and in `message_delta`.
    turn_usages = [tuple(reply["usage"].values()) for reply in runner.list_events(run, "reply")]
    assert turn_usages == [(1000, 200, 0, 4000, 0.014), (50, 30, 4000, 0, 0.0008)]
    assert tuple(run.usage.model_dump().values()) == (1050, 230, 4000, 4000, pytest.approx(0.0148))
    assert len({reply["request_id"] for reply in runner.list_events(run, "reply")}) == 2


def test_request_enables_summarized_thinking_and_caching(runner):
    run = runner.submit_sequence(*[Reply(thinking("Hm."), call("read_counter"))] * 2, "Done.")
    runner.assert_succeeds(run)
    body = dict(runner.get_requests(run)[0].body)
    del body["messages"]
    assert [tool["name"] for tool in body.pop("tools")] == ["echo", "read_counter", "finish_after", "send_request"]
    assert body == {
        "model": "claude-sonnet-5-6",
        "max_tokens": 16_000,
        "stream": True,
        "thinking": {"type": "adaptive", "display": "summarized"},
        "cache_control": CACHE_CONTROL,
        "system": [{"type": "text", "text": "You answer questions about orders.", "cache_control": CACHE_CONTROL}],
    }


def test_later_requests_only_append_messages(runner):
    run = runner.submit_sequence(*[Reply(thinking("Hm."), call("read_counter"))] * 2, "Done.")
    runner.assert_succeeds(run)
    first, second, third = (dict(request.body) for request in runner.get_requests(run))
    histories = [body.pop("messages") for body in (first, second, third)]
    assert first == second == third
    assert histories[0] == [{"role": "user", "content": [{"type": "text", "text": run.goal}]}]
    assert histories == [histories[2][:length] for length in (1, 3, 5)]
    assert [block["type"] for block in runner.list_replayed_blocks(run)] == ["thinking", "tool_use"] * 2


def test_request_uses_the_agent_settings(runner):
    run = runner.submit_sequence("7", agent="high_effort")
    assert runner.assert_succeeds(run, "7").output == 7
    body = runner.get_requests(run)[0].body
    assert body["max_tokens"] == 500
    assert body["output_config"] == {"effort": "high", "format": {"type": "json_schema", "schema": {"type": "integer"}}}


def test_request_uses_the_model_settings(runner):
    run = runner.submit_sequence("Done.", agent="custom")
    runner.assert_succeeds(run)
    body = runner.get_requests(run)[0].body
    assert body["max_tokens"] == 8000 and not body.keys() & {"thinking", "system", "tools", "output_config"}


def test_turn_longer_than_the_cache_lookback_gets_a_breakpoint(runner):
    run = runner.submit_sequence(ECHO_REPLY, Reply(*[call("read_counter")] * 10), ECHO_REPLY, "Done.")
    runner.assert_succeeds(run)
    breakpoint_indexes = [
        [index for index, message in enumerate(request.body["messages"]) if "cache_control" in message["content"][-1]]
        for request in runner.get_requests(run)
    ]
    assert breakpoint_indexes == [[], [], [2], []]


def test_max_turns_creates_a_logged_and_counted_dead_letter(deployment, runner):
    def get_dead_letter_count():
        return deployment.api.get_metric("errands_dead_letters", agent="turn_limited", reason="max_turns")

    run = runner.submit_sequence(
        Reply("Final answer: done", call("read_counter")), agent="turn_limited", limits={"max_turns": 3}
    )
    run = runner.assert_dies(run, "max_turns")
    assert (run.turns, len(runner.get_requests(run))) == (3, 3)
    earlier_steps = runner.list_content_steps(run)
    assert [step.kind for step in earlier_steps[1:]] == ["thought", "action", "observation"] * 3
    [line] = wait_until(
        lambda: [
            entry
            for entry in deployment.workers[-1].read_logs()
            if entry.get("run_id") == run.id and entry["level"] == "error"
        ]
    )
    assert (line["event"], line["reason"], line["turns"]) == ("dead letter", "max_turns", 3)
    wait_until(lambda: get_dead_letter_count() == 1)
    runner.assert_succeeds(runner.redrive(run, "Done."))
    wait_until(lambda: get_dead_letter_count() == 0)


def test_redrive_continues_from_the_last_step(runner):
    run = runner.submit_sequence(Reply("Final answer: done", call("read_counter")), limits={"max_turns": 3})
    runner.assert_dies(run, "max_turns")
    earlier_steps = runner.list_content_steps(run)

    run = runner.assert_dies(runner.redrive(run), "max_turns")
    assert (run.turns, run.limits.max_turns, len(runner.get_requests(run))) == (6, 6, 6)
    assert (
        runner.get_requests(run)[3].turn == 3
        and runner.get_requests(run)[3].results[0]["content"] == earlier_steps[-1].content
    )
    assert runner.assert_succeeds(runner.redrive(run, "Done.", limits={"max_turns": 7})).turns == 7
    assert runner.list_content_steps(run)[: len(earlier_steps)] == earlier_steps


@pytest.fixture
def logged_run(deployment, runner):
    """A succeeded run whose content is marked with "canary". It and a marked dead letter have both been logged."""
    calls = call("echo", {"text": "canary-input"}, "valid"), call("canary-name"), call("echo", {"canary-key": 1})
    run = runner.submit_sequence(
        Error(500, message="canary-error", retry_after=0), Reply(thinking("canary-thought"), *calls), "canary-answer"
    )
    dead_run = runner.submit_sequence('"canary-output"', agent="high_effort")
    runner.assert_succeeds(run, "canary-answer")
    assert "canary-output" in runner.assert_dies(dead_run, "invalid_output").detail
    worker, run_ids = deployment.workers[-1], (run.id, dead_run.id)
    wait_until(lambda: sum(line.get("run_id") in run_ids and "turns" in line for line in worker.read_logs()) == 2)
    return run


def test_log_lines_have_the_run_id_turn_and_call_id(deployment, logged_run):
    lines = [line for line in deployment.workers[-1].read_logs() if line.get("run_id") == logged_run.id]
    assert [(line["event"], line["turn"]) for line in lines if "tool_use_id" not in line] == [
        ("model request failed", 1),
        ("turn", 1),
        ("turn", 2),
        ("run succeeded", 2),
    ]
    logged_calls = [(line["tool_use_id"], line["tool"], line["turn"]) for line in lines if line["event"] == "call"]
    assert ("valid", "echo", 1) in logged_calls


def test_all_log_lines_are_json_including_those_of_libraries(deployment, logged_run):
    address = urlsplit(deployment.url)
    with socket.create_connection((address.hostname, address.port)) as connection:
        connection.sendall(b"not HTTP\r\n\r\n")  # Makes uvicorn log a warning.
        connection.recv(1024)
    for process, library in ((deployment.workers[0], "celery"), (deployment.api, "uvicorn")):
        assert any(line.get("logger", "").startswith(library) for line in process.read_logs())
    for process in (deployment.workers[-1], deployment.api):
        lines = process.log.read_text().split("\n")[:-1]
        assert all({"event", "level"} <= json.loads(line).keys() for line in lines)


def test_logs_contain_no_content_or_keys(deployment, logged_run):
    api_keys = deployment.env["ANTHROPIC_API_KEY"], deployment.env["ERRANDS_API_KEY"]
    for process in (deployment.workers[-1], deployment.api):
        for private_text in ("canary", logged_run.goal, *api_keys):
            assert private_text not in process.log.read_text()


def test_run_keeps_its_model_prompt_and_tools_across_a_deploy(deployment, runner, tmp_path):
    started_run = runner.submit_sequence(
        Reply(thinking("Hm."), call("echo", {"text": "a"})), agent="redeployed", limits={"max_turns": 1}
    )
    unstarted_run = runner.submit_sequence(Error(400), agent="redeployed")
    unpriced_run = runner.submit_sequence(ECHO_REPLY, agent="redeployed", limits={"max_turns": 1})
    runner.assert_dies(started_run, "max_turns")
    runner.assert_dies(unstarted_run, "model_rejected")
    runner.assert_dies(unpriced_run, "max_turns")
    runner.assert_dies(runner.redrive(unpriced_run, model="retired-model"), "max_turns")
    config = CONFIG.read_text().replace("agents.redeployed", "agents.former").replace("retired-model", "other-model")
    config += '[agents.redeployed]\nmodel = "claude-haiku-5-5"\nsystem = "You are new."\n'
    config += 'tools = ["agent_loop_tools:read_counter"]'
    (tmp_path / "errands.toml").write_text(config)
    shutil.copy(CONFIG.with_name("agent_loop_tools.py"), tmp_path)
    deployment.workers[-1].terminate()
    deployment.start_worker(*WORKER_OPTIONS, ERRANDS_CONFIG=str(tmp_path / "errands.toml"))
    deployment.workers[-2].wait()

    runner.assert_succeeds(runner.redrive(started_run, ECHO_REPLY, "Done.", limits={"max_turns": 3}))
    old_body, _, new_body = (request.body for request in runner.get_requests(started_run))
    assert new_body | {"messages": new_body["messages"][:1]} == old_body
    assert runner.get_requests(started_run)[-1].results[0]["content"].startswith("There is no tool 'echo'")
    assert runner.assert_succeeds(runner.redrive(unstarted_run, "Done.")).model == "claude-haiku-5-5"
    assert runner.get_requests(unstarted_run)[-1].body["system"][0]["text"] == "You are new."
    assert (
        "'retired-model' has no price"
        in runner.assert_dies(runner.redrive(unpriced_run, "Done."), "model_rejected").detail
    )
    assert len(runner.get_requests(unpriced_run)) == 2
