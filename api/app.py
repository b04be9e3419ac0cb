"""The FastAPI application."""

import asyncio
from importlib.metadata import version

from fastapi import FastAPI
from fastapi.responses import RedirectResponse

from errands.api import console, problems
from errands.api.routes import operations, run_actions, run_reads, submission  # noqa: F401 - each registers its routes
from errands.api.routes.router import router
from errands.errors import Unavailable
from errands.services.context import ServiceContext


def create_app(context: ServiceContext) -> FastAPI:
    app = FastAPI(
        title="Errands",
        version=version("errands"),
        docs_url=None,  # Both of FastAPI's pages load scripts from a CDN.
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
        routes=list(router.routes),
    )
    app.state.context = context
    problems.install_error_handlers(app)
    console.install(app)

    @app.get("/", include_in_schema=False)
    async def redirect_to_console() -> RedirectResponse:
        return RedirectResponse("/console")

    @app.get("/healthz")
    async def check_liveness() -> dict[str, str]:
        """The process is up."""
        return {"status": "ok"}

    @app.get("/readyz", responses={503: problems.RESPONSES[503]})
    async def check_readiness() -> dict[str, str]:
        """Postgres accepts writes. Redis is not checked, since everything works without it."""
        if not context.is_schema_checked:
            raise Unavailable("the schema has not been checked yet")
        try:
            async with asyncio.timeout(3):
                await context.database.check_writable()
        except TimeoutError:
            raise Unavailable("Postgres did not respond within 3 seconds") from None
        return {"status": "ok"}

    build_default_openapi = app.openapi

    def build_openapi() -> dict[str, object]:
        document = build_default_openapi()
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        return document

    app.openapi = build_openapi  # type: ignore[method-assign]
    return app
