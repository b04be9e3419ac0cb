"""The cookie that keeps a browser signed in, and the proof that a form came from one of its pages.

The cookie is the key, encrypted under the digest that Postgres holds. So processes need no secret in common, a stolen
cookie does not give the key away, and whoever can only read the database cannot make one.
"""

import hmac
import json
from base64 import urlsafe_b64encode
from urllib.parse import quote

from cryptography.fernet import Fernet, InvalidToken
from fastapi import Request, Response

from errands.errors import Forbidden, Unauthorized
from errands.services.authorization import Caller
from errands.services.context import ServiceContext
from errands.store.keys import find_digest_by_prefix, hash_secret

COOKIE = "errands_session"
SECONDS = 12 * 3600


def seal(secret: str, actor: str | None) -> str:
    digest = hash_secret(secret)
    token = _cipher(digest).encrypt(json.dumps([secret, actor], ensure_ascii=False).encode())
    return f"{digest[:8].hex()}.{token.hex()}"


async def unseal(context: ServiceContext, cookie: str) -> tuple[Caller, str | None]:
    """Who is signed in, and the name that they gave."""
    try:
        start, token = map(bytes.fromhex, cookie.split("."))
        if not (digest := await find_digest_by_prefix(context.database, start)):
            raise InvalidToken
        secret, actor = json.loads(_cipher(digest).decrypt(token, SECONDS))
    except ValueError, InvalidToken:
        raise Unauthorized("sign in first") from None
    return await Caller.authenticate(context, hash_secret(secret)), actor


def csrf_token(cookie: str) -> str:
    return hmac.digest(cookie.encode(), b"csrf", "sha256").hex()


def check_token(cookie: str, token: str) -> None:
    if not (cookie and hmac.compare_digest(csrf_token(cookie).encode(), token.encode())):
        raise Forbidden("the form has expired, or the browser keeps no cookies; reload its page and try again")


def check_origin(request: Request) -> None:
    headers = request.headers
    if site := headers.get("sec-fetch-site"):  # Unlike the test below, this holds behind a proxy that changes Host.
        ours = site in ("same-origin", "none")
    else:
        hosts = headers.get("host"), headers.get("x-forwarded-host")
        ours = "origin" not in headers or headers["origin"].partition("://")[2] in hosts
    if not ours:
        raise Forbidden("the form was sent from another site")


def set_cookie(request: Request, response: Response, name: str, value: str, seconds: int = SECONDS) -> None:
    # Any proxy is believed, since a false claim only makes the sender's own cookie stricter.
    said = [request.scope["scheme"], request.headers.get("x-forwarded-proto", "").split(",")[0].strip().lower()]
    secure = "https" in said or "proto=https" in request.headers.get("forwarded", "").replace('"', "").lower()
    response.set_cookie(name, quote(value), seconds, path="/console", secure=secure, httponly=True, samesite="lax")


def _cipher(digest: bytes) -> Fernet:
    return Fernet(urlsafe_b64encode(hmac.digest(digest, b"session", "sha256")))
