"""The operators' console."""

from fastapi import FastAPI

from errands.api.console import actions, bulk, login, pages, routing, run

__all__ = ["actions", "bulk", "install", "login", "pages", "run"]  # Importing a module registers its routes.


def install(app: FastAPI) -> None:
    app.router.routes += [*routing.routes, routing.FALLBACK]
