"""One request to the console: its caller, its query and form, and the methods that build its response."""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any
from urllib.parse import parse_qsl, unquote

from fastapi import Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse
from pydantic import BaseModel, ValidationError

from errands.api.console import session
from errands.api.console.rendering import render_template
from errands.api.request_body import read_body
from errands.domain.validation import format_field_errors
from errands.errors import ApiError, Invalid
from errands.schemas.requests import LimitOverrides, RunFilter, WriteRequest
from errands.services.authorization import Caller, get_permission
from errands.services.context import ServiceContext
from errands.services.operations import get_status

MAX_FORM_BYTES = 2**20
_MAX_FORM_FIELDS = 1000
_COMMON_BODY_FIELDS = ("note", "model", "expected_seq")
_NOTICE_COOKIE_NAME = "errands_notice"
_CONSOLE_URL_PATTERN = re.compile(r"/console([/?][\w\-.~%/?=&+:]*)?", re.ASCII)


class ConsoleRequest:
    def __init__(self, http_request: Request) -> None:
        self.http_request = http_request
        self.context: ServiceContext = http_request.app.state.context
        self.path: str = http_request.scope["path"]
        self.query = {name: value for name, value in http_request.query_params.items() if value}
        self.cookie = http_request.cookies.get(session.COOKIE_NAME, "")
        self.is_poll = "x-poll" in http_request.headers
        self.form: dict[str, str] = {}
        self.caller: Caller
        self.actor: str | None = None
        self.error: ApiError | None = None

    async def authenticate(self) -> None:
        self.caller, self.actor = await session.authenticate_cookie(self.context, self.cookie)

    def can_call(self, service: Callable[..., Any]) -> bool:
        return self.caller.has_permission(get_permission(service))

    async def read_form(self) -> None:
        session.check_origin(self.http_request)
        body = await read_body(self.http_request, MAX_FORM_BYTES)
        try:
            fields = parse_qsl(body.decode(), max_num_fields=_MAX_FORM_FIELDS)
        except ValueError:
            raise Invalid(f"the form must be URL-encoded UTF-8, with at most {_MAX_FORM_FIELDS:,} fields") from None
        self.form = {name: value.replace("\r\n", "\n") for name, value in fields}
        session.check_csrf_token(self.cookie, self.form.get("csrf", ""))

    @property
    def csrf_token(self) -> str:
        return session.compute_csrf_token(self.cookie)

    @property
    def return_url(self) -> str:
        """The redirect target after a form submission. It is restricted to the console, to prevent open redirects."""
        requested_url = self.form.get("return_url") or self.query.get("return_url", "")
        return requested_url if _CONSOLE_URL_PATTERN.fullmatch(requested_url) else "/console"

    def get_submitted_fields(self, action_url: str) -> dict[str, str]:
        """The fields of the rejected form, if it was posted to `action_url`."""
        return self.form if action_url.partition("?")[0] == self.path else {}

    def has_stale_seq(self, seq: int) -> bool:
        """Whether the rejected form's `expected_seq` differs from `seq`."""
        return self.form.get("expected_seq", str(seq)) != str(seq)

    def parse_body[Body: WriteRequest](self, body_class: type[Body], **extra_fields: Any) -> Body:
        """Convert the form to a service's request."""
        fields: dict[str, Any] = {name: self.form[name] for name in _COMMON_BODY_FIELDS if name in self.form}
        if limits := {name: self.form[name] for name in LimitOverrides.model_fields if name in self.form}:
            fields["limits"] = limits
        return parse_fields(body_class, fields | extra_fields | {"actor": self.actor})

    def parse_filter(self, *excluded_names: str) -> RunFilter:
        """Convert the query to a filter, ignoring the parameters in `excluded_names`."""
        fields: dict[str, Any] = {name: value for name, value in self.query.items() if name not in excluded_names}
        for name in fields.keys() & {"since", "until"}:
            with suppress(ValueError):  # A datetime-local input sends no time zone.
                time = datetime.fromisoformat(fields[name])
                fields[name] = time.replace(tzinfo=time.tzinfo or UTC)
        return parse_fields(RunFilter, fields)

    async def render_page(self, template_name: str, **variables: Any) -> Response:
        """Like `render`, with the `status` from which the navigation takes its counts."""
        return self.render(template_name, status=await get_status(self.caller), **variables)

    def render(self, template_name: str, **variables: Any) -> Response:
        notice = "" if self.is_poll else unquote(self.http_request.cookies.get(_NOTICE_COOKIE_NAME, ""))
        caller = getattr(self, "caller", None)
        html = render_template(template_name, request=self, caller=caller, notice=notice, **variables)
        response = HTMLResponse(html, self.error.status if self.error else 200)
        if notice:
            session.set_cookie(self.http_request, response, _NOTICE_COOKIE_NAME, "", max_age=0)
        return response

    def redirect(self, url: str, notice: str | None = None) -> Response:
        response = RedirectResponse(url, 303)
        if notice:
            session.set_cookie(self.http_request, response, _NOTICE_COOKIE_NAME, notice, max_age=30)
        return response


def parse_fields[Model: BaseModel](model_class: type[Model], fields: dict[str, Any]) -> Model:
    try:
        return model_class.model_validate(fields, strict=False)
    except ValidationError as error:
        raise Invalid(format_field_errors(error.errors())) from None
