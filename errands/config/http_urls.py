"""Validating the URLs that a worker posts to, and finding their proxies."""

import urllib.request
from contextlib import suppress
from urllib.parse import SplitResult, urlsplit

from errands.errors import ConfigError
from errands.observability.secrets import register_url_passwords


def parse_http_url(text: str, path: str) -> SplitResult:
    with suppress(ValueError):
        url = urlsplit(text)
        if url.scheme in ("http", "https") and url.hostname and url.port != 0:
            return url
    raise ConfigError(f"{path}: it must start with http:// or https://, and have a valid host and port")


def find_proxy(url: SplitResult) -> str | None:
    """Read the proxy variables here, since aiohttp's `trust_env` would also send ~/.netrc logins to servers."""
    proxy = urllib.request.getproxies().get(url.scheme)
    if not proxy or any(map(urllib.request.proxy_bypass, (url.hostname or "", url.netloc.rpartition("@")[2]))):
        return None
    if "://" not in proxy:
        proxy = f"http://{proxy}"
    register_url_passwords(proxy)
    return parse_http_url(proxy, f"{url.scheme.upper()}_PROXY").geturl()
