"""Constants that the agent loop tests and their fixtures share."""

import tomllib
from pathlib import Path

from errands.testing import Reply, call

CONFIG = Path(__file__).with_name("errands.toml")
SLOT_COUNT = 30
SHARED_WORKER_AGENTS = [name for name in tomllib.loads(CONFIG.read_text())["agents"] if name != "short_stall_timeout"]
WORKER_OPTIONS = [f"--concurrency={SLOT_COUNT}", *(f"--agent={name}" for name in SHARED_WORKER_AGENTS)]
ECHO_REPLY = Reply(call("echo", {"text": "hello"}))
