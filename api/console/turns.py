"""Part of a trail, arranged for reading: turn by turn, with each observation beside its action."""

from dataclasses import dataclass, field
from datetime import datetime
from itertools import groupby
from typing import ClassVar

from pydantic_core import from_json

from errands.domain.event_descriptions import ROUTINE_EVENT_TYPES, describe_event, get_redacted_events
from errands.domain.json_codec import encode_json
from errands.domain.types import Usage
from errands.schemas.responses import Run, Step
from errands.services.run_reads import convert_step
from errands.store.database import Database
from errands.store.step_queries import list_steps, list_truncated_steps

_READ = 4000  # Characters of each body: a step may hold megabytes.
_WAITS = ("retry", "handoff")  # A long outage leaves thousands of these in one turn.
_WAITS_SHOWN = 10


class Excerpt(Step):
    cut: bool
    on_server: bool
    """Part of a server call, which runs within the model's turn and has no times of its own."""


@dataclass(slots=True)
class Call:
    kind: ClassVar = "call"
    first: Excerpt
    """Its action, or the observation of a server call that began in an earlier turn."""
    began: datetime | None
    ended: datetime | None = None
    started: bool = False
    observation: Excerpt | None = None
    events: list[Excerpt] = field(default_factory=list)


@dataclass(slots=True)
class Turn:
    number: int
    at: datetime
    seq: int
    """Of its last step."""
    seconds: float | None = None
    usage: Usage | None = None
    parts: list[Excerpt | Call] = field(default_factory=list)
    calls: dict[str, Call] = field(default_factory=dict)
    waits_left_out: int = 0
    axis: tuple[datetime, float] | None = None
    """When its first call began, and the seconds until its last one ended."""

    def bar(self, call: Call) -> tuple[float, float]:
        """The start and the width of a call on the axis, in percent."""
        assert self.axis and call.began
        origin, seconds = self.axis
        start, end = ((time - origin).total_seconds() / seconds * 99 for time in (call.began, call.ended or origin))
        return round(start, 1), round((end if call.ended else 99) - start + 1, 1)


async def read(database: Database, run: Run, first: int, last: int) -> list[Turn]:
    """Those turns, as they stood when the run was read. Turn 0 is whatever came before the first reply."""
    kept = get_redacted_events((await list_steps(database, run.id, run.seq - 1))[0].data) if run.redacted else {}
    excerpts = []
    for found in await list_truncated_steps(database, run.id, range(first, last + 1), run.seq, _READ):
        body = (found.body or b"").decode()
        cut = len(body) == _READ
        if found.kind == "answer":  # The run has its text.
            found.body = None
        elif cut:
            found.body = encode_json(from_json(body, allow_partial="trailing-strings"))
        on_server = found.data.get("type", "").endswith(("_tool_use", "_tool_result"))
        excerpts.append(excerpt := Excerpt(**dict(convert_step(found)), cut=cut, on_server=on_server))
        excerpt.content = kept.get(found.seq, excerpt.content)
    return [_arrange(list(group)) for _, group in groupby(excerpts, lambda step: step.turn)]


def sentence(step: Step) -> str:
    return describe_event(step.content, step.tool)


def _arrange(excerpts: list[Excerpt]) -> Turn:
    turn = Turn(excerpts[0].turn, excerpts[0].at, excerpts[-1].seq)
    waits = [step.seq for step in excerpts if step.kind == "event" and _type(step) in _WAITS]
    left_out = set(waits[:-_WAITS_SHOWN])
    turn.waits_left_out = len(left_out)
    for step in excerpts:
        call = turn.calls.get(step.tool_use_id or "")
        if step.kind == "action" or (step.kind == "observation" and not call):
            call = turn.calls[step.tool_use_id or ""] = Call(step, None if step.on_server else step.at)
            turn.parts.append(call)
        if step.kind == "observation" and call:
            call.observation, call.ended = step, step.at
        elif step.kind in ("thought", "answer"):
            turn.parts.append(step)
        elif step.kind == "event" and step.content and step.seq not in left_out:
            _note(turn, call, step)
    times = [time for call in turn.calls.values() if call.began for time in (call.began, call.ended) if time]
    if times:
        turn.axis = min(times), max((max(times) - min(times)).total_seconds(), 0.001)
    return turn


def _note(turn: Turn, call: Call | None, event: Excerpt) -> None:
    match _type(event):
        case "reply":
            turn.seconds, turn.usage = event.content.get("seconds"), Usage(**event.content.get("usage", {}))
        case "claim":  # A call that was held up begins when a worker next takes its run.
            for held in turn.calls.values():
                if not (held.observation or held.first.on_server):
                    held.began, held.started = event.at, False
        case "start" if call and not call.started:
            call.began, call.started = event.at, True
        case "approval_request" | "unknown" | "resolve" if call:
            call.began = None
    if _type(event) not in ROUTINE_EVENT_TYPES - {"submit"}:
        (call.events if call else turn.parts).append(event)


def _type(event: Step) -> str:
    return str(event.content["type"]) if event.content else ""
