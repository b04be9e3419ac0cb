"""Signing in and out."""

import secrets

from fastapi import Response

from errands.api.console import session
from errands.api.console.routing import route
from errands.api.console.visit import Visit, parse
from errands.errors import Invalid, Unauthorized
from errands.schemas.requests import WriteRequest
from errands.services.operations import get_status
from errands.store.keys import hash_secret


@route("GET", "/login", None)
async def form(visit: Visit) -> Response:
    known, visit.cookie = visit.cookie, visit.cookie or secrets.token_hex()  # The form's token is made from it.
    response = visit.render("login.html", name="" if _holds_a_key(visit) else visit.form.get("name", ""))
    if not known:
        session.set_cookie(visit.request, response, session.COOKIE, visit.cookie)
    return response


@route("POST", "/login", None, refused=form)
async def sign_in(visit: Visit) -> Response:
    if _holds_a_key(visit):
        raise Invalid("the name looks like a key, and names are shown in the trail")
    actor = parse(WriteRequest, {"actor": visit.form.get("name", "").strip() or None}).actor
    secret = visit.form.get("key", "").strip()
    if not await visit.context.find_key(hash_secret(secret)):
        visit.error = Unauthorized("the key is unknown, or has been revoked")
        return await form(visit)
    response = visit.redirect(visit.back)
    session.set_cookie(visit.request, response, session.COOKIE, session.seal(secret, actor))
    return response


@route("POST", "/logout", get_status)
async def sign_out(visit: Visit) -> Response:
    response = visit.redirect("/console/login")
    session.set_cookie(visit.request, response, session.COOKIE, "", 0)
    return response


def _holds_a_key(visit: Visit) -> bool:
    return "errands_" in visit.form.get("name", "")
