"""What an HTTP status proves about a write, for the `http` and `mcp` tools."""

import httpx2

# An allow list, because gateways define their own codes for a request that they forwarded and then lost.
# 302 and 303 are absent: they follow an applied write as often as they lead to a login page.
_NOT_APPLIED_STATUSES = frozenset(
    [301, 307, 308, *range(400, 408), *range(409, 418), *range(421, 427), 428, 429, 431, 451, 501, 505, 511]
)


def is_write_rejected(response: httpx2.Response) -> bool:
    """Whether the response shows that the write was not applied."""
    if response.status_code == 503:
        # Gateways also send 503 when the upstream times out or disconnects. Retry-After marks a deliberate refusal.
        return "Retry-After" in response.headers
    return response.status_code in _NOT_APPLIED_STATUSES


def is_transient_status(status: int) -> bool:
    return status in (408, 429) or status >= 500
