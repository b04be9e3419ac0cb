"""Converting a tool's return value or exception into content for the model."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from errands.domain.run_state import RunState
from errands.domain.steps import Block
from errands.errors import ErrandsError
from errands.observability.secrets import mask_secrets
from errands.toolkit.attachment import Attachment
from errands.toolkit.media import MAX_MEDIA_COUNT, MediaError, fit_attachment
from errands.toolkit.result_encoding import ResultEncodingError, encode_result

Content = str | list[Block]
MAX_MESSAGES_BYTES = 30_000_000  # Of the 32 MB that most providers accept; the rest is for text in later turns.


class ToolResult(NamedTuple):
    content: Content
    is_error: bool = False
    """The tool returned, but its result, or part of it, cannot be given to the model."""
    page_count: int = 0


class MediaQuota:
    """What a turn's results may add to the next request. The API would reject a larger one for the rest of the run."""

    def __init__(self, state: RunState) -> None:
        self._state = state

    @cached_property
    def _usage(self) -> Counter[str]:
        """Measured at the turn's first result with media."""
        messages = self._state.conversation.build_messages()
        media_count = sum(message.count(b'"source":{"type":"base64"') for message in messages)
        return Counter(bytes=sum(map(len, messages)), media=media_count)

    def admit_result(self, blocks: list[Block], page_count: int) -> ToolResult:
        sizes = [len(block["source"]["data"]) for block in blocks if "source" in block]
        texts = [block["text"] for block in blocks if "text" in block]
        if self._usage["bytes"] + sum(sizes) > MAX_MESSAGES_BYTES:
            limit = f"{MAX_MESSAGES_BYTES // 10**6} MB"
            return reject_result(
                f"its files, {sum(sizes):,} bytes in base64, would take the request past {limit}", texts
            )
        if self._usage["media"] + page_count > MAX_MEDIA_COUNT:
            return reject_result(f"a request may have {MAX_MEDIA_COUNT} images and PDF pages at most", texts)
        self._usage.update(bytes=sum(sizes), media=page_count)
        return ToolResult(blocks)


def convert_return_value(value: Any, max_chars: int) -> ToolResult:
    parts = [_detect_attachment(part) for part in (value if isinstance(value, list | tuple) else [value])]
    try:
        if not any(isinstance(part, Attachment) for part in parts):
            return ToolResult(_mask_and_truncate(encode_result(value), max_chars))
        parts = [part if isinstance(part, Attachment) else encode_result(part) for part in parts]
    except ResultEncodingError as error:
        return reject_result(str(error))
    lengths = [len(part) for part in parts if isinstance(part, str)]
    chars_per_part = max_chars if sum(lengths) <= max_chars else max_chars // len(lengths)
    parts = [_mask_and_truncate(part, chars_per_part) if isinstance(part, str) else part for part in parts]
    blocks, page_count = [], 0
    for part in parts:
        if isinstance(part, Attachment):
            try:
                fitted = fit_attachment(part)
            except MediaError as error:
                return reject_result(str(error), [text for text in parts if isinstance(text, str)])
            blocks += [fitted.attachment.to_block(), *([{"type": "text", "text": fitted.note}] if fitted.note else [])]
            page_count += fitted.page_count
        elif part.strip():
            blocks.append({"type": "text", "text": part})
    return ToolResult(blocks, page_count=page_count)


def reject_result(cause: str, texts: Sequence[str] = ()) -> ToolResult:
    """The message must not suggest that the call failed, or the model would repeat its side effect."""
    message = f"The call completed, but its result cannot be shown in full: {cause}."
    return ToolResult("\n".join([message, *texts]).strip(), is_error=True)


def format_exception(error: BaseException, max_chars: int) -> str:
    return _mask_and_truncate("\n".join(map(_format_single_exception, flatten_exception(error))), max_chars)


def flatten_exception(error: BaseException) -> list[BaseException]:
    """The error, or those that a task group has wrapped."""
    if isinstance(error, BaseExceptionGroup):
        return [*flatten_exception(inner_error) for inner_error in error.exceptions]
    return [error]


def _format_single_exception(error: BaseException) -> str:
    name = type(error).__name__
    with suppress(Exception):
        if message := str(error).strip():
            return message if isinstance(error, ErrandsError) else f"{name}: {message}"
    return name


def _detect_attachment(value: Any) -> Any:
    if isinstance(value, bytes):
        with suppress(ValueError):
            return Attachment(value)
    return value


def _mask_and_truncate(text: str, max_chars: int) -> str:
    text = mask_secrets(text)  # First, or truncation could leave half of a secret.
    if len(text) <= max_chars:
        return text
    end_length = max(max_chars - 50, max_chars // 2) // 2
    start, end = text[:end_length], text[len(text) - end_length :]
    return f"{start}\n[... {len(text) - 2 * end_length:,} characters cut ...]\n{end}"
