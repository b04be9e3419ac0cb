"""Compare the CPU per turn of this checkout with that of a baseline checkout, in alternating measurements.

Each measurement is the checkout's own `python -m benchmarks.peers WORKLOAD --only errands`, run with its own .venv.
It includes the API, the worker, Postgres, Redis and all their child processes. A ratio below 1 means that this checkout
uses less CPU than the baseline.
"""

import os
import signal
import statistics
import subprocess
import sys
from argparse import ArgumentParser
from pathlib import Path

from benchmarks.peers import CPU_COLUMN, format_table
from benchmarks.processes import ROOT, BenchmarkError
from benchmarks.workloads import WORKLOADS

VENV_PYTHON = Path(".venv", "bin", "python")


def measure_cpu_per_turn(checkout: Path, workload_name: str) -> float:
    """Return the milliseconds of CPU per turn that the peers benchmark of `checkout` reports."""
    command = [str(checkout / VENV_PYTHON), "-m", "benchmarks.peers", workload_name, "--only", "errands"]
    # An inherited PYTHONPATH could make one checkout import the other's code.
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    with subprocess.Popen(
        command, cwd=checkout, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            stdout, stderr = process.communicate()
        except KeyboardInterrupt:
            process.terminate()  # Unlike the SIGKILL of `subprocess.run`, SIGTERM lets it stop its servers.
            process.communicate()
            raise
    if process.returncode:
        raise BenchmarkError(f"The benchmark in {checkout} exited with code {process.returncode}:\n{stderr}")
    if not (cpu_ms := parse_first_row(stdout).get(CPU_COLUMN)):
        raise BenchmarkError(f"The benchmark in {checkout} reported no {CPU_COLUMN!r}:\n{stdout}")
    return float(cpu_ms)


def parse_first_row(markdown: str) -> dict[str, str]:
    """Return the first data row of the table in `markdown` by column name, or an empty dict if there is none."""
    table_lines = [line for line in markdown.splitlines() if line.startswith("|")]
    match [[cell.strip() for cell in line.strip("|").split("|")] for line in table_lines]:
        case [header, _separator, row, *_]:
            return dict(zip(header, row, strict=True))
        case _:
            return {}


def compare_on_workload(baseline: Path, workload_name: str, pair_count: int) -> dict[str, str]:
    """Measure both checkouts `pair_count` times, and return a table row with the medians."""
    current_ms: list[float] = []
    baseline_ms: list[float] = []
    sides = [(ROOT, current_ms), (baseline, baseline_ms)]
    for _ in range(pair_count):
        for checkout, samples in sides:
            samples.append(measure_cpu_per_turn(checkout, workload_name))
            print(f"{workload_name}: {samples[-1]:.2f} ms per turn in {checkout}", file=sys.stderr)
        sides.reverse()  # Otherwise a trend in the machine's load would always favour the same checkout.
    ratios = [current / base for current, base in zip(current_ms, baseline_ms, strict=True)]
    return {
        "workload": workload_name,
        f"this {CPU_COLUMN}": f"{statistics.median(current_ms):.2f}",
        f"baseline {CPU_COLUMN}": f"{statistics.median(baseline_ms):.2f}",
        "median ratio": f"{statistics.median(ratios):.2f}",
        "ratio range": f"{min(ratios):.2f} to {max(ratios):.2f}",
    }


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    parser.add_argument("baseline", type=Path, metavar="PATH", help="the baseline checkout, which must have a .venv")
    parser.add_argument(
        "workloads",
        nargs="*",
        choices=WORKLOADS,
        metavar="WORKLOAD",
        help=f"{', '.join(WORKLOADS)}; by default short and long",
    )
    parser.add_argument("--repeat", type=int, default=3, metavar="N", help="pairs of measurements per workload")
    options = parser.parse_args()
    baseline = options.baseline.resolve()
    for checkout in (ROOT, baseline):
        if not (checkout / VENV_PYTHON).exists():
            parser.error(f"{checkout / VENV_PYTHON} does not exist; run `python3 tasks.py lint` in {checkout}")
    if options.repeat < 1:
        parser.error(f"--repeat must be at least 1, not {options.repeat}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Stop the current measurement on SIGTERM too.
    try:
        rows = [compare_on_workload(baseline, name, options.repeat) for name in options.workloads or ("short", "long")]
    except BenchmarkError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
    print(format_table(rows))


if __name__ == "__main__":
    main()
