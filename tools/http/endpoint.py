"""The URL and headers of an `http` or `mcp` table, with their {placeholders} filled for one call."""

import asyncio
import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import quote

import httpx2

from errands.errors import ConfigError, ToolError
from errands.observability.secrets import register_call_secret
from errands.toolkit.definitions import Call
from errands.tools.credentials import PLACEHOLDER, CredentialsProvider

_MALFORMED_PLACEHOLDER = re.compile(r"\{\s*[A-Za-z_.-]+\s*\}")
_URL_PARTS = re.compile(r"(?s)\w+://(?:[^/?#]*@)?(?P<host>[^/?#]*)(?P<path>[^?#]*)")


@dataclass(frozen=True, slots=True)
class Endpoint:
    url: str = field(repr=False)
    headers: frozendict[str, str] = field(repr=False)


class EndpointTemplate:
    def __init__(
        self, toolset_name: str, url: str, headers: dict[str, str], credentials: str | None, call_timeout: float
    ) -> None:
        self._url, self._headers = url, {name: value.strip() for name, value in headers.items()}
        for name, value in self._headers.items():
            if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII) or re.search(r"[\x00-\x08\n-\x1f\x7f]", value):
                raise ConfigError(f"tools.{toolset_name}.headers: {name!r} has an invalid name or a control character")
            if match := _MALFORMED_PLACEHOLDER.search(PLACEHOLDER.sub("1", value)):
                raise ConfigError(
                    f"tools.{toolset_name}.headers.{name}: {match[0]} is not a valid placeholder; "
                    "a name has only letters, digits and underscores"
                )
        self.placeholders = {*PLACEHOLDER.findall(text) for text in (url, *headers.values())}
        self.tenant_headers = [name for name, value in headers.items() if "{tenant}" in value]
        credential_names = self.placeholders - {"tenant"}
        if credential_names and not credentials:
            raise ConfigError(
                f'tools.{toolset_name}: {{{min(credential_names)}}} has no value; set credentials = "module:function"'
            )
        if credentials and not credential_names:
            raise ConfigError(f"tools.{toolset_name}.credentials: neither the URL nor a header has a {{placeholder}}")
        self._provider = CredentialsProvider(toolset_name, credentials, credential_names) if credentials else None
        # At the call's own timeout, a write that was never sent would be recorded as an unknown outcome.
        self._credentials_timeout = call_timeout / 4

    async def resolve_endpoint(self, call: Call, *, require_tenant: bool = True) -> Endpoint:
        """Fill every placeholder, or raise ToolError. If no tenant is required or given, omit headers that use it."""
        if require_tenant and "tenant" in self.placeholders and not call.tenant:
            raise ToolError("This tool needs a tenant, and the run has none.")
        values = {"tenant": call.tenant or ""} | await self._fetch_credentials(call)
        url = PLACEHOLDER.sub(lambda match: _encode_for_url(match, values[match[1]]), self._url)
        if not parse_url_template(url):
            raise ToolError("The URL is invalid after its placeholders are filled.")
        headers = {
            name: PLACEHOLDER.sub(lambda match: _check_header_value(match, values[match[1]]), template)
            for name, template in self._headers.items()
            if call.tenant or name not in self.tenant_headers
        }
        return Endpoint(url, frozendict(headers))

    async def _fetch_credentials(self, call: Call) -> dict[str, str]:
        if not self._provider:
            return {}
        try:
            async with asyncio.timeout(self._credentials_timeout):
                values = await self._provider.fetch_values(call)
        except TimeoutError:
            raise ToolError(f"The credentials function timed out after {self._credentials_timeout:g} s.") from None
        for value in values.values():
            if match := re.fullmatch(r"(?i)(?:Bearer|Basic|Token) (.+)", value):  # A server may echo the token alone.
                register_call_secret(match[1])
        return values


def parse_url_template(template: str) -> httpx2.URL | None:
    """The URL with a sample value in each placeholder, or None if that is not a valid HTTP URL."""
    sample = PLACEHOLDER.sub("1", template)
    with suppress(httpx2.InvalidURL, UnicodeError):
        url = httpx2.URL(sample)
        if url.scheme in ("http", "https") and url.host and (url.port or 0) < 2**16 and not set("{}") & set(sample):
            return url
    return None


def _encode_for_url(placeholder: re.Match[str], value: str) -> str:
    parts = _URL_PARTS.match(placeholder.string)
    assert parts
    if placeholder.start() in range(*parts.span("host")):
        # A tenant is one DNS label. A credentials function may return a whole host name.
        is_safe = bool(re.fullmatch(r"[\w-]+" if placeholder[1] == "tenant" else r"[\w-]+(\.[\w-]+)*", value, re.ASCII))
    elif placeholder.start() in range(*parts.span("path")):
        # Percent-encoding is not enough here: servers and proxies decode a path before they route it.
        is_safe = not re.search(r"[/\\%;]|^\.", unicodedata.normalize("NFKC", value))
    else:
        is_safe = True
    return quote(_require_safe_value(placeholder, value, is_safe), safe="")


def _check_header_value(placeholder: re.Match[str], value: str) -> str:
    """Reject a value that would end its JSON string, or its item in a list of key=value pairs such as a cookie."""
    template = placeholder.string
    delimiters = '"\\' if '"' in template else ";," if "=" in template else ""
    return _require_safe_value(placeholder, value, set(delimiters).isdisjoint(value))


def _require_safe_value(placeholder: re.Match[str], value: str, is_safe: bool) -> str:
    if not is_safe or not value.isprintable() or value != value.strip():
        raise ToolError(f"The value of {placeholder[0]} has characters that are not safe in a request.")
    return value
