"""How a run handles each stop reason, and a redrive after each dead-letter reason."""

import itertools

import pytest
from agent_loop_setup import ECHO_REPLY

from errands.testing.script import Error, Reply, call, thinking
from support.sample_replies import SEARCH_CALL, SEARCH_RESULT, build_usage

TRUNCATED_REPLY = Reply(
    "The answer is 8", call("echo", {"text": "cut"}), stop_reason="max_tokens", usage=build_usage(0.25)
)
QUANTITY_SCHEMA = {
    "type": "object",
    "properties": {"quantity": {"type": "integer", "minimum": 1}},
    "required": ["quantity"],
}


def test_tool_use_continues_the_run_even_if_the_text_claims_an_answer(runner):
    run = runner.submit_sequence(Reply("Final answer: done", call("echo", {"text": "a"})), "Done.")
    assert runner.assert_succeeds(run).turns == 2


def test_end_turn_finishes_the_run_even_if_the_text_names_a_tool(runner):
    run = runner.submit_sequence('Action: echo({"text": "a"})')
    assert runner.assert_succeeds(run, 'Action: echo({"text": "a"})').turns == 1


def test_stop_sequence_finishes_the_run(runner):
    run = runner.submit_sequence(Reply("Done.", stop_reason="stop_sequence", delta={"stop_sequence": "END"}))
    runner.assert_succeeds(run)
    assert runner.get_transcript(run) == [("answer", "Done.")]


@pytest.mark.parametrize("stop_reason", ["end_turn", "stop_sequence", "pause_turn"])
def test_call_without_stop_reason_tool_use_is_malformed_and_not_executed(runner, stop_reason):
    reply = Reply("I will pay now.", call("echo", {"text": "a"}), stop_reason=stop_reason)
    recovered_run, failing_run = runner.submit_sequence(reply, "Done."), runner.submit_sequence(reply)
    runner.assert_succeeds(recovered_run)
    assert (
        f"tool_use block, but its stop_reason is {stop_reason}"
        in runner.assert_dies(failing_run, "invalid_output").detail
    )
    assert (runner.get_transcript(recovered_run), runner.get_transcript(failing_run)) == ([("answer", "Done.")], [])


def test_foreign_call_ids_are_replayed_unchanged_and_url_safe_in_the_trail(runner):
    model_ids = ["functions.lookup:0", "a/b c", "a?b c", ".."]
    run = runner.submit_sequence(
        Reply(*(call("read_counter", id=id) for id in model_ids)), "Done.", agent="custom_with_tools"
    )
    runner.assert_succeeds(run)
    assert [result["tool_use_id"] for result in runner.get_requests(run)[1].results] == model_ids
    trail_ids = [step.tool_use_id for step in runner.list_content_steps(run) if step.kind == "action"]
    assert trail_ids == ["functions.lookup:0", "a_b_c", "a_b_c-2", "_."]


def test_truncated_reply_is_discarded_and_retried(runner):
    run = runner.submit_sequence(TRUNCATED_REPLY, Reply("Done.", usage=build_usage(1)))
    run = runner.assert_succeeds(run)
    assert (run.turns, run.usage.cost_usd, runner.get_transcript(run)) == (1, 1.25, [("answer", "Done.")])


def test_max_tokens_is_raised_twice_before_the_run_dies_as_truncated(runner):
    failing_run = runner.submit_sequence(TRUNCATED_REPLY)
    run = runner.assert_dies(failing_run, "truncated")
    assert [request.body["max_tokens"] for request in runner.get_requests(failing_run)] == [16_000, 64_000, 128_000]
    assert (run.turns, run.usage.cost_usd, runner.get_transcript(failing_run)) == (0, 0.75, [])
    assert len({event["request_id"] for event in runner.list_events(failing_run, "retry", "failure")}) == 3


@pytest.mark.parametrize(
    ("stop_reason", "delta", "reason", "expected_detail"),
    [
        ("refusal", {"stop_details": {"type": "refusal", "category": "cyber"}}, "refusal", "refused (cyber)"),
        ("refusal", {"stop_details": {"type": "refusal", "category": None}}, "refusal", "refused (request"),
        ("refusal", {"stop_details": None}, "refusal", "refused (request"),
        ("model_context_window_exceeded", {}, "context_full", "context window"),
        ("unknown_reason", {}, "model_rejected", "'unknown_reason'"),
    ],
)
def test_unusable_reply_ends_the_run_and_is_billed(runner, stop_reason, delta, reason, expected_detail):
    run = runner.submit_sequence(
        Reply("Half", call("read_counter"), stop_reason=stop_reason, delta=delta, usage=build_usage(0.5))
    )
    run = runner.assert_dies(run, reason)
    [failure] = runner.list_events(run, "failure")
    assert expected_detail in run.detail and failure["request_id"] in run.detail
    assert (len(runner.get_requests(run)), runner.get_transcript(run), run.usage.cost_usd) == (1, [], 0.5)


@pytest.mark.parametrize(("category", "cost"), [(None, 0), ("cyber", 0), ("bio", 0.5), ("a_new_one", 0.5)])
def test_refusal_without_output_is_billed_by_category(runner, category, cost):
    details = {"stop_details": {"type": "refusal", "category": category}}
    assert (
        runner.assert_dies(
            runner.submit_sequence(Reply(stop_reason="refusal", delta=details, usage=build_usage(0.5))), "refusal"
        ).usage.cost_usd
        == cost
    )


def test_malformed_reply_is_retried_twice_without_executing_its_calls(runner):
    replies = [
        Reply("Half", call("read_counter"), stop_reason="schema_enforcement_failed"),
        Reply("No call.", stop_reason="tool_use"),
        Reply(call("read_counter"), call("echo", '{"times": 12, "text": "/a/b')),
        Reply(call("echo", "[1]")),
        Reply(call("echo", '{"times": NaN}')),
        Reply(call("read_counter", id="duplicate"), call("read_counter", id="duplicate")),
        Reply(call("read_counter", id=" ")),
    ]
    for recovered_run, failing_run in [
        (runner.submit_sequence(reply, "Done."), runner.submit_sequence(reply)) for reply in replies
    ]:
        assert runner.assert_succeeds(recovered_run).turns == 1 and runner.get_transcript(recovered_run) == [
            ("answer", "Done.")
        ]
        runner.assert_dies(failing_run, "invalid_output")
        assert (len(runner.get_requests(failing_run)), runner.get_transcript(failing_run)) == (3, [])
        assert len({event["request_id"] for event in runner.list_events(failing_run, "retry", "failure")}) == 3


@pytest.mark.parametrize("blocks", [(), ("",), (" \n",), (thinking("Hm."),), (thinking("Hm."), " ")], ids=repr)
def test_reply_without_text_is_retried_once(runner, blocks):
    recovered_run, failing_run = (
        runner.submit_sequence(Reply(*blocks), ECHO_REPLY, Reply(*blocks), "Done."),
        runner.submit_sequence(Reply(*blocks)),
    )
    runner.assert_succeeds(recovered_run)
    assert ["no text" in request.text for request in runner.get_requests(recovered_run)] == [False, True, False, True]
    runner.assert_dies(failing_run, "empty_answer")
    assert len(runner.get_requests(failing_run)) == 2


@pytest.mark.parametrize(
    ("blocks", "expected_types"),
    [
        (("", call("read_counter"), " \n"), ["tool_use"]),
        ((thinking(""), call("read_counter"), "And then."), ["thinking", "tool_use", "text"]),
        ((call("read_counter"), thinking("Hm."), " "), ["tool_use"]),
    ],
)
def test_blocks_that_the_api_rejects_are_not_replayed(runner, blocks, expected_types):
    run = runner.submit_sequence(Reply(*blocks), "Done.")
    runner.assert_succeeds(run)
    assert [block["type"] for block in runner.list_replayed_blocks(run)] == expected_types


def test_unknown_and_server_blocks_are_replayed_unchanged(runner):
    cited_block = {
        "type": "text",
        "text": "High at noon.",
        "citations": [{"type": "web_search_result_location", "n": 1}],
    }
    unknown_block = {"type": "unknown_block", "frames": [1.5, None, {"é": "\0"}], "caption": None}
    first_blocks = [{"type": "redacted_thinking", "data": "Em8="}, unknown_block, SEARCH_CALL]
    second_blocks = [SEARCH_RESULT, cited_block, call("echo", {"text": "a"}, "client_call")]
    run = runner.submit_sequence(Reply(*first_blocks, stop_reason="pause_turn"), Reply(*second_blocks), "Done.")
    assert runner.assert_succeeds(run).turns == 3
    assert runner.get_requests(run)[1].body["messages"][1:] == [{"role": "assistant", "content": first_blocks}]
    assert runner.list_replayed_blocks(run) == first_blocks + second_blocks
    assert [result["tool_use_id"] for result in runner.get_requests(run)[2].results] == ["client_call"]
    assert [
        (step.kind, step.tool, step.content)
        for step in runner.list_content_steps(run)
        if step.tool_use_id == SEARCH_CALL["id"]
    ] == [
        ("action", "web_search", SEARCH_CALL["input"]),
        ("observation", "web_search", SEARCH_RESULT["content"]),
    ]


def test_server_call_is_paired_with_its_result_in_the_next_turn(runner):
    error_result = SEARCH_RESULT | {"content": {"type": "web_search_tool_result_error", "error_code": "unavailable"}}
    run = runner.submit_sequence(Reply(SEARCH_CALL, call("read_counter")), Reply(error_result, "Done."))
    runner.assert_succeeds(run)
    assert [(step.turn, step.is_error) for step in runner.list_content_steps(run) if step.tool == "web_search"] == [
        (1, None),
        (2, True),
    ]


def test_answer_is_the_text_after_the_last_server_call(runner):
    run = runner.submit_sequence(Reply("Let me look.", SEARCH_CALL, SEARCH_RESULT, "High", " ", "at noon."))
    runner.assert_succeeds(run, "High at noon.")
    assert [kind for kind, _ in runner.get_transcript(run)] == ["thought", "action", "observation", "answer"]


def test_endless_pause_turn_stops_at_max_turns(runner):
    run = runner.submit_sequence(
        Reply("Still going.", thinking("Hm."), stop_reason="pause_turn"), limits={"max_turns": 4}
    )
    assert runner.assert_dies(run, "max_turns").turns == len(runner.get_requests(run)) == 4


@pytest.mark.parametrize("expiry", [{"expires_at": "2100-01-01T00:00:00Z"}, {"expires_at": "2020-01-01T00:00:00Z"}, {}])
def test_container_is_reused_regardless_of_expires_at(runner, expiry):
    container = {"id": "box", **expiry}
    run = runner.submit_sequence(
        Reply(call("read_counter"), delta={"container": container}),
        Reply(call("read_counter"), delta={"container": None}),
        "Ok",
    )
    runner.assert_succeeds(run, "Ok")
    assert [request.body.get("container") for request in runner.get_requests(run)] == [None, "box", "box"]


def test_overlapping_stream_blocks_are_parsed(runner):
    run = runner.submit_sequence(
        Reply("Two.", call("read_counter"), call("echo", {"text": "a"}), fault="overlap"), Reply("Ok", fault="overlap")
    )
    runner.assert_succeeds(run, "Ok")
    assert [block.get("input") for block in runner.list_replayed_blocks(run)] == [None, {}, {"text": "a"}]


def test_answer_that_violates_the_schema_is_corrected(runner):
    run = runner.submit_sequence(
        "Quantity four.", '{"quantity": 0}', Reply("Here it is:", '{"quantity": 4}'), output_schema=QUANTITY_SCHEMA
    )
    assert runner.assert_succeeds(run, '{"quantity": 4}').output == {"quantity": 4}
    assert "it is not JSON" in runner.get_requests(run)[1].text
    assert "quantity: 0 is less than the minimum of 1" in runner.get_requests(run)[2].text


@pytest.mark.parametrize(
    "answer", ["{}", '{"quantity": NaN}', '{"quantity": "\\ud800"}', '{"quantity": 1} or so', "[" * 70]
)
def test_repeatedly_invalid_answer_is_invalid_output(runner, answer):
    run = runner.submit_sequence(answer, output_schema=QUANTITY_SCHEMA)
    assert runner.assert_dies(run, "invalid_output").turns == len(runner.get_requests(run)) == 3


DEAD_LETTER_CASES = [
    ("max_turns", ECHO_REPLY, {"limits": {"max_turns": 2}}),
    ("max_turns", Reply("Wait.", stop_reason="pause_turn"), {"limits": {"max_turns": 2}}),
    ("max_turns", Reply(), {"limits": {"max_turns": 1}}),
    ("max_cost_usd", Reply(call("read_counter"), usage=build_usage(1)), {"limits": {"max_cost_usd": 1}}),
    ("max_seconds", Reply("Half", fault="pings"), {"limits": {"max_seconds": 1}}),
    ("max_repeats", ECHO_REPLY, {"limits": {"max_repeats": 4}}),
    ("refusal", Reply("Half", stop_reason="refusal"), {}),
    ("truncated", TRUNCATED_REPLY, {}),
    ("context_full", Reply(call("read_counter"), stop_reason="model_context_window_exceeded"), {}),
    ("empty_answer", Reply(thinking("Hm.")), {}),
    ("invalid_output", Reply("No.", thinking("Hm.")), {"output_schema": QUANTITY_SCHEMA}),
    ("invalid_output", Reply(call("echo", "{")), {}),
    ("model_rejected", Error(400), {}),
    ("model_unavailable", Error(500, retry_after=3600), {}),
    ("unknown_outcome", Reply(call("send_request", id="lost"), call("read_counter")), {}),
]


def test_request_after_redrive_is_valid_for_every_dead_reason(runner):
    script_prefixes = (), (Reply(thinking("Hm."), call("read_counter")),)
    cases = [
        (runner.submit_sequence(*prefix, reply, **options), reason, note)
        for (reason, reply, options), prefix, note in itertools.product(
            DEAD_LETTER_CASES, script_prefixes, (None, "Try quantity 4.")
        )
    ]
    for run, reason, _ in cases:
        if reason == "model_unavailable":
            runner.skip_backoff(run)
    for run, reason, note in cases:
        run = runner.assert_dies(run, reason)
        resolve = {unknown_call.tool_use_id: {"result": "seen"} for unknown_call in run.unknown_calls}
        runner.redrive(run, '{"quantity": 4}', note=note, resolve=resolve, limits={"max_seconds": 60})
    for run, _, note in cases:
        runner.assert_succeeds(run, '{"quantity": 4}')
        assert runner.get_requests(run)[-1].text.count("A note from an operator: Try quantity 4.") == bool(note)


def test_redrive_note_is_deferred_until_an_open_server_call_has_its_result(runner):
    run = runner.submit_sequence(Reply(SEARCH_CALL, call("read_counter")), limits={"max_turns": 1})
    runner.assert_dies(run, "max_turns")
    runner.assert_succeeds(
        runner.redrive(
            run, Reply(SEARCH_RESULT, call("read_counter")), ECHO_REPLY, "Done.", note="Hurry.", limits={"max_turns": 9}
        )
    )
    assert ["Hurry." in request.text for request in runner.get_requests(run)] == [False, False, True, False]


def test_redrive_to_another_model_resets_the_retry_count(runner):
    run = runner.submit_sequence(Reply())
    runner.assert_dies(run, "empty_answer")
    run = runner.assert_succeeds(runner.redrive(run, Reply(), "Done.", model="claude-haiku-5-5"))
    assert run.model == "claude-haiku-5-5"
    assert [request.body["model"] for request in runner.get_requests(run)] == ["claude-sonnet-5-6"] * 2 + [
        run.model
    ] * 2
