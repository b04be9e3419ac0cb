"""The fold over a run's steps. Resuming a run and taking its next turn both read only this."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from errands.domain import events
from errands.domain.conversation import Conversation
from errands.domain.json_codec import encode_json
from errands.domain.steps import StepRecord

_encode_sorted_json = json.JSONEncoder(sort_keys=True, check_circular=False).encode


@dataclass(slots=True)
class CallState:
    action: StepRecord
    key_seq: int
    """The seq that its idempotency key derives from: its own, or that of an identical call that failed unexpectedly."""
    may_have_acted: bool = False
    """An attempt with its idempotency key ended in an exception or a timeout."""
    is_approval_requested: bool = False
    """If so, it needs an approval regardless of the current config."""
    approval: events.Approval | None = None
    is_started: bool = False
    """It is non-idempotent and has started, so only an operator may start it again."""
    failure_count: int = 0
    observation: StepRecord | None = None


class RunState:
    def __init__(self, steps: Iterable[StepRecord] = ()) -> None:
        self.conversation = Conversation()
        self.limits: events.LimitValues = {}
        self.output_schema: dict[str, Any] | None = None
        # The first reply pins these two. Only a redrive can change the model.
        self.model: str | None = None
        self.version_digest: str | None = None
        self.container: dict[str, Any] | None = None

        self.turn_count = 0
        self.cost_usd = 0.0
        self.seconds_worked = 0.0
        self.repeat_count = 0
        """Consecutive turns with the same calls and results."""
        self.calls: dict[str, CallState] = {}
        """Those of the last turn, by tool_use_id."""
        self.tool_use_ids: set[str] = set()

        # Since the last reply, by cause.
        self.retry_counts: Counter[str] = Counter()
        self.retry_seconds: defaultdict[str, float] = defaultdict(float)
        self.last_retry_at: datetime | None = None
        # Since the last turn with calls, by cause.
        self.notice_counts: Counter[str] = Counter()
        # Since the last completed turn: workers that died holding the run, and those on which it was the only suspect.
        self.crash_count = self.isolated_crash_count = 0

        self._is_isolated = False
        self._is_reply_empty = True
        self._open_call_count = 0
        self._last_turn_hashes: list[int] = []
        self._reusable_key_seqs: dict[tuple[str | None, str], list[int]] = {}
        for step in steps:
            self.apply_step(step)

    @property
    def open_calls(self) -> list[CallState]:
        return [call for call in self.calls.values() if not call.observation]

    @property
    def unknown_actions(self) -> list[StepRecord]:
        """Those of non-idempotent calls that have started, and have no observation."""
        return [call.action for call in self.open_calls if call.is_started]

    def apply_step(self, step: StepRecord) -> None:
        assert step.body, "only a finished run is redacted"
        self.turn_count, tool_use_id = step.turn, step.tool_use_id or ""
        if step.kind == "event":
            self._apply_event(step)
        elif step.kind == "goal":
            self.conversation.add_goal(step.body)
        elif step.kind == "observation" and tool_use_id in self.calls:
            self.conversation.set_result(tool_use_id, step.body)
            self._close_call(self.calls[tool_use_id], step)
        elif not self._is_reply_empty:
            self.conversation.add_reply_block(step.body)
            if step.kind == "observation":
                self.conversation.open_server_calls.pop(tool_use_id, None)
            elif step.kind == "action" and step.data["type"] == "tool_use":
                self._open_call(tool_use_id, step)
            elif step.kind == "action":
                self.conversation.open_server_calls[tool_use_id] = step.tool or ""

    def _apply_event(self, step: StepRecord) -> None:
        event, tool_use_id = step.event, step.tool_use_id or ""
        if isinstance(event, events.TimedEvent) and event.seconds_worked is not None:
            self.seconds_worked = event.seconds_worked
        if isinstance(event, events.RequestEvent) and event.usage:
            self.cost_usd = round(self.cost_usd + event.usage["cost_usd"], 10)
        match event:
            case events.Reply():
                self._begin_turn(event)
            case events.Claim():
                self._is_isolated = bool(event.alone)
            case events.Submit():
                self.limits, self.output_schema = event.limits, event.output_schema
            case events.Version():
                self.model, self.version_digest = event.model, event.digest
            case events.CallStart():
                self.calls[tool_use_id].is_started = not event.idempotent
            case events.GoalAttachment():
                self.conversation.add_attachment(encode_json(event.block))
            case events.Retry():
                self.retry_counts[event.cause] += 1
                self.retry_seconds[event.cause] += event.wait + (event.seconds or 0)
                self.last_retry_at = step.at
            case events.Notice():
                self.notice_counts[event.cause] += 1
                self.conversation.add_note(event.text)
            case events.Takeover():
                self.crash_count += 1
                self.isolated_crash_count += self._is_isolated
            case events.Redrive():
                self._apply_redrive(event)
            case events.ApprovalRequest():
                self.calls[tool_use_id].is_approval_requested = True
            case events.Approval():
                self.calls[tool_use_id].approval = event
            case events.Rerun():
                self.calls[tool_use_id].is_started = False
            case events.ToolRetry():
                self.calls[tool_use_id].failure_count += 1
                self.calls[tool_use_id].may_have_acted = True
            case events.ToolFailure():
                self.calls[tool_use_id].may_have_acted = True
            case events.Omission(cause="container"):
                self.container = None
                self.conversation.add_note("The code execution container has expired. Its files and state are gone.")
            case events.Omission():
                self.conversation.omit_content(event.paths or ())
                self.calls = {}
            case None:
                raise ValueError(f"step {step.seq} is not a valid event")

    def _begin_turn(self, reply: events.Reply) -> None:
        self._reset_retries()
        self.container = reply.container or self.container
        if reply.stop_reason != "tool_use":
            self._last_turn_hashes, self.repeat_count = [], 0
            self._reset_crashes()
        self._is_reply_empty = bool(reply.empty)
        self.conversation.begin_reply(is_empty=self._is_reply_empty)
        if not reply.empty:
            self.calls = {}

    def _open_call(self, tool_use_id: str, action: StepRecord) -> None:
        key_seqs = self._reusable_key_seqs and self._reusable_key_seqs.get(_identify_call(action))
        call = CallState(action, key_seqs.pop(0), may_have_acted=True) if key_seqs else CallState(action, action.seq)
        self.calls[tool_use_id] = call
        self.tool_use_ids.add(tool_use_id)
        self.conversation.set_result(tool_use_id, None)
        self._open_call_count += 1

    def _close_call(self, call: CallState, observation: StepRecord) -> None:
        call.observation = observation
        if observation.is_error and call.may_have_acted:
            self._reusable_key_seqs.setdefault(_identify_call(call.action), []).append(call.key_seq)
        self._open_call_count -= 1
        if not self._open_call_count:
            turn_hashes = sorted(map(_hash_call, self.calls.values()))
            self.repeat_count = self.repeat_count + 1 if turn_hashes == self._last_turn_hashes else 1
            self._last_turn_hashes = turn_hashes
            self.notice_counts.clear()
            self._reset_crashes()

    def _apply_redrive(self, redrive: events.Redrive) -> None:
        self.limits, self.model = redrive.limits, redrive.model or self.model
        self._reset_retries()
        self.notice_counts = Counter(repeats=self.notice_counts["repeats"])  # Or that notice would be sent again.
        self.isolated_crash_count = 0  # `crash_count` is kept, so that a suspect is still isolated.
        self.conversation.restore_omitted_content()
        if redrive.note is not None:
            self.conversation.add_note(f"A note from an operator: {redrive.note}")

    def _reset_retries(self) -> None:
        self.retry_counts.clear()
        self.retry_seconds.clear()

    def _reset_crashes(self) -> None:
        self.crash_count = self.isolated_crash_count = 0
        self._is_isolated = False


def _hash_call(call: CallState) -> int:
    """Equal for calls with the same tool, input and result, regardless of their ids and the order of their keys."""
    assert call.observation
    return hash((_identify_call(call.action), str(call.observation.data["content"])))


def _identify_call(action: StepRecord) -> tuple[str | None, str]:
    return action.tool, _encode_sorted_json(action.data["input"])
