"""Rebuilding a run's state and conversation from its steps."""

import json
import random
from dataclasses import replace

import pytest

from errands.domain import events
from errands.domain.hash_chain import extend_chain
from errands.domain.run_state import RunState
from errands.domain.steps import StepRecord, build_event_step, build_observation

RUN_ID = "01a2e725-0e49-7253-90c0-b01a2917e2f6"
TEXTS = ["plain", "NUL \0", "📦 \u2028", 'quote " and \\', '"}]}']
IMAGE = {"type": "image", "source": {"type": "url", "url": "https://example.com/a.png"}}


def build_text(text):
    return {"type": "text", "text": text}


def build_action(tool_use_id, block_type="tool_use", **input):
    block = {"type": block_type, "id": tool_use_id, "name": "send", "input": input}
    return StepRecord.from_data("action", block, tool_use_id, "send")


def build_reply(stop_reason="tool_use", **fields):
    return build_event_step(events.Reply(stop_reason=stop_reason, **fields))


def build_redrive(note=None, **fields):
    return build_event_step(events.Redrive(by="operator", note=note, **{"limits": {}} | fields))


def build_trail(*steps):
    goal = StepRecord.from_data("goal", build_text("Goal"))
    trail = [goal, build_event_step(events.Submit(by="operator", limits={"max_turns": 30})), *steps]
    extend_chain(RUN_ID, 0, 0, bytes(32), trail)
    return trail


def reload_steps(steps):
    """Copies without the cached body and event, as the store returns them."""
    return [replace(step, _data=None, _event=None) for step in steps]


def replay_steps(*steps):
    return RunState(reload_steps(build_trail(*steps)))


def parse_messages(state):
    return list(map(json.loads, state.conversation.build_messages()))


def capture_state(state):
    fields = {name: value for name, value in vars(state).items() if name != "conversation" and name[0] != "_"}
    return state.conversation.build_messages(), repr(fields)


def generate_interruption(rng):
    takeover, claim = events.Takeover(worker="b", lost="a"), events.Claim(worker="b", alone=rng.choice([None, True]))
    death = build_event_step(events.Death(reason="max_turns", detail="limit", seconds_worked=rng.random()))
    retry = build_event_step(events.Retry(cause="server", wait=rng.random(), error="500"))
    interruptions = [*map(build_event_step, [takeover, claim])], [death, build_redrive(rng.choice(TEXTS))], [retry]
    return rng.choice([[], [], *interruptions])


def generate_turn(rng, turn):
    yield from generate_interruption(rng)
    usage = {"cost_usd": rng.random() / 100}
    if rng.random() < 0.15:
        yield build_reply("end_turn", empty=True, usage=usage)
        yield build_event_step(events.Notice(cause="empty", text="Reply with an answer."))
        return
    if rng.random() < 0.15:
        yield build_event_step(events.Omission(cause="media", paths=["messages.0.content.0"], error="rejected"))
    yield build_reply(usage=usage)
    yield StepRecord.from_data("thought", {"type": "thinking", "thinking": rng.choice(TEXTS), "signature": "c2ln"})
    call_count = rng.choice([1, 1, 2, 3, 11])
    actions = [build_action(f"{turn}-{index}", z=rng.choice(TEXTS), a=1.0) for index in range(call_count)]
    yield from actions
    for action in rng.sample(actions, call_count):
        yield build_event_step(events.CallStart(idempotent=rng.choice([None, True])), action)
        yield from generate_interruption(rng)
        if is_error := rng.random() < 0.3:
            yield build_event_step(events.ToolFailure(), action)
        yield build_observation(action, rng.choice(TEXTS), is_error)


def generate_trail(seed):
    rng = random.Random(seed)
    attachment = build_event_step(events.GoalAttachment(block=IMAGE))
    return build_trail(attachment, *[*generate_turn(rng, turn) for turn in range(4)])


@pytest.mark.parametrize("seed", range(15))
def test_replay_of_every_stored_prefix_equals_the_live_state(seed):
    trail, live_state = generate_trail(seed), RunState()
    for length, step in enumerate(trail, 1):
        live_state.apply_step(step)
        assert capture_state(RunState(reload_steps(trail[:length]))) == capture_state(live_state), length


@pytest.mark.parametrize("seed", range(15))
def test_run_resumed_at_any_step_ends_with_the_same_messages(seed):
    trail = generate_trail(seed)
    expected_messages = RunState(trail).conversation.build_messages()
    for length in range(len(trail)):
        state = RunState([*reload_steps(trail[:length]), *trail[length:]])
        assert state.conversation.build_messages() == expected_messages, length


def test_results_are_in_call_order_regardless_of_completion_order():
    first, second = build_action("a"), build_action("b")
    state = replay_steps(build_reply(), first, second, build_observation(second, "2"), build_observation(first, "1"))
    assert [block["content"] for block in parse_messages(state)[-1]["content"]] == ["1", "2"]


def test_attachment_precedes_the_goal():
    state = replay_steps(build_event_step(events.GoalAttachment(block=IMAGE)))
    assert parse_messages(state) == [{"role": "user", "content": [IMAGE, build_text("Goal")]}]


def test_empty_reply_adds_no_message():
    assert parse_messages(replay_steps(build_reply("end_turn", empty=True))) == parse_messages(replay_steps())


def test_calls_without_an_observation_are_open():
    actions = [build_action(tool_use_id) for tool_use_id in "abc"]
    state = replay_steps(build_reply(), *actions, build_observation(actions[1], "done"))
    assert [call.action.tool_use_id for call in state.open_calls] == ["a", "c"]


def test_server_call_is_not_an_open_call():
    assert replay_steps(build_reply("pause_turn"), build_action("a", "server_tool_use")).open_calls == []


@pytest.mark.parametrize(
    ("call_events", "is_unknown"),
    [
        pytest.param([], False, id="not-started"),
        pytest.param([events.CallStart()], True, id="started"),
        pytest.param([events.CallStart(idempotent=True)], False, id="idempotent"),
        pytest.param([events.CallStart(), events.Rerun(by="operator")], False, id="rerun"),
        pytest.param([events.CallStart(), events.Rerun(by="operator"), events.CallStart()], True, id="restarted"),
    ],
)
def test_open_call_is_unknown_only_after_a_non_idempotent_start(call_events, is_unknown):
    action = build_action("a")
    state = replay_steps(build_reply(), action, *(build_event_step(event, action) for event in call_events))
    assert state.unknown_actions == [action] * is_unknown


def test_observed_call_is_not_unknown():
    action = build_action("a")
    start = build_event_step(events.CallStart(), action)
    assert replay_steps(build_reply(), action, start, build_observation(action, "sent")).unknown_actions == []


def test_redrive_note_follows_the_results_of_calls_that_were_open():
    action = build_action("a")
    state = replay_steps(build_reply(), action, build_redrive("Use B."), result := build_observation(action, "sent"))
    assert parse_messages(state)[-1]["content"] == [result.data, build_text("A note from an operator: Use B.")]


def test_redrive_note_appears_once_in_later_turns():
    action = build_action("a")
    state = replay_steps(build_redrive("Use B."), build_reply(), action, build_observation(action, "sent"))
    assert [message.count(b"Use B.") for message in state.conversation.build_messages()] == [1, 0, 0]


def test_redrive_without_a_note_changes_no_message():
    assert parse_messages(replay_steps(build_redrive())) == parse_messages(replay_steps())


def test_redrive_replaces_the_limits_and_the_model():
    version = build_event_step(events.Version(model="old", digest="0"))
    state = replay_steps(version, build_redrive(limits={"max_turns": 60}, model="new"))
    assert (state.limits, state.model) == ({"max_turns": 60}, "new")


def test_unknown_event_raises_with_its_seq():
    with pytest.raises(ValueError, match="step 3 "):
        replay_steps(StepRecord.from_data("event", {"type": "from_a_later_release"}))
