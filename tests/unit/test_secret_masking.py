"""Which values count as secrets, and how they are masked."""

import json
import os
from unittest.mock import patch
from urllib.parse import quote, urlencode

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from errands.config.file import expand_variables
from errands.observability import secrets
from errands.observability.secrets import mask_secrets, register_environment_secrets, register_secret
from errands.worker.tool_results import convert_return_value, format_exception


@pytest.mark.parametrize(
    ("table", "value", "expected_output"),
    [
        ({"headers": {"X-Team": "${VALUE}"}}, "canary", "[secret]"),
        ({"headers": {"Authorization": "${VALUE}"}}, "Bearer canary", "[secret]"),
        ({"api_key": "${VALUE}"}, "canary\n", "[secret]"),
        ({"env": {"DB_PWD": "${VALUE}"}}, "canary", "[secret]"),
        ({"url": "${VALUE}"}, "postgresql://agent:c%61nary@db/orders", "[secret]"),
        ({"url": "postgresql://agent:${VALUE}@db/orders"}, "canary", "[secret]"),
        ({"url": "${VALUE}"}, "https://mcp.example/?v=1&api_key=canary", "[secret]"),
        ({"folder": "${VALUE}"}, "canary", "canary"),
        ({"max_content_tokens": "${VALUE}"}, "canary", "canary"),
    ],
)
def test_only_credential_values_are_masked(monkeypatch, table, value, expected_output):
    monkeypatch.setattr(secrets, "_secrets", [])
    monkeypatch.setenv("VALUE", value)
    expand_variables(table, "tools", "any")
    assert mask_secrets("canary") == expected_output


@settings(derandomize=True, deadline=None, database=None)
@given(st.text("'\"\\/ &+%é\n", max_size=6), st.integers(0, 150), st.integers(1, 200))
def test_secret_is_masked_after_quoting_or_truncation(middle, padding, max_chars):
    secret = f"QQ{middle}QQ"
    with patch.object(secrets, "_secrets", []):
        register_secret(secret)
        for text in (secret, quote(secret), urlencode({"k": secret}), json.dumps(secret), repr(secret)):
            assert "Q" not in convert_return_value(f"{'x' * padding}{text}{'x' * 50}", max_chars).content
        assert "Q" not in convert_return_value({"key": secret}, max_chars).content
        assert "Q" not in format_exception(KeyError(secret), max_chars)


def test_secret_in_an_environment_variable_is_masked(monkeypatch):
    variables = {"STRIPE_SECRET_KEY": "sk_live_0123456789", "SHOP_URL": "mysql://shop:0123456789ab@db/shop"}
    variables |= {"SORT_KEY": "name", "TLS_KEY": "/etc/shop/tls.key", "CACHE_URL": "redis://:redis@cache"}
    monkeypatch.setattr(secrets, "_secrets", [])
    monkeypatch.setattr(os, "environ", variables)
    register_environment_secrets()
    assert [name for name, value in variables.items() if mask_secrets(value) != value] == list(variables)[:2]
