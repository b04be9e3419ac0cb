"""Reading a request's body within the documented limits."""

from typing import Any

from fastapi import Request

from errands.domain.json_codec import parse_json
from errands.errors import Invalid, TooLarge
from errands.schemas.requests import MAX_REQUEST_BYTES

MAX_JSON_VALUES = 500_000


async def read_body(request: Request, max_bytes: int = MAX_REQUEST_BYTES) -> bytes:
    error = TooLarge(f"a request may be {max_bytes // 2**20} MB at most")
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise error
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > max_bytes:
            raise error
    return bytes(body)


def parse_json_body(body: bytes) -> Any:
    if len(body) > MAX_JSON_VALUES and _estimate_value_count(body) > MAX_JSON_VALUES:
        raise TooLarge(f"a request may contain {MAX_JSON_VALUES:,} JSON values at most")
    try:
        return parse_json(body.decode("utf-8-sig"))
    except ValueError as error:
        raise Invalid.for_field("body", f"it is not usable JSON in UTF-8: {error}") from None


def _estimate_value_count(body: bytes) -> int:
    """Counts commas and brackets outside strings. Parsing millions of values would block the event loop for seconds."""
    unescaped_body = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    if (string_count := unescaped_body.count(b'"') // 2) > 2 * MAX_JSON_VALUES:  # Each value may also have a key.
        return string_count
    structure = b"".join(unescaped_body.split(b'"')[::2])
    return sum(map(structure.count, (b",", b"[", b"{")))
