"""The keyword arguments of the client's methods, and their conversion to paths, queries and request bodies."""

import json
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, TypedDict
from urllib.parse import quote

from pydantic import BaseModel, ValidationError
from pydantic_core import to_json, to_jsonable_python

from errands.domain.types import Priority, Reason, State
from errands.domain.validation import convert_field_errors
from errands.errors import Invalid
from errands.schemas.requests import MAX_BATCH_SIZE, MAX_REQUEST_BYTES, RunFilter, derive_member_key
from errands.schemas.responses import Run
from errands.toolkit.attachment import Attachment


class ActorOptions(TypedDict, total=False):
    actor: str | None


class NoteOptions(ActorOptions, total=False):
    note: str | None


class ConditionalOptions(NoteOptions, total=False):
    expected_seq: int | None


class RedriveOptions(NoteOptions, total=False):
    limits: Mapping[str, float] | None
    model: str | None


class SubmitOptions(ActorOptions, total=False):
    agent: str
    attachments: Sequence[Attachment | Mapping[str, Any]]
    limits: Mapping[str, float] | None
    output_schema: type[BaseModel] | Mapping[str, Any] | None
    priority: Priority
    not_before: datetime | None
    metadata: Mapping[str, Any]
    webhook: str | None
    tenant: str | None
    idempotency_key: str | None


class FilterOptions(TypedDict, total=False):
    state: State | None
    agent: str | None
    reason: Reason | None
    tenant: str | None
    since: datetime | None
    until: datetime | None
    has_unknown_calls: bool | None
    metadata: Mapping[str, Any]


def quote_segment(name: str) -> str:
    return quote(name, safe="", errors="replace").replace(".", "%2E") or "%20"


def build_run_path(run: Run | str) -> str:
    return f"/runs/{quote_segment(run.id if isinstance(run, Run) else str(run))}"


def omit_none(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def encode_body(body: Any) -> bytes:
    try:
        return to_json(body)
    except ValueError:  # Send a lone surrogate escaped, so that the API's error names the field.
        return json.dumps(body, default=to_jsonable_python).encode()


def build_filter_query(filters: FilterOptions) -> dict[str, Any]:
    try:
        return RunFilter.model_validate(filters).to_query_parameters()
    except ValidationError as error:
        raise Invalid(errors=convert_field_errors(error.errors())) from None


def build_submission(fields: dict[str, Any]) -> dict[str, Any]:
    """Build a submission body. It always has an idempotency key, so that retrying it is safe."""
    if isinstance(schema := fields.get("output_schema"), type):
        if not issubclass(schema, BaseModel):
            raise Invalid.for_field("output_schema", "give a Pydantic model, or a JSON Schema")
        fields["output_schema"] = schema.model_json_schema()
    if attachments := fields.get("attachments"):
        if not all(isinstance(attachment, Attachment | Mapping) for attachment in attachments):
            raise Invalid.for_field("attachments", "pass each file as Attachment(data) or as a content block")
        fields["attachments"] = [
            attachment.to_block() if isinstance(attachment, Attachment) else attachment for attachment in attachments
        ]
    return omit_none(fields | {"idempotency_key": fields.get("idempotency_key") or str(uuid.uuid4())})


def build_submissions(goals: Iterable[str | Mapping[str, Any]], defaults: SubmitOptions) -> Iterator[dict[str, Any]]:
    if isinstance(goals, str | Mapping):
        raise TypeError("submit_many takes a list of goals; use submit for a single goal")
    idempotency_key = defaults.get("idempotency_key")
    for index, goal in enumerate(goals):
        overrides = {"goal": goal} if isinstance(goal, str) else goal
        member_key = idempotency_key and derive_member_key(idempotency_key, index)
        yield build_submission(merge_options({**defaults, "idempotency_key": member_key}, overrides))


def merge_options(defaults: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Apply `overrides` to `defaults`. `metadata` and `limits` are merged key by key."""
    fields = {**defaults, **omit_none(overrides)}
    for name in ("metadata", "limits"):
        if isinstance(defaults.get(name), Mapping) and isinstance(overrides.get(name), Mapping):
            fields[name] = {**defaults[name], **overrides[name]}
    return fields


def split_batches(bodies: Iterable[dict[str, Any]]) -> Iterator[list[dict[str, Any]]]:
    batch: list[dict[str, Any]] = []
    remaining_bytes = MAX_REQUEST_BYTES - 100
    for body in bodies:
        size = len(encode_body(body)) + 1
        if batch and (len(batch) == MAX_BATCH_SIZE or size > remaining_bytes):
            yield batch
            batch, remaining_bytes = [], MAX_REQUEST_BYTES - 100
        batch.append(body)
        remaining_bytes -= size
    if batch:
        yield batch
