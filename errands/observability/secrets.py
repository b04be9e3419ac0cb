"""A registry of this process's secrets, which are masked in trails, logs and model requests."""

import json
import os
import re
from contextvars import ContextVar
from urllib.parse import quote, quote_plus, unquote

MASK = "[secret]"
_MIN_SECRET_LENGTH = 4  # Masking a shorter value would corrupt ordinary text.
_MIN_FOREIGN_SECRET_LENGTH = 12
_SECRET_NAME = re.compile(r"(^|_)(KEY|APIKEY|TOKEN|SECRET|PASS|PASSWD|PASSWORD|PAT|CREDENTIALS?)$|PGPASSWORD", re.I)
_secrets: list[str] = []
_call_secrets: ContextVar[tuple[str, ...]] = ContextVar("call_secrets", default=())


def register_secret(secret: str) -> None:
    """Mask `secret` in this process, including its URL-encoded, JSON-escaped and `repr` forms."""
    _secrets[:] = _sort_longest_first({*_secrets, *_list_encodings(secret)})


def register_call_secret(secret: str) -> None:
    """Mask `secret` in the current call's task only, so that per-tenant tokens do not accumulate in the process."""
    _call_secrets.set((*_call_secrets.get(), *_list_encodings(secret)))


def register_url_passwords(text: str, min_length: int = 0) -> None:
    """Register the password and the secret query parameters of each URL in `text`."""
    for groups in re.findall(r"(?i)://[^/:@\s]*:([^/\s]+)@|[?&][\w-]*(?:password|key|token|secret)=([^&\s]+)", text):
        password = "".join(groups)
        if len(password) >= min_length and not re.fullmatch(r"\{\w+\}", password):  # Not a `credentials` placeholder.
            register_secret(password)
            register_secret(unquote(password))


def mask_secrets(text: str) -> str:
    call_secrets = _call_secrets.get()
    for secret in _sort_longest_first({*_secrets, *call_secrets}) if call_secrets else _secrets:
        text = text.replace(secret, MASK)
    return text


def _list_encodings(secret: str) -> set[str]:
    if len(secret) < _MIN_SECRET_LENGTH:
        return set()
    quoted = json.dumps(secret), json.dumps(secret, ensure_ascii=False), repr(secret)
    return {secret, quote(secret), quote(secret, safe=""), quote_plus(secret), *(text[1:-1] for text in quoted)}


def _sort_longest_first(secrets: set[str]) -> list[str]:
    """One secret may contain another, and masking the shorter one first would expose the rest."""
    return sorted(secrets, key=len, reverse=True)


def register_environment_secrets() -> None:
    """Errands' own keys and URL passwords, and those that users' tools may read from the environment."""
    for name, raw_value in os.environ.items():
        value = raw_value.strip()
        # A short value of another program's variable, such as SORT_KEY, would mask ordinary words in results.
        min_length = 0 if name.startswith(("ANTHROPIC_", "ERRANDS_")) else _MIN_FOREIGN_SECRET_LENGTH
        is_path = min_length and value.startswith("/")
        if _SECRET_NAME.search(name) and len(value) >= min_length and not is_path:
            for secret in value.split(",") if name == "ERRANDS_AUDIT_KEY" else [value]:
                register_secret(secret.strip())
        register_url_passwords(value, min_length)
