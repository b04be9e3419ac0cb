"""Formatting of a trail as Thought, Action and Observation lines, and of a run's status."""

from collections.abc import Sequence
from typing import IO, Any

from errands.cli.output import escape_controls, format_count
from errands.domain.event_descriptions import ROUTINE_EVENT_TYPES, describe_event, get_redacted_events
from errands.domain.json_codec import to_text
from errands.schemas.responses import Run, Step

_LABEL_SGR_CODES = {"Goal": 1, "Thought": 35, "Action": 36, "Observation": 32, "Error": 31, "Answer": 1, "Event": 33}
_LABEL_WIDTH = 13
_MAX_OBSERVATION_LENGTH = 1200


def print_steps(steps: Sequence[Step], output: IO[str], *, full: bool = False) -> None:
    if steps and steps[-1].kind == "event" and (last := steps[-1].content) and last["type"] == "redact":
        kept = get_redacted_events(last)
        steps = [step.model_copy(update={"content": kept.get(step.seq, step.content)}) for step in steps]
    for step in steps:
        if step.kind == "event" and step.content and step.content["type"] == "reply":
            print(f"\nTurn {step.turn}", file=output)
        elif text := _format_step(step, full):
            if not full and step.kind == "observation" and len(text) > _MAX_OBSERVATION_LENGTH:
                text = f"{text[:_MAX_OBSERVATION_LENGTH]} [and {len(text) - _MAX_OBSERVATION_LENGTH:,} more characters]"
            name = "Error" if step.is_error else step.kind.title()
            label = (
                f"\x1b[{_LABEL_SGR_CODES[name]}m{name:{_LABEL_WIDTH}}\x1b[0m"
                if output.isatty()
                else f"{name:{_LABEL_WIDTH}}"
            )
            # Indent continuation lines, so that untrusted text cannot forge a step label.
            print(label + f"\n{'':{_LABEL_WIDTH}}".join(escape_controls(text).strip().splitlines()), file=output)
    output.flush()


def format_run_status(run: Run) -> str:
    state = f"a dead letter ({run.reason})" if run.state == "dead" else run.state
    lines = [
        f"Run {run.id}: {state}, {format_count(run.turns, 'turn')}, ${run.usage.cost_usd:.4f}"
        + (f"\n{run.detail[0].upper()}{run.detail[1:]}" if run.detail else "")
    ]
    for call in run.pending_approvals:
        lines.append(f"Waiting on {call.tool} {to_text(call.input)}")
        lines.append(f"  errands approve {run.id} {call.tool_use_id}   (or deny)")
    for call in run.unknown_calls:
        lines.append(f"Unknown outcome: {call.tool} {to_text(call.input)}")
        call_id = call.tool_use_id
        if run.state == "dead":
            lines.append(
                f"  errands redrive {run.id} --rerun {call_id} --expected-seq {run.seq}   (or --result {call_id}=TEXT)"
            )
        else:
            lines.append(f"  errands resolve {run.id} --result {call_id}=TEXT   (or --error {call_id}=TEXT)")
    if run.state == "dead" and not run.unknown_calls:
        lines.append(f"To resume from its last step: errands redrive {run.id}")
    return escape_controls("\n".join(lines))


def _format_step(step: Step, full: bool) -> str:
    if step.content is None:
        return "" if step.kind == "event" else f"{step.tool or ''} (redacted)"
    if step.kind == "event":
        return (
            describe_event(step.content, step.tool) if full or step.content["type"] not in ROUTINE_EVENT_TYPES else ""
        )
    text = "\n".join(map(_format_block, step.content)) if isinstance(step.content, list) else to_text(step.content)
    if not step.tool:
        return text
    call = f"{step.tool} #{(step.tool_use_id or '')[-4:]}"
    return f"{call} {text}" if step.kind == "action" else f"{call}: {text}"


def _format_block(block: Any) -> str:
    match block:
        case {"type": "text", "text": str(text)}:
            return text
        case {"source": {"media_type": media_type}}:
            return f"[{media_type}]"
    return to_text(block)
