"""What every console route goes through: its session, its permission, the checks on a form, errors and headers."""

import time
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from importlib import resources
from typing import Any

import structlog
from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.routing import Route

from errands.api.console import session
from errands.api.console.rendering import url
from errands.api.console.visit import Visit
from errands.errors import ApiError, Conflict, Invalid, NotFound, Unauthorized
from errands.services.authorization import get_permission

log = structlog.get_logger()
Handler = Callable[..., Awaitable[Response]]
routes: list[Route] = []
_HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "cache-control": "no-store",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",  # With no-referrer, a browser would send our own forms with `Origin: null`.
}
_MEDIA_TYPES = {"css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_STATIC = {file.name: file for file in resources.files(__package__).joinpath("static").iterdir()}


def route[Decorated: Handler](
    method: str, path: str, service: Callable[..., Any] | None, *, refused: Handler | None = None
) -> Callable[[Decorated], Decorated]:
    """With no permission it needs no session. `refused` shows the form again when what it asked cannot be done."""
    permission = get_permission(service) if service else None

    def add(handler: Decorated) -> Decorated:
        async def guarded(visit: Visit, **parameters: str) -> Response:
            if permission:
                visit.caller, visit.actor = await session.unseal(visit.context, visit.cookie)
                visit.caller.check_permission(permission)
            if method == "POST":
                await visit.read_form()
            try:
                return await handler(visit, **parameters)
            except (Invalid, Conflict) as error:
                if not refused:
                    raise
                visit.error = error
                return await refused(visit, **parameters)

        routes.append(_route(path, [method], guarded))
        return handler

    return add


def _route(path: str, methods: list[str], handler: Handler) -> Route:
    path = f"/console{path}"

    async def endpoint(request: Request) -> Response:
        visit, began = Visit(request), time.monotonic()
        try:
            response = await handler(visit, **request.path_params)
        except Unauthorized:
            back = url(visit.path, visit.query) if request.method == "GET" else None
            response = visit.redirect(url("/console/login", back=back))
        except ApiError as error:
            response = _error(visit, error)
        except ClientDisconnect:
            response = Response(status_code=400)
        except Exception:
            log.exception("a console page failed", route=path)
            response = _error(visit, ApiError("an internal error; the API's log has the stack"))
        response.headers.update(_HEADERS)
        key = visit.caller.key.name if hasattr(visit, "caller") else None
        say = log.debug if "x-live" in request.headers else log.info
        seconds = round(time.monotonic() - began, 3)
        say("request", method=request.method, route=path, status=response.status_code, key=key, seconds=seconds)
        return response

    return Route(path, endpoint, methods=methods, include_in_schema=False)


def _error(visit: Visit, error: ApiError) -> Response:
    visit.error = error
    return visit.render("error.html", title=HTTPStatus(error.status).phrase)


@route("GET", "/static/{name}", None)
async def static(visit: Visit, name: str) -> Response:
    if name not in _STATIC:
        raise NotFound("there is no such file")
    return Response(_STATIC[name].read_bytes(), media_type=_MEDIA_TYPES.get(name.rpartition(".")[2]))


async def _missing(visit: Visit, rest: str) -> Response:
    if not rest:
        return visit.redirect("/console")
    visit.caller, visit.actor = await session.unseal(visit.context, visit.cookie)
    raise NotFound("there is no such page")


FALLBACK = _route("/{rest:path}", ["GET", "POST"], _missing)
