"""The workloads that every implementation executes, and their only tool."""

import random
import re
from dataclasses import dataclass, replace
from functools import cache
from pydoc_data.topics import topics
from typing import Self
from zlib import crc32

MODEL = "claude-sonnet-5-6"
SYSTEM_PROMPT = "You write reports. Look up each record that you need, then answer."
CALLS_PER_TURN = 3
DEFAULT_TIMEOUT = 300


@dataclass(frozen=True)
class Workload:
    turns: int
    """Model requests per run. The last returns the answer, and each of the others returns CALLS_PER_TURN calls."""
    result_bytes: int
    """The size of each call's result."""
    concurrency: int
    batch_size: int
    """Runs submitted together."""
    min_seconds: float = 0
    """Batches repeat for at least this long, so that a fast implementation's measurement is not noisier."""
    delay: float = 0
    """The model's latency per turn, in seconds."""
    timeout: float = DEFAULT_TIMEOUT
    """Seconds after which a peer is stopped."""
    includes_peers: bool = True

    def __str__(self) -> str:
        turns = f"{self.turns} turns" + (f" of {self.delay:g} s" if self.delay else "")
        calls = f"{CALLS_PER_TURN} calls per turn, {self.result_bytes / 1000:g} kB per call"
        return f"{turns}, {calls}, concurrency {self.concurrency:,}"

    def build_goals(self, start_index: int) -> list[str]:
        """Build one batch of goals. Each encodes the run's parameters for the scripted model."""
        return [
            f"Report {start_index + index} {self.turns} {self.result_bytes} {self.delay}"
            for index in range(self.batch_size)
        ]

    def build_warm_up(self) -> Self:
        return replace(self, turns=3, batch_size=min(max(self.concurrency, 10), 100), delay=0, timeout=DEFAULT_TIMEOUT)


WORKLOADS = {
    "short": Workload(turns=5, result_bytes=1000, concurrency=100, batch_size=300, min_seconds=6),
    "long": Workload(turns=50, result_bytes=2000, concurrency=20, batch_size=20, min_seconds=5),
    "single": Workload(turns=5, result_bytes=1000, concurrency=1, batch_size=1, min_seconds=3),
    "wide": Workload(turns=3, result_bytes=1000, concurrency=2000, batch_size=2000, delay=5, timeout=30),
    "huge": Workload(turns=3, result_bytes=1000, concurrency=10_000, batch_size=10_000, delay=5, includes_peers=False),
    "longest": Workload(turns=500, result_bytes=2000, concurrency=2, batch_size=2, includes_peers=False),
}


def build_record(key: str, size: int) -> str:
    """Return a slice of cached text, so that the tool's CPU time is negligible."""
    text = _generate_text()
    offset = crc32(key.encode()) % (len(text) - size)
    return f"{key}: {text[offset : offset + size]}"[:size]


async def lookup(key: str, size: int) -> str:
    """Look a record up."""
    return build_record(key, size)


@cache
def _generate_text() -> str:
    """Sample words from Python's manual, so that the text has about the compression ratio of prose."""
    words = re.findall(r"[A-Za-z0-9]+[,.]?", " ".join(topics.values()))
    return " ".join(random.Random(0).choices(words, k=400_000))
