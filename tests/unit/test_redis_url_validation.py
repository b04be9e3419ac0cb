"""Validation of ERRANDS_REDIS_URL."""

import pytest

from errands.broker.notifications import Broker
from errands.errors import ConfigError


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("redis://:hunter2@host?socket_timout=1", "unknown parameter 'socket_timout'.*socket_timeout"),
        ("redis://:hunter2@host?db=two", "'db'"),
        ("redis://:hunter2@host?db=-1", "db must be at least 0, not -1"),
        ("redis://:hunter2@host/two", "database number"),
        ("redis://:hunter2@host?socket_timeout=0", "socket_timeout must be"),
        ("redis://:hunter2@host?protocol=4", "protocol must be 2 or 3"),
        ("redis://:hunter2@host?ssl_cert_reqs=required", "ssl_cert_reqs requires the scheme rediss://"),
        ("rediss://:hunter2@host?ssl_cert_reqs=yes", "ssl_cert_reqs must be .* not 'yes'"),
        ("rediss://:hunter2@host?ssl_ca_certs=missing.pem", "ssl_ca_certs is 'missing.pem'"),
        ("redis://:hunter2/x@host", "percent-encode"),
    ],
)
def test_invalid_url_is_a_config_error_without_the_password(url, expected):
    with pytest.raises(ConfigError, match=expected) as raised:
        Broker(url)

    assert "hunter2" not in str(raised.value)
