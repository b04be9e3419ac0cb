"""The stored form of events, which is hashed into trails."""

import json
from pathlib import Path

import msgspec
import pytest

from errands.domain import events
from errands.domain.events import EVENT_CLASSES, decode_event, encode_event
from errands.domain.steps import StepRecord, build_event_step

RELEASED_EXPORT = Path(__file__).parents[1] / "e2e" / "upgrade" / "first.jsonl"
STORED_TAGS = """
    approval approval_request attachment cancel claim death failure handoff interrupted notice omission redact redrive
    reply rerun resolve retry start submit takeover tool_error tool_retry unknown version"""
NON_STRING_VALUES = {
    "alone": True,
    "approve": False,
    "block": {"type": "image", "source": {"type": "file", "file_id": "f"}},
    "container": {"id": "c", "expires_at": None},
    "dismissed_calls": ["a"],
    "empty": True,
    "events": [events.EventSummary(seq=2, type="submit", by="operator", limits={"max_turns": 3})],
    "idempotent": True,
    "limits": {"max_turns": 30, "max_cost_usd": 5.0},
    "metadata": {"z": None, "a": [1]},
    "output_schema": {"type": "object"},
    "paths": ["messages.0.content.0"],
    "seconds": 0,
    "seconds_worked": 1.5,
    "unknown_seqs": [7],
    "usage": {"input_tokens": 3, "cost_usd": 0.25},
    "wait": 2.0,
}


def build_event(tag, *, has_optional_fields):
    fields = msgspec.structs.fields(EVENT_CLASSES[tag])
    names = [field.name for field in fields if field.required or has_optional_fields]
    return EVENT_CLASSES[tag](**{name: NON_STRING_VALUES.get(name, f"{name} \0 📦") for name in names})


def test_tags_are_exactly_the_stored_ones():
    assert sorted(EVENT_CLASSES) == STORED_TAGS.split()


def test_every_tagged_class_is_registered():
    classes = [each for each in vars(events).values() if isinstance(each, type) and issubclass(each, events.BaseEvent)]
    assert {each for each in classes if hasattr(each, "template")} == set(EVENT_CLASSES.values())


@pytest.mark.parametrize("has_optional_fields", [False, True])
@pytest.mark.parametrize("tag", EVENT_CLASSES)
def test_event_round_trips_through_its_stored_bytes(tag, has_optional_fields):
    event = build_event(tag, has_optional_fields=has_optional_fields)
    stored_body = build_event_step(event).body
    decoded_event = StepRecord("event", stored_body).event
    assert (decoded_event, build_event_step(decoded_event).body) == (event, stored_body)


@pytest.mark.parametrize(
    ("event", "expected_prefix"),
    [
        (events.Rerun(by="operator"), b'{"type":"rerun"'),
        (events.Cancel(by="operator", note="x"), b'{"type":"cancel","by":"operator"'),
    ],
)
def test_body_starts_with_the_prefix_that_sql_matches(event, expected_prefix):
    assert build_event_step(event).body.startswith(expected_prefix)


def test_non_idempotent_start_has_the_exact_body_that_sql_matches():
    assert build_event_step(events.CallStart()).body == b'{"type":"start"}'


def test_every_released_event_decodes_without_losing_a_field():
    steps = [*json.loads(line).get("steps", []) for line in RELEASED_EXPORT.read_bytes().splitlines()]
    bodies = [json.loads(step["body"]) for step in steps if step["kind"] == "event" and step["body"]]
    assert bodies
    for body in bodies:
        assert (event := decode_event(body)), body
        assert encode_event(event) == {name: value for name, value in body.items() if value is not None}


def test_unknown_tag_decodes_to_none():
    assert decode_event({"type": "from_a_later_release"}) is None


@pytest.mark.parametrize("body", [{}, {"type": ["claim"]}, {"type": "claim"}, {"type": "claim", "worker": 1}])
def test_malformed_event_decodes_to_none(body):
    assert decode_event(body) is None


def test_unknown_field_is_ignored():
    assert decode_event({"type": "claim", "worker": "a", "added_later": 1}) == events.Claim(worker="a")
