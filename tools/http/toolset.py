"""Requests to one HTTP API, under one base URL."""

import re
import unicodedata
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Annotated, Any, Literal
from urllib.parse import unquote

import httpx2
from pydantic import BeforeValidator, Field, PositiveInt, field_validator

from errands.domain.json_codec import encode_json
from errands.errors import ToolError, UnknownOutcome
from errands.observability.secrets import mask_secrets
from errands.toolkit.attachment import Attachment
from errands.toolkit.definitions import Call, Input, Tool, tool
from errands.tools.base import MixedSafetyToolset
from errands.tools.http.endpoint import EndpointTemplate, parse_url_template
from errands.tools.http.overrides import reject_method_override, reject_tenant_override
from errands.tools.http.status import is_transient_status, is_write_rejected

MAX_REDIRECTS = 5

Method = Annotated[Literal["GET", "POST", "PUT", "PATCH", "DELETE"], BeforeValidator(lambda name: str(name).upper())]
HttpResult = str | list[str | Attachment]

_NOT_SENT_ERRORS = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError, httpx2.LocalProtocolError)
_REPORTED_HEADERS = ("Location", "Link", "Retry-After")
_URL_PROPERTIES = {
    "path": {"type": "string", "maxLength": 4_000, "description": "Under the API's base URL, such as /orders/42"},
    "query": {
        "type": "object",
        "additionalProperties": {"type": ["string", "number", "boolean", "array"]},
        "description": "Query parameters",
    },
}


class TransientHttpError(Exception):
    """A transient failure, to which `retries` applies."""


class Http(MixedSafetyToolset):
    base_url: str
    headers: dict[str, str] = Field({}, repr=False)
    credentials: str | None = None
    """`module:function`, from a Call to the values of the placeholders in `base_url` and `headers`."""
    methods: list[Method] = Field(["GET"], min_length=1)
    max_bytes: PositiveInt = 5_000_000
    """A longer response body is truncated to this size."""

    @field_validator("base_url")
    @classmethod
    def _validate_base_url(cls, url: str) -> str:
        if (parsed := parse_url_template(url)) and not parsed.userinfo and not set("?#") & set(url):
            return url.rstrip("/")
        raise ValueError(
            "must be an http:// or https:// URL with no query or password, and with braces only around a {placeholder}"
        )

    @asynccontextmanager
    async def open(self) -> AsyncIterator[list[Tool]]:
        timeout = self.timeout or 30
        template = EndpointTemplate(self.name, self.base_url, self.headers, self.credentials, timeout)
        client = httpx2.AsyncClient(
            # Connecting must time out before the call does, or a write that was never sent has an unknown outcome.
            timeout=httpx2.Timeout(None, connect=min(10, timeout / 2)),
            # Expire before the server's keep-alive (usually 5 s or more): a close during reuse loses the response.
            limits=httpx2.Limits(max_connections=None, keepalive_expiry=1),
        )

        async def call_api(input: Input, call: Call) -> HttpResult:
            return await self._execute_request(client, template, input, call)

        def create_tool(name: str, description: str, required: list[str], **write_properties: Any) -> Tool:
            schema = {"type": "object", "properties": _URL_PROPERTIES | write_properties, "required": required}
            return tool(
                call_api,
                name=name,
                description=f"{description} Credentials are added for you. Returns the status and the body.",
                input_schema=schema | {"additionalProperties": False},
                idempotent=not write_properties,
                timeout=timeout,
                concurrency=20,
            )

        tools = []
        if "GET" in self.methods:
            tools.append(create_tool(self.name, "Read from the API with a GET request.", ["path"]))
        if write_methods := sorted(set(self.methods) - {"GET"}):
            name = f"{self.name}_write" if tools else self.name
            write_properties = {
                "method": {"type": "string", "enum": write_methods},
                "body": {"description": "Sent as JSON"},
            }
            description = "Send the API a request that changes something."
            tools.append(create_tool(name, description, ["method", "path"], **write_properties))
        async with client:
            yield self.apply_settings({http_tool.name: http_tool for http_tool in tools})

    async def _execute_request(
        self, client: httpx2.AsyncClient, template: EndpointTemplate, input: Input, call: Call
    ) -> HttpResult:
        endpoint = await template.resolve_endpoint(call)
        base_url = httpx2.URL(endpoint.url)
        method, url = input.get("method", "GET"), _build_url(base_url, input["path"], input.get("query"))
        reject_method_override(method, url, input.get("body"))
        if template.placeholders:
            reject_tenant_override(call.tenant, url, template.tenant_headers)
        headers = httpx2.Headers({"User-Agent": "errands", "Accept": "*/*"}, encoding="utf-8")
        headers.update(httpx2.Headers(dict(endpoint.headers), encoding="utf-8"))
        body = encode_json(input["body"]) if "body" in input else None
        if body:
            headers.setdefault("Content-Type", "application/json")
        if method != "GET":
            headers["Idempotency-Key"] = call.idempotency_key
        for _ in range(MAX_REDIRECTS + 1):
            # Not `client.request`, which would send one run's cookies with another tenant's request.
            request = httpx2.Request(method, url, headers=headers, content=body)
            request.extensions["timeout"] = client.timeout.as_dict()
            response, content = await self._send_request(client, request)
            if method != "GET" or not response.next_request:
                return self._convert_response(response, content)
            url = _require_under_base_url(base_url, response.next_request.url, "The response redirects to a URL that")
        raise ToolError(f"The request exceeded the limit of {MAX_REDIRECTS} redirects.")

    async def _send_request(self, client: httpx2.AsyncClient, request: httpx2.Request) -> tuple[httpx2.Response, bytes]:
        content = bytearray()
        try:
            async with aclosing(await client.send(request, stream=True)) as response:
                async for chunk in response.aiter_bytes():
                    content += chunk
                    if len(content) > self.max_bytes:
                        break
        except _NOT_SENT_ERRORS as error:
            raise TransientHttpError(f"The request could not be sent ({type(error).__name__}).") from error
        except httpx2.RequestError as error:
            error_type = TransientHttpError if request.method == "GET" else UnknownOutcome
            raise error_type(f"The response was lost ({type(error).__name__}).") from error
        return response, bytes(content)

    def _convert_response(self, response: httpx2.Response, content: bytes) -> HttpResult:
        status = response.status_code
        is_unknown = response.request.method != "GET" and not (response.is_success or is_write_rejected(response))
        lines = [f"HTTP {status} {response.reason_phrase}".strip()]
        lines += [f"{name}: {response.headers[name]}" for name in _REPORTED_HEADERS if name in response.headers]
        if len(content) > self.max_bytes:
            lines.append(f"Only the first {self.max_bytes:,} bytes of the body were read.")
        elif status < 400 and not is_unknown:
            with suppress(ValueError):
                return ["\n".join(lines), Attachment(content)]
        body = _decode_body(content[: self.max_bytes], response.encoding)
        text = "\n".join([*lines, "", "The body is not text." if "\0" in body[:1_000] else body]).rstrip()
        if is_unknown:
            raise UnknownOutcome(
                f"The status does not show whether the write was applied: {mask_secrets(text)[:1_000]}"
            )
        if status >= 400:
            raise (TransientHttpError if is_transient_status(status) else ToolError)(text)
        return text


def _decode_body(content: bytes, charset: str | None) -> str:
    try:
        return content.decode(charset or "utf-8", errors="replace")
    except LookupError, ValueError:  # A charset such as `base64` must not turn an applied write into an error.
        return content.decode(errors="replace")


def _build_url(base_url: httpx2.URL, path: str, query: Input | None) -> httpx2.URL:
    """`path` may also be an absolute URL, because APIs return those as pagination links."""
    try:
        url = httpx2.URL(path if re.match(r"(?i)https?://", path) else f"{base_url}{path and '/'}{path.lstrip('/')}")
        return _require_under_base_url(base_url, url.copy_merge_params(query) if query else url, "The path")
    except (httpx2.InvalidURL, UnicodeError) as error:
        raise ToolError(f"Invalid path: {error}") from None


def _require_under_base_url(base_url: httpx2.URL, url: httpx2.URL, subject: str) -> httpx2.URL:
    # Servers and proxies differ in what they decode before they resolve `..`, so reject every encoding of it.
    decoded = url.path
    for _ in range(4):
        decoded = unicodedata.normalize("NFKC", unquote(decoded))
    if (
        (url.scheme, url.netloc, url.userinfo) != (base_url.scheme, base_url.netloc, b"")
        or not (url.raw_path.partition(b"?")[0] + b"/").startswith(base_url.raw_path.rstrip(b"/") + b"/")
        or re.search(r"[/\\;]\.\.|[\x00-\x1f]", decoded)
        or decoded != unquote(decoded)
    ):
        raise ToolError(f"{subject} is outside this tool's base URL.")
    return url
