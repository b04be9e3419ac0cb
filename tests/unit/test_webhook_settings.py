"""Validation of a webhook's URL and secrets."""

from base64 import b64encode

import pytest

from errands import ConfigError
from errands.config.file import WebhookConfig
from errands.observability import secrets
from errands.worker.maintenance.webhook_sender import WebhookSender

SECRET = f"whsec_{b64encode(b'a' * 25).decode()}"


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"secret": "c2VjcmV0"}, "secret: it must decode to at least 24 bytes, not 6"),
        ({"secret": f"{SECRET} {b64encode(bytes(23)).decode()}"}, "at least 24 bytes, not 23"),
        ({"secret": SECRET.replace("whsec_", "whsk_")}, "must be base64"),
        ({"secret": []}, "at least one secret"),
        ({"url": "https:///path"}, "url: .* valid host"),
        ({"url": "http://127.0.0.1:port/"}, "url: .* valid host and port"),
    ],
)
def test_invalid_settings_are_config_errors(monkeypatch, settings, expected):
    monkeypatch.setattr(secrets, "_secrets", [])
    webhook = WebhookConfig(**{"url": "http://127.0.0.1/", "secret": b64encode(bytes(24)).decode()} | settings)
    with pytest.raises(ConfigError, match=expected):
        WebhookSender("billing", webhook, database=None)
