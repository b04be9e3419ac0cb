"""File-based state that a test shares with tools in worker processes."""

import asyncio
import json
import time
from pathlib import Path

POLL_SECONDS = 0.02


class CallLog:
    """One entry for each attempt of a tool call, written when the attempt starts."""

    def __init__(self, directory):
        self._path = Path(directory, "calls.jsonl")

    def append(self, name, idempotency_key):
        with self._path.open("a") as file:
            file.write(json.dumps([name, idempotency_key]) + "\n")

    def list_names(self):
        """Sorted, because parallel calls start in any order."""
        return sorted(name for name, _ in self.read_entries())

    def list_keys(self, name=None):
        """The idempotency keys of the entries with `name`, or of all entries, in write order."""
        return [key for entry_name, key in self.read_entries() if name in (None, entry_name)]

    def read_entries(self):
        lines = self._path.read_text().split("\n") if self._path.exists() else []
        return [json.loads(line) for line in lines[:-1]]  # The last line is empty or partially written.


class Gate:
    """A latch that blocks tools and scripted replies until the test opens it."""

    def __init__(self, directory, name="default"):
        self._path = Path(directory, f"{name}.gate")

    @property
    def is_open(self):
        return self._path.exists()

    def open(self):
        self._path.touch()

    def close(self):
        self._path.unlink(missing_ok=True)

    async def wait_until_open(self):
        while not self.is_open:
            await asyncio.sleep(POLL_SECONDS)

    def block_until_open(self):
        while not self.is_open:
            time.sleep(POLL_SECONDS)


def get_call_log(call):
    return CallLog(call.metadata["directory"])


def get_gate(call, name="default"):
    return Gate(call.metadata["directory"], name)


def record_attempt(call, name):
    get_call_log(call).append(name, call.idempotency_key)
