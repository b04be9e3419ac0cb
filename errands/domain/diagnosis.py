"""A short explanation of a dead letter, derived from its trail."""

import json
from collections import Counter
from collections.abc import Sequence

from errands.domain.events import Death
from errands.domain.json_codec import to_text
from errands.domain.steps import StepRecord


def diagnose_dead_letter(steps: Sequence[StepRecord]) -> str:
    steps = [step for step in steps if step.data]  # A corrupted step may be the cause of the dead letter.
    death = next((step.event for step in reversed(steps) if isinstance(step.event, Death)), Death(reason="", detail=""))
    findings = [*_describe_repetition(steps), *_describe_failures(steps)]
    if death.reason.startswith("max_") and not findings:
        findings = _describe_most_called_tool(steps)
    return "; ".join(filter(None, [death.detail, *findings]))


def _describe_repetition(steps: Sequence[StepRecord]) -> list[str]:
    actions = [step for step in steps if step.kind == "action"]
    call_counts = Counter((action.tool, json.dumps(action.content, sort_keys=True)) for action in actions)
    return [
        f"called `{tool}` with the same input {count} times"
        for (tool, _), count in call_counts.most_common(1)
        if count >= 3
    ]


def _describe_failures(steps: Sequence[StepRecord]) -> list[str]:
    observations = [step for step in steps if step.kind == "observation"]
    call_counts = Counter(step.tool for step in observations)
    last_errors = {step.tool: to_text(step.content)[:200] for step in observations if step.is_error}
    return [
        f"`{tool}` failed in {error_count} of {call_counts[tool]} calls, last with: {last_errors[tool]}"
        for tool, error_count in Counter(step.tool for step in observations if step.is_error).most_common(2)
        if 2 * error_count >= call_counts[tool]
    ]


def _describe_most_called_tool(steps: Sequence[StepRecord]) -> list[str]:
    call_counts = Counter(step.tool for step in steps if step.kind == "action")
    return [
        f"{count} of its {call_counts.total()} calls went to `{tool}`, with no sign of a loop"
        for tool, count in call_counts.most_common(1)
        if count > 1
    ]
