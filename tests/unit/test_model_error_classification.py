"""Which 400 responses pause an agent."""

import pytest

from errands.providers.messages_client import _classify_error


@pytest.mark.parametrize(
    ("message", "code", "expected_cause"),
    [
        ("This organization has been disabled.", "", "refused_key"),
        ("Rejected.", "claude_code_key_not_allowed", "refused_key"),
        ("Unsupported property claude_code_version", "", "rejected"),
        ("output_config.format.schema: invalid property 'data retention'", "", "rejected"),
    ],
)
def test_quoted_request_content_is_not_an_account_error(message, code, expected_cause):
    error = _classify_error(400, {"message": message, "details": {"error_code": code}}, {})
    assert (error.cause, error.is_account_wide) == (expected_cause, expected_cause == "refused_key")
