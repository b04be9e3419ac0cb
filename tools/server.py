"""Anthropic's server tools. Each setting is sent to the Messages API under the same name."""

import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, ClassVar, Literal, Self

from pydantic import PositiveInt, ValidationInfo, field_serializer, field_validator, model_validator

from errands.domain.validation import StrictModel
from errands.toolkit.definitions import ServerTool, Toolset


class _ServerToolset(Toolset):
    fixed_fields: ClassVar[dict[str, Any]]

    @model_validator(mode="after")
    def _reject_common_options(self) -> Self:
        for key in Toolset.model_fields:
            if key != "name" and getattr(self, key) is not None:
                raise ValueError(f"{key} cannot apply to a tool that Anthropic runs inside the model's turn")
        return self

    @asynccontextmanager
    async def open(self) -> AsyncIterator[list[ServerTool]]:
        yield [ServerTool(self.model_dump(exclude_none=True) | self.fixed_fields)]


class _WebToolset(_ServerToolset):
    matches_paths: ClassVar[bool]

    max_uses: PositiveInt | None = None
    """The maximum number of uses in one turn."""
    allowed_domains: list[str] | None = None
    blocked_domains: list[str] | None = None

    @field_validator("allowed_domains", "blocked_domains")
    @classmethod
    def _normalize_domains(cls, entries: list[str] | None, info: ValidationInfo) -> list[str] | None:
        if entries == [] and info.field_name == "allowed_domains":
            raise ValueError("the list is empty; omit it to allow every domain")
        # The API rejects a list that is empty or has duplicates.
        return list(dict.fromkeys(map(cls._normalize_domain, entries or []))) or None

    @classmethod
    def _normalize_domain(cls, entry: str) -> str:
        """Reject an entry that would fail every request, or would match nothing."""
        host, _, path = entry.partition("/")
        if "://" in entry:
            raise ValueError(f"{entry!r} has a scheme; write the domain without it")
        if not entry.isascii():
            raise ValueError(f"{entry!r} is not ASCII; write the domain in Punycode (xn--) and percent-encode the path")
        if "*" in host:
            raise ValueError(f"{entry!r} has a wildcard in its domain; a domain already includes its subdomains")
        if not re.fullmatch(r"[\w-]+(\.[\w-]+)*", host) or re.search(r"[\s?#]", path):
            raise ValueError(f"{entry!r} is not a domain such as example.com, with no port, query or whitespace")
        if path and not cls.matches_paths:
            raise ValueError(f"{entry!r} has a path, so it would match nothing: web_fetch matches the domain only")
        return f"{host.lower()}/{path}" if path else host.lower()

    @model_validator(mode="after")
    def _reject_both_domain_lists(self) -> Self:
        if self.allowed_domains is not None and self.blocked_domains is not None:
            raise ValueError("set allowed_domains or blocked_domains, not both")
        return self


class UserLocation(StrictModel):
    type: Literal["approximate"] = "approximate"
    city: str | None = None
    region: str | None = None
    country: str | None = None
    timezone: str | None = None


# Without `allowed_callers`, the API would enable code execution and call the web tools through it.
class WebSearch(_WebToolset):
    matches_paths: ClassVar[bool] = True
    fixed_fields: ClassVar[dict[str, Any]] = {
        "type": "web_search_20260318",
        "name": "web_search",
        "allowed_callers": ["direct"],
    }

    user_location: UserLocation | None = None


class WebFetch(_WebToolset):
    matches_paths: ClassVar[bool] = False
    fixed_fields: ClassVar[dict[str, Any]] = {
        "type": "web_fetch_20260318",
        "name": "web_fetch",
        "allowed_callers": ["direct"],
    }

    max_content_tokens: PositiveInt | None = None
    use_cache: bool | None = None
    citations: bool | None = None

    @field_serializer("citations")
    def _serialize_citations(self, enabled: bool) -> dict[str, bool]:
        return {"enabled": enabled}


class CodeExecution(_ServerToolset):
    fixed_fields: ClassVar[dict[str, Any]] = {"type": "code_execution_20260521", "name": "code_execution"}
