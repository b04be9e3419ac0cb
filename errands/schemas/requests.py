"""The API's request bodies, and their size limits."""

import base64
import re
from datetime import UTC, datetime
from hashlib import sha256
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    AwareDatetime,
    BeforeValidator,
    Field,
    ModelWrapValidatorHandler,
    StrictBool,
    field_validator,
    model_validator,
)
from pydantic_core import to_json

from errands.domain.json_codec import to_text
from errands.domain.types import Priority, Reason, State
from errands.domain.validation import StrictModel
from errands.toolkit.attachment import Attachment

MAX_REQUEST_BYTES = 16 * 2**20
MAX_GOAL_BYTES = 2**20
MAX_METADATA_BYTES = 16 * 2**10
MAX_BATCH_SIZE = 1000


def derive_member_key(key: str, index: int) -> str:
    """The idempotency key of run `index` in a batch with `key`. The digest prevents collisions with users' keys."""
    return f"{key[:200]}:{index}:{sha256(key.encode()).hexdigest()[:32]}"


def _check_text(text: str) -> str:
    if not text.strip():
        raise ValueError("must not be blank")
    if len(text.encode()) > MAX_GOAL_BYTES:
        raise ValueError("may be 1 MB at most")
    return text


def _encode_utf8(value: Any) -> bytes:
    try:
        return to_json(value)
    except ValueError:
        raise ValueError("must not contain a lone surrogate, which UTF-8 cannot encode") from None


def _check_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    text = _encode_utf8(metadata)
    if len(text) > MAX_METADATA_BYTES:
        raise ValueError("may be 16 kB at most")
    if b"\\u0000" in text.replace(b"\\\\", b""):
        raise ValueError("must not contain a NUL character")
    return metadata


def _reject_numeric_time(time: Any) -> Any:
    """Pydantic would parse 20270105 as a Unix timestamp."""
    if not (isinstance(time, datetime) or (isinstance(time, str) and re.match(r"\d{4}-", time))):
        raise ValueError("must be a time with a zone, such as 2027-01-05T09:00:00Z")
    return time


def _convert_to_utc(time: datetime) -> datetime:
    if not 1970 <= time.year < 9999:
        raise ValueError("the year must be from 1970 to 9998")
    return time.astimezone(UTC)


def _convert_integral_float(number: Any) -> Any:
    return int(number) if isinstance(number, float) and number.is_integer() else number


NonBlankText = Annotated[str, Field(min_length=1), AfterValidator(_check_text)]
Name = Annotated[str, Field(min_length=1, max_length=255, pattern=r"^[^\x00-\x1f\x7f]*$")]
Metadata = Annotated[dict[str, Any], AfterValidator(_check_metadata)]
Timestamp = Annotated[AwareDatetime, BeforeValidator(_reject_numeric_time), AfterValidator(_convert_to_utc)]
PositiveCount = Annotated[int, Field(gt=0, le=10**9, strict=True), BeforeValidator(_convert_integral_float)]
PositiveAmount = Annotated[float, Field(gt=0, le=10**9, strict=True)]


class LimitOverrides(StrictModel):
    max_turns: PositiveCount | None = None
    max_cost_usd: PositiveAmount | None = None
    max_seconds: PositiveAmount | None = None
    max_repeats: PositiveCount | None = None


class Base64Source(StrictModel):
    type: Literal["base64"]
    media_type: str
    data: str

    @model_validator(mode="after")
    def _check_media_type(self) -> Self:
        detected_type = Attachment(base64.b64decode(self.data, validate=True)).media_type
        if detected_type != self.media_type:
            raise ValueError(f"media_type is {self.media_type!r}, but the data is {detected_type}")
        return self


class TextSource(StrictModel):
    type: Literal["text"]
    media_type: Literal["text/plain"]
    data: str = Field(pattern=r"\S")


class UrlSource(StrictModel):
    type: Literal["url"]
    url: str = Field(pattern=r"^https?://")


class FileSource(StrictModel):
    type: Literal["file"]
    file_id: Name


class AttachmentBlock(StrictModel):
    """An image or document block of the Messages API."""

    type: Literal["image", "document"]
    source: Base64Source | TextSource | UrlSource | FileSource = Field(discriminator="type")
    title: str | None = None
    context: str | None = None
    citations: dict[Literal["enabled"], bool] | None = None

    @model_validator(mode="after")
    def _check_source_type(self) -> Self:
        media_type = getattr(self.source, "media_type", None)
        if media_type and media_type.startswith("image/") != (self.type == "image"):
            raise ValueError(f"{media_type} is not valid in a block of type {self.type}")
        if self.type == "image" and (self.title, self.context, self.citations) != (None, None, None):
            raise ValueError("only a document has a title, context or citations")
        return self


class WriteRequest(StrictModel):
    actor: Name | None = None
    """The person on whose behalf the API key is used. It is recorded in the trail."""

    @field_validator("*")
    @classmethod
    def _check_utf8(cls, value: Any) -> Any:
        _encode_utf8(value)
        return value


class Submission(WriteRequest):
    goal: NonBlankText
    agent: Name = "default"
    attachments: list[AttachmentBlock] = Field(default_factory=list, max_length=100)
    limits: LimitOverrides | None = None
    output_schema: dict[str, Any] | None = None
    priority: Priority = "normal"
    not_before: Timestamp | None = None
    metadata: Metadata = Field(default_factory=dict)
    webhook: Name | None = None
    """The name of a `[webhooks.NAME]` table in the config."""
    tenant: Name | None = None
    idempotency_key: Name | None = None


class BatchSubmission(WriteRequest):
    runs: list[Submission] = Field(min_length=1, max_length=MAX_BATCH_SIZE)
    dry_run: StrictBool = False
    """Validate the submissions without creating runs. The response lists none."""


class NoteRequest(WriteRequest):
    note: NonBlankText | None = None

    @field_validator("note", mode="before")
    @classmethod
    def _convert_blank_to_none(cls, note: Any) -> Any:
        return (note.strip() and note) or None if isinstance(note, str) else note


class ConditionalRequest(NoteRequest):
    expected_seq: PositiveCount | None = None
    """The run's `seq` as the caller last saw it. If the run has changed since, the response is 409."""


class ApprovalDecision(NoteRequest):
    approve: StrictBool


class Resolution(StrictModel):
    """The actual result of a call whose outcome was unknown."""

    result: Any
    is_error: StrictBool = False

    @field_validator("result")
    @classmethod
    def _check_result_length(cls, result: Any) -> Any:
        if len(to_text(result)) > 100_000:
            raise ValueError("may be 100,000 characters at most")
        return result


class RedriveOptions(NoteRequest):
    limits: LimitOverrides | None = None
    model: Name | None = None


class RedriveRequest(RedriveOptions, ConditionalRequest):
    resolve: dict[str, Literal["rerun"] | Resolution] = Field(default_factory=dict)


class ResolveRequest(ConditionalRequest):
    resolve: dict[str, Resolution] = Field(min_length=1)
    """The outcome of some or all of the run's `unknown_calls`, by tool_use_id."""


class RunFilter(StrictModel):
    """Selects runs. `since` and `until` are bounds on `created_at`."""

    state: State | None = None
    agent: Name | None = None
    reason: Reason | None = None
    tenant: Name | None = None
    since: Timestamp | None = None
    until: Timestamp | None = None
    has_unknown_calls: bool | None = None
    metadata: Metadata = Field(default_factory=dict)
    """Also written as `metadata.KEY`."""

    @model_validator(mode="wrap")
    @classmethod
    def _collect_metadata_keys(cls, data: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        if not isinstance(data, dict) or not isinstance(data.get("metadata", {}), dict):
            return validate(data)
        dotted_items = {key: value for key, value in data.items() if key.startswith("metadata.")}
        metadata = data.get("metadata", {}) | {
            key.removeprefix("metadata."): value for key, value in dotted_items.items()
        }
        return validate({key: value for key, value in data.items() if key not in dotted_items} | {"metadata": metadata})

    def to_query_parameters(self) -> dict[str, str]:
        """Return the filter as URL query parameters."""
        fields = self.model_dump(mode="json", exclude_none=True, exclude={"metadata"})
        fields |= {f"metadata.{key}": value for key, value in self.metadata.items()}
        return {name: to_text(value) for name, value in fields.items()}


class BulkRequest(NoteRequest):
    filter: RunFilter
    dry_run: StrictBool = False
    as_of: Timestamp | None = None
    """From a dry run. Skip the runs that began to match after this time."""

    @field_validator("filter")
    @classmethod
    def _reject_empty_filter(cls, filter: RunFilter) -> RunFilter:
        if not filter.to_query_parameters():
            raise ValueError("must not be empty")
        return filter


class BulkRedriveRequest(BulkRequest, RedriveOptions):
    per_second: float = Field(50, ge=0.001, le=10**6)
    resolve: Literal["rerun"] | None = None
