"""Every error as `application/problem+json`."""

from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from errands.domain.json_codec import encode_json
from errands.domain.validation import convert_field_errors
from errands.errors import ApiError, FieldError, Invalid

MEDIA_TYPE = "application/problem+json"
_REQUIRED_FIELDS = {"type": "string", "title": "string", "status": "integer", "detail": "string", "code": "string"}
_FIELD_ERROR = {"type": "object", "properties": {"loc": {"type": "array"}, "message": {"type": "string"}}}
_SCHEMA = {
    "type": "object",
    "properties": {name: {"type": type} for name, type in _REQUIRED_FIELDS.items()}
    | {"errors": {"type": "array", "items": _FIELD_ERROR}},
    "required": [*_REQUIRED_FIELDS],
}
RESPONSES: dict[int | str, dict[str, Any]] = {
    status: {"description": HTTPStatus(status).phrase, "content": {MEDIA_TYPE: {"schema": _SCHEMA}}}
    for status in (401, 403, 404, 409, 413, 422, 503)
}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}


def install_error_handlers(app: FastAPI) -> None:
    for error_type in (ApiError, RequestValidationError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(error_type, _handle_error)


async def _handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):  # Each `loc` starts with "body", "query" or "header".
        errors = ({**details, "loc": details["loc"][1:] or details["loc"]} for details in error.errors())
        error = Invalid(errors=convert_field_errors(errors))
    match error:
        case ApiError():
            field_errors = error.errors or [FieldError((), str(error))] * isinstance(error, Invalid)
            return _render_problem(error.status, error.code, str(error), _HEADERS.get(error.status), field_errors)
        case HTTPException(status_code=status):
            detail = f"{error.detail}: {request.method} {request.scope['path'][:200]}"
            return _render_problem(status, HTTPStatus(status).name.lower(), detail, error.headers)
        case ClientDisconnect():
            return _render_problem(400, "bad_request", "the client disconnected before the request was complete")
    # The server closes the connection after this, so the client must not reuse it.
    detail = "an internal error; the API's log has the stack"
    return _render_problem(500, ApiError.code, detail, {"connection": "close"})


def _render_problem(
    status: int, code: str, detail: str, headers: Mapping[str, str] | None = None, errors: Sequence[FieldError] = ()
) -> Response:
    body = {"type": "about:blank", "title": HTTPStatus(status).phrase, "status": status, "detail": detail, "code": code}
    field_errors = {"errors": [error._asdict() for error in errors]} if errors else {}
    return Response(encode_json(body | field_errors), status, headers, MEDIA_TYPE)
