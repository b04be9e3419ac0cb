"""What precedes every route under /v1: authentication, the service's permission, and checks on the query and body."""

import time
from collections.abc import Callable, Coroutine
from typing import Annotated, Any

import structlog
from fastapi import APIRouter, Depends, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.datastructures import QueryParams

from errands.api.problems import RESPONSES
from errands.api.request_body import parse_json_body, read_body
from errands.domain.validation import suggest_name
from errands.errors import ApiError, Invalid, Unauthorized
from errands.services.authorization import Caller, get_permission
from errands.store.keys import hash_secret

log = structlog.get_logger()


class _JsonRequest(Request):
    """A request whose body has been read, and is parsed as JSON regardless of its content-type."""

    def __init__(self, request: Request, body: bytes) -> None:
        headers = [(b"content-type", b"application/json"), *request.scope["headers"]]
        super().__init__({**request.scope, "headers": headers}, request.receive)
        self._json_bytes, self._json_value = body, parse_json_body(body) if body else None

    async def body(self) -> bytes:
        return self._json_bytes

    async def json(self) -> Any:
        return self._json_value


class _AuthenticatedRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        call_endpoint = super().get_route_handler()
        permission = (self.openapi_extra or {})["x-permission"]
        parameter_names = [field.alias for field in self.dependant.query_params]

        async def handle_request(request: Request) -> Response:
            started_at, status, key = time.monotonic(), 500, None
            try:
                request.state.caller = caller = await _authenticate_request(request)
                key = caller.key.name
                caller.check_permission(permission)  # The service checks too, but only after the body is parsed.
                _check_query(request.query_params, parameter_names)
                if self.body_field:
                    request = _JsonRequest(request, await read_body(request))
                response = await call_endpoint(request)
                status = response.status_code
                return response
            except (ApiError, RequestValidationError) as error:
                status = getattr(error, "status", 422)
                raise
            finally:
                seconds = round(time.monotonic() - started_at, 3)
                log.info("request", method=request.method, route=self.path, status=status, key=key, seconds=seconds)

        return handle_request


router = APIRouter(
    route_class=_AuthenticatedRoute, responses=RESPONSES, generate_unique_id_function=lambda route: route.name
)


def route[Endpoint: Callable[..., Any]](
    method: str, path: str, service: Callable[..., Any], **options: Any
) -> Callable[[Endpoint], Endpoint]:
    """Register an endpoint that calls `service`, whose permission it requires."""
    extra: dict[str, Any] = {"x-permission": get_permission(service), "security": [{"key": []}]}
    return router.api_route(f"/v1{path}", methods=[method], openapi_extra=extra, **options)


def _check_query(query: QueryParams, parameter_names: list[str]) -> None:
    """FastAPI would ignore `?dry_run=true`, and keep only the last value of `?state=dead&state=queued`."""
    seen_names = set()
    for name, _ in query.multi_items():
        if name not in parameter_names and parameter_names != ["query"]:  # That is a model, which checks its own keys.
            raise Invalid.for_field("query", f"unknown key {name[:100]!r}; {suggest_name(name, parameter_names)}")
        if name in seen_names and name != "by":
            raise Invalid.for_field(name[:100], "it may be given only once")
        seen_names.add(name)


async def _authenticate_request(request: Request) -> Caller:
    scheme, _, secret = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not secret.strip():
        raise Unauthorized("send a key as `Authorization: Bearer KEY`; `errands keys create` makes one")
    return await Caller.authenticate(request.app.state.context, hash_secret(secret.strip()))


async def _get_caller(request: Request) -> Any:
    return request.state.caller


CurrentCaller = Annotated[Caller, Depends(_get_caller)]
