"""Secret masking in a process with configured logging."""

import json
import os
import subprocess
import sys


def test_masked_log_lines_are_valid_json():
    code = """
import logging, structlog
from errands.observability.logs import configure_logging
configure_logging()
structlog.get_logger().info("turn", tokens=12345, errors=[OSError("key 1234")])
logging.getLogger("library").warning("key %s", 1234)
"""
    env = os.environ | {"ANTHROPIC_API_KEY": "1234"}
    process = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, check=True)
    structlog_line, stdlib_line = map(json.loads, process.stderr.splitlines())
    assert (structlog_line["tokens"], structlog_line["errors"], stdlib_line["event"]) == (
        12345,
        ["key [secret]"],
        "key [secret]",
    )
