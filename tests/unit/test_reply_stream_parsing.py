"""A reply is parsed identically however its stream is chunked."""

import json
import random
from itertools import pairwise

import pytest

from errands.providers.stream_parser import ModelReply
from errands.testing import script, wire
from support.sample_replies import SEARCH_CALL, SEARCH_RESULT

TEXT_FRAGMENTS = ["a", " ", "é", "🚢", "\0", "\n", "\r", "\u2028", '"', "\\", "data: {", "}"]
START_EVENT = {"type": "message_start", "message": {"usage": {"input_tokens": 9, "output_tokens": 1}}}
STOP_EVENT = {"type": "message_stop"}


def generate_message(rng):
    def generate_text():
        return "".join(rng.choices(TEXT_FRAGMENTS, k=rng.randrange(12)))

    blocks = [
        generate_text(),
        {
            "type": "text",
            "text": generate_text(),
            "citations": [{"cited_text": generate_text()}, {"cited_text": generate_text()}],
        },
        script.thinking(generate_text()),
        {"type": "redacted_thinking", "data": generate_text()},
        script.call("echo", {generate_text(): [generate_text(), 1.5, None]}),
        script.call("read_counter"),
        {"type": "unknown_block", "caption": None},
        SEARCH_CALL,
        SEARCH_RESULT,
    ]
    fault = rng.choice([None, "overlap"])
    reply = script.Reply(*rng.choices(blocks, k=rng.randrange(8)), chunk=rng.randint(1, 9), fault=fault)
    message = wire.build_message(reply, None, "a-model", 1234)
    return message, "".join(wire.format_stream(message, reply))


def encode_stream(stream, rng):
    """Encode `stream` in a random valid SSE syntax, with non-ASCII characters unescaped."""
    lines = []
    for line in stream.split("\n"):
        if line.startswith("data: "):
            line = rng.choice(["data: ", "data:"]) + json.dumps(json.loads(line[6:]), ensure_ascii=False)
        elif not line:
            line = rng.choice(["", "", "\n: a comment\n", '\ndata: {"type": "unknown_event", "index": 0}\n'])
        lines.append(line)
    return "\n".join(lines).replace("\n", rng.choice(["\n", "\r\n"])).encode()


def parse_chunks(data, split_offsets=()):
    reply = ModelReply()
    for start, end in pairwise([0, *sorted(split_offsets), len(data)]):
        reply.feed_chunk(data[start:end])
    return reply


def encode_events(*events):
    return b"".join(
        b"data: %s\n\n" % (event if isinstance(event, bytes) else json.dumps(event).encode()) for event in events
    )


def test_message_round_trips_with_any_chunking():
    for seed in range(150):
        rng = random.Random(seed)
        message, stream = generate_message(rng)
        data = encode_stream(stream, rng)
        for split_offsets in ((), range(len(data)), rng.choices(range(len(data)), k=rng.randint(1, 40))):
            reply = parse_chunks(data, split_offsets)
            actual = reply.is_complete, reply.stop_reason, reply.build_blocks(), reply.usage
            assert actual == (True, message["stop_reason"], message["content"], message["usage"]), seed


def test_truncated_stream_is_incomplete():
    data = generate_message(random.Random(3))[1].encode().rstrip()
    assert parse_chunks(data + b"\n").is_complete
    assert not any(parse_chunks(data[:end]).is_complete for end in range(0, len(data), 7))


@pytest.mark.parametrize("final_event", [STOP_EVENT, {"type": "error", "error": {"type": "api_error"}}])
def test_events_after_the_final_event_are_ignored(final_event):
    data = encode_events(
        START_EVENT, final_event, {"type": "message_delta", "delta": {"stop_reason": "end_turn"}}, b"{garbage"
    )
    for offset in range(len(data)):
        reply = parse_chunks(data, [offset])
        assert (reply.is_complete, reply.stop_reason, reply.error) == (True, None, final_event.get("error"))


def test_usage_is_kept_when_invalid_json_follows_in_the_same_chunk():
    reply = ModelReply()
    with pytest.raises(ValueError, match="Expecting"):
        reply.feed_chunk(encode_events(START_EVENT, b"{garbage", STOP_EVENT))
    assert (reply.is_complete, reply.usage["input_tokens"]) == (False, 9)


def test_later_usage_overrides_earlier_usage_unless_null():
    totals = {"input_tokens": None, "output_tokens": 7}
    reply = parse_chunks(encode_events(START_EVENT, {"type": "message_delta", "delta": {}, "usage": totals}))
    assert reply.usage == {"input_tokens": 9, "output_tokens": 7}


def test_null_fields_are_removed_from_blocks():
    block = {"type": "text", "text": "Hi", "citations": None}
    reply = parse_chunks(encode_events({"type": "content_block_start", "index": 0, "content_block": block}))
    assert reply.build_blocks() == [{"type": "text", "text": "Hi"}]
