"""Rejects model-written parameters that web frameworks read in place of a request's method or tenant."""

import re
from collections.abc import Collection
from urllib.parse import parse_qsl

import httpx2

from errands.errors import ToolError

_HTTP_METHODS = {"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "MERGE", "PURGE"}


def reject_method_override(method: str, url: httpx2.URL, body: object) -> None:
    parameters = _list_query_parameters(url)
    if isinstance(body, dict) and "_method" in body:
        parameters.append(("_method", str(body["_method"])))
    for name, value in parameters:
        requested_method = value.strip().upper()
        # A parameter named `method` is usually data, as in `method=card`.
        is_override = (name != "method" or requested_method in _HTTP_METHODS) and requested_method != method
        if is_override and re.fullmatch(r"(http)?method(override)?", _normalize_name(name)):
            raise ToolError(f"The parameter {name!r} is not allowed: it could override the method {method}.")


def reject_tenant_override(tenant: str | None, url: httpx2.URL, tenant_headers: Collection[str]) -> None:
    reserved_names = {"tenant", *map(_normalize_name, tenant_headers)}
    for name, value in _list_query_parameters(url):
        if _normalize_name(name) in reserved_names and value != tenant:
            raise ToolError(f"The parameter {name!r} is not allowed: it could override the run's tenant.")


def _list_query_parameters(url: httpx2.URL) -> list[tuple[str, str]]:
    return parse_qsl(url.query.decode().replace(";", "&"), keep_blank_values=True)  # Some servers also split at `;`.


def _normalize_name(name: str) -> str:
    """`X-Tenant-Id`, `tenantId` and `tenant[]` all become `tenant`."""
    return re.sub(r"^x[-_]|\[.*|[^a-z0-9]", "", name.lower()).removesuffix("id")
