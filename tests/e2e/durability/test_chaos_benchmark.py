"""The chaos benchmark, with one fault of each kind except block-event-loop, which takes too long."""

import subprocess
import sys
from pathlib import Path

FAULT_KINDS = [
    *("kill", "kill-machine", "freeze", "freeze-machine", "terminate"),
    *("flush-redis", "restart-redis", "restart-postgres", "hold-gil"),
]


def test_chaos_benchmark_passes():
    command = [sys.executable, "-m", "benchmarks.chaos", "--runs", "300", "--seed", "3"]
    command += ["--faults", str(len(FAULT_KINDS)), "--only", *FAULT_KINDS]
    process = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)

    assert process.returncode == 0, process.stdout + process.stderr
    assert "300 runs on 3 workers" in process.stdout
