"""Comparing a run's row with its trail. The hash chain covers only steps, so this is what protects the row."""

import json
import math
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

import msgspec

from errands.domain import events
from errands.domain.steps import StepRecord
from errands.domain.transitions import INITIAL_STATE, TRANSITIONS
from errands.domain.types import Usage

RECORDED_FIELDS = {"agent", "tenant", "priority", "metadata", "state", "reason", "turns", "limits", "model", "redacted"}


def find_row_mismatch(row_fields: Mapping[str, Any], steps: Sequence[StepRecord]) -> str | None:
    """Names the fields of the row that contradict `steps`, a trail whose chain has been verified."""
    try:
        recorded_fields = fold_row_fields(steps)
    except LookupError, msgspec.ValidationError:
        return "the trail has a malformed event"
    names = [
        name for name, value in recorded_fields.items() if name in row_fields and not _is_equal(row_fields[name], value)
    ]
    return f"the run's row contradicts its trail in {', '.join(names)}" if names else None


def summarize_events(steps: Sequence[StepRecord]) -> list[events.EventSummary]:
    """The result is the same before and after redaction."""
    if isinstance(redaction := steps[-1].event, events.Redact):
        return redaction.events
    event_fields = [step.data | {"seq": step.seq} for step in steps if step.kind == "event"]
    return msgspec.convert(event_fields, list[events.EventSummary])


def fold_row_fields(steps: Sequence[StepRecord]) -> dict[str, Any]:
    """Omits the fields that the trail does not record, such as those that an earlier release's redaction erased."""
    is_redacted, summaries = isinstance(steps[-1].event, events.Redact), summarize_events(steps)
    fields: dict[str, Any] = {"turns": steps[-1].turn, "redacted": is_redacted}
    usages = [summary.usage for summary in summaries if summary.usage]
    fields |= {name: sum(usage[name] for usage in usages) for name in Usage.model_fields}
    for summary in summaries:
        if summary.agent:
            fields |= {"agent": summary.agent, "tenant": summary.tenant}
        if summary.priority:
            fields |= {"priority": summary.priority, "webhook": summary.webhook}
        if summary.limits:
            fields["limits"] = summary.limits
        if summary.model:
            fields["model"] = summary.model
    fields["answer_seq"] = next((step.seq for step in steps if step.kind == "answer"), None)
    if is_redacted:
        return fields | {"state": "succeeded" if fields["answer_seq"] else "cancelled", "reason": None, "metadata": {}}
    if isinstance(submit := steps[1].event, events.Submit) and submit.priority:
        fields["metadata"] = submit.metadata or {}
    return fields | _fold_state(steps)


def _fold_state(steps: Sequence[StepRecord]) -> dict[str, Any]:
    state, reason = INITIAL_STATE, None
    undecided_ids, started_ids = set[str | None](), set[str | None]()
    for step in steps:
        event = step.event
        # These two are final, so that a redrive cannot legitimize a row that was moved out of them.
        if step.kind == "answer":
            return {"state": "succeeded", "reason": None}
        if isinstance(event, events.Cancel):
            return {"state": "cancelled", "reason": None} | _fold_unknown_calls(steps, event.unknown_seqs, step.seq)
        match event:
            case events.ApprovalRequest():
                undecided_ids.add(step.tool_use_id)
            case events.Approval():
                undecided_ids.discard(step.tool_use_id)
                if undecided_ids:
                    continue
            case events.CallStart() if not event.idempotent:
                started_ids.add(step.tool_use_id)
            case _ if isinstance(event, events.Rerun) or step.kind == "observation":
                started_ids.discard(step.tool_use_id)
        if event and (transition := TRANSITIONS.get(step.data["type"])):
            state, reason = transition.target, event.reason if isinstance(event, events.Death) else None
    pending_ids = undecided_ids if state == "waiting" else started_ids if reason == "unknown_outcome" else set()
    last_actions = [step for step in steps if step.kind == "action" and step.turn == steps[-1].turn]
    pending_seqs = [action.seq for action in last_actions if action.tool_use_id in pending_ids]
    return {"state": state, "reason": reason, "pending": pending_seqs}


def _fold_unknown_calls(
    steps: Sequence[StepRecord], unknown_seqs: list[int] | None, cancel_seq: int
) -> dict[str, list[int]]:
    if not unknown_seqs:
        return {}
    resolved_ids = {step.tool_use_id for step in steps[cancel_seq:] if isinstance(step.event, events.Resolve)}
    return {"pending": [seq for seq in unknown_seqs if steps[seq - 1].tool_use_id not in resolved_ids]}


def _is_equal(actual: Any, recorded: Any) -> bool:
    if actual == recorded:
        return True
    if isinstance(recorded, float):  # Postgres adds up costs in another order.
        return isinstance(actual, int | float) and math.isclose(actual, recorded, rel_tol=1e-12, abs_tol=1e-9)
    # jsonb stores a large float, such as 1e300, as the integer with the same decimal digits.
    return isinstance(recorded, dict) and _convert_floats(actual) == _convert_floats(recorded)


def _convert_floats(value: Any) -> Any:
    return json.loads(json.dumps(value), parse_float=Decimal)
