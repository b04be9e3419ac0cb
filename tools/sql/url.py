"""The `url` of a `sql` table, whose {placeholders} are filled in for each call."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import quote, unquote

from errands.errors import ToolError
from errands.tools.credentials import PLACEHOLDER

MAX_IDENTIFIER_BYTES = 63

_POSTGRES_URL = re.compile(
    r"postgresql://(?:(?P<user>[^:/?]*)(?::(?P<password>[^/?]*|[^/@]*))?@)?"
    r"(?P<host>[^/?]*)(?:/(?P<database>[^?]*))?"
)
_SQLITE_URL = re.compile(r"sqlite:///(?P<path>[^?]*)")
_QUERY_PARAMETER = re.compile(r"[?&](?P<key>[^=&]*)=(?P<value>[^&]*)")
_SECRET_COMPONENT = re.compile(r"(?i)password|key|token|secret")
_PARAMETER_ALIASES = {"dbname": "database", "hostaddr": "host", "unix_sock": "host"}
_LOGIN_COMPONENTS = {"user", "password", "host", "port", "database", "path"}

# Percent-encoding does not protect these: each is parsed again after decoding, or is a NUL-terminated string.
_DEFAULT_VALUE_RULE = (r"[^\x00]+", "have no NUL character")
_VALUE_RULES = {
    "host": (r"[A-Za-z0-9_.-]+", "have only letters, digits, dots, hyphens and underscores"),
    "port": (r"[0-9]+", "be a number"),
    "path": (r"(?![.~])[^/\\\x00]+", "be one file or directory name that does not start with . or ~"),
    "options": (r"[^\s\\\x00]+", "have no whitespace or backslash"),
}


@dataclass(frozen=True)
class _Component:
    name: str
    start: int
    end: int


class UrlTemplate:
    """Raises ValueError for a misplaced placeholder. Messages omit braces, since config masks `{password}`."""

    def __init__(self, url: str, has_credentials: bool) -> None:
        self._url = url
        self._placeholders: list[tuple[re.Match[str], _Component]] = []
        components = _parse_components(url)
        for match in PLACEHOLDER.finditer(url):
            component = next((part for part in components if part.start <= match.start() < part.end), None)
            if component is None:
                raise ValueError(f"url has the placeholder {match[1]} outside a login or a query parameter's value")
            is_partial_password = component.name == "password" and match.span() != (component.start, component.end)
            if is_partial_password and not has_credentials and match[1] != "tenant":
                continue  # Literal braces in a password.
            if sum(part.name == component.name for part in components) > 1:
                raise ValueError(f"url sets {component.name} twice, so the placeholder {match[1]} might be ignored")
            self._placeholders.append((match, component))
        self.names = {match[1] for match, _ in self._placeholders}
        self.secret_names = {match[1] for match, part in self._placeholders if _SECRET_COMPONENT.search(part.name)}
        self.has_login_placeholder = any(part.name in _LOGIN_COMPONENTS for _, part in self._placeholders)

    def build_url(self, values: Mapping[str, str], tenant: str | None) -> str:
        """Raises ToolError for a value that could select another host, file or login than the template allows."""
        url = self._url
        for match, component in reversed(self._placeholders):
            name = match[1]
            value = _validate_tenant(tenant, component.name) if name == "tenant" else values[name]
            pattern, requirement = _VALUE_RULES.get(component.name, _DEFAULT_VALUE_RULE)
            if not re.fullmatch(pattern, value):
                raise ToolError(f"The value of {name} is part of the URL's {component.name}, so it must {requirement}.")
            url = url[: match.start()] + quote(value, safe="") + url[match.end() :]
        # Postgres truncates a longer name, so two tenants could get the same role or database.
        identifier_names = {"user", "database"} & {part.name for _, part in self._placeholders}
        for part in _parse_components(url):
            byte_count = len(unquote(url[part.start : part.end]).encode())
            if part.name in identifier_names and byte_count > MAX_IDENTIFIER_BYTES:
                raise ToolError(f"The {part.name} name has {byte_count} bytes; the maximum is {MAX_IDENTIFIER_BYTES}.")
        return url


def _parse_components(url: str) -> list[_Component]:
    """The non-empty parts of the login and, for Postgres, the value of each query parameter, named by its key."""
    login = _POSTGRES_URL.match(url) or _SQLITE_URL.match(url)
    assert login
    components = [_Component(name, *login.span(name)) for name, text in login.groupdict().items() if text]
    if login.re is _POSTGRES_URL:
        for parameter in _QUERY_PARAMETER.finditer(url, login.end()):
            name = _PARAMETER_ALIASES.get(parameter["key"], parameter["key"])
            components.append(_Component(name, *parameter.span("value")))
    return components


def _validate_tenant(tenant: str | None, component_name: str) -> str:
    if not tenant:
        raise ToolError("This tool needs a tenant, and the run has none.")
    # A dot in a host would select another domain, and DNS does not distinguish ACME from acme.
    unsafe_pattern = r"[^a-z0-9_-]" if component_name == "host" else r"[/\\%;]|^\."
    if not tenant.isprintable() or tenant != tenant.strip() or re.search(unsafe_pattern, tenant):
        raise ToolError(f"The run's tenant has characters that are not safe in the URL's {component_name}.")
    return tenant
