"""Client behaviour that needs no API."""

import inspect

import pytest

from errands import AsyncClient, Client, ConfigError, errors
from errands.testing.process import allocate_port


def test_sync_and_async_clients_have_the_same_signatures():
    def get_signatures(client):
        return {name: inspect.signature(method) for name, method in vars(client).items() if name[0] != "_"}

    assert get_signatures(Client) == get_signatures(AsyncClient) != {}


@pytest.mark.parametrize(
    ("url", "key"), [("127.0.0.1:1", "k"), ("http://127.0.0.1:x", "k"), ("http://127.0.0.1:1", "é")]
)
def test_invalid_url_or_key_is_a_config_error(url, key):
    with pytest.raises(ConfigError, match="ERRANDS_"):
        Client(url, key)


def test_unreachable_api_raises_unavailable():
    with (
        Client(f"http://127.0.0.1:{allocate_port()}", "k", retry_seconds=0.1) as client,
        pytest.raises(errors.Unavailable),
    ):
        client.submit("x")


def test_wait_timeout_applies_while_the_api_is_unreachable():
    with (
        Client(f"http://127.0.0.1:{allocate_port()}", "k", retry_seconds=3600) as client,
        pytest.raises(errors.Unavailable),
    ):
        client.wait("a-run", timeout=0.1)
