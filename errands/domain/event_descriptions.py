"""Events as sentences, for the transcript, the console and error messages.

These take a step's `content` as the API returns it, which may be a redacted summary or come from a later release.
"""

from typing import Any

from errands.domain.events import EVENT_CLASSES

ROUTINE_EVENT_TYPES = {tag for tag, event_class in EVENT_CLASSES.items() if event_class.is_routine}


def get_redacted_events(redaction: dict[str, Any]) -> dict[int, dict[str, Any]]:
    """By seq, the summaries in a `redact` event that have enough fields to display."""
    return {summary["seq"]: summary for summary in redaction["events"] if "by" in summary or summary["type"] == "reply"}


def describe_event(content: dict[str, Any], tool: str | None) -> str:
    """Only the type, if that is unknown or a field of its template is missing."""
    user = f"{content['actor']} (key {content['by']})" if "actor" in content else f"key {content.get('by')}"
    derived_fields = {"user": user, "tool": tool, "decision": "approved" if content.get("approve") else "denied"}
    try:
        sentence = EVENT_CLASSES[content["type"]].template.format_map(content | derived_fields)
    except KeyError:
        return str(content["type"])
    if dismissed_calls := content.get("dismissed_calls"):
        sentence += f", who dismissed the unknown outcome of {', '.join(dismissed_calls)}"
    if content.get("wait"):
        sentence += f"; next in {content['wait']:.1f} s"
    if "error" in content and "request_id" in content:
        sentence += f" [{content['request_id']}]"
    return sentence + (f": {content['note']}" if "note" in content else "")
