"""Run Errands and its peers sequentially, on the same scripted model and Postgres, and print Markdown tables."""

import asyncio
import resource
import signal
import sys
from argparse import ArgumentParser
from contextlib import suppress
from dataclasses import replace

from benchmarks.implementations import errands
from benchmarks.implementations.startup import Starter, make_peer_starter, start_celery
from benchmarks.measure import Result, Servers, measure_workload
from benchmarks.processes import BenchmarkError
from benchmarks.workloads import DEFAULT_TIMEOUT, WORKLOADS, Workload

IMPLEMENTATIONS: dict[str, Starter] = {
    "errands": errands.start_errands,
    "bare": make_peer_starter("bare"),
    "celery": start_celery,
    "dbos": make_peer_starter("dbos"),
    "langgraph": make_peer_starter("langgraph"),
    "langgraph-delta": make_peer_starter("langgraph", "--delta"),
}
CPU_COLUMN = "CPU ms/turn"
"""`benchmarks.compare` finds this column by name in the output of other checkouts, so the name must not change."""
LEGEND = """\
CPU includes the implementation's processes, Postgres and Redis; "servers" is the share of Postgres and Redis. Memory
includes only the implementation's processes (for Errands, worker + API). A ratio above 1 is in favour of Errands.
"Model" is the scripted model's utilization of one core: near 100% it would be the bottleneck. With --repeat, the
measurement with the median CPU is shown. Errands streams each reply; the peers do not."""


def build_row(name: str, workload: Workload, result: Result, errands_result: Result | None) -> dict[str, str]:
    cells = {"implementation": name, "wall s": f"> {result.seconds:.0f}"}
    if result.runs:
        cells["wall s"] = f"{result.seconds:.1f}"
        cells["runs"] = f"{result.runs:,}"
        cells["turns/s"] = f"{result.turns_per_second:,.0f}"
        cells[CPU_COLUMN] = f"{1000 * result.cpu_per_turn:.2f}"
        cells["servers"] = f"{result.server_cpu / (result.implementation_cpu + result.server_cpu):.0%}"
        cells["stored kB/run"] = f"{result.storage_per_run / 1000:,.1f}"
        if workload.delay:
            cells["wall/ideal"] = f"{result.seconds / (workload.turns * workload.delay):.2f}"
        if errands_result and errands_result.runs and workload.includes_peers:
            cells["speed ratio"] = f"{errands_result.turns_per_second / result.turns_per_second:.2f}"
            cells["CPU ratio"] = f"{result.cpu_per_turn / errands_result.cpu_per_turn:.2f}"
            cells["storage ratio"] = f"{result.storage_per_run / errands_result.storage_per_run:.2f}"
    if result.takeovers or (workload.delay and result.takeovers is not None):
        cells["takeovers"] = str(result.takeovers)
    cells["peak MB"] = " + ".join(f"{size / 1e6:,.0f}" for size in result.peak_memory)
    cells["model"] = f"{result.model_cpu / result.seconds:.0%}"
    return cells


def format_table(rows: list[dict[str, str]]) -> str:
    widths = {name: max(len(name), *(len(cells.get(name, "")) for cells in rows)) for name in max(rows, key=len)}
    lines = [{name: name for name in widths}, {name: "-" * width for name, width in widths.items()}, *rows]
    padded = ([line.get(name, "").ljust(width) for name, width in widths.items()] for line in lines)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in padded)


async def compare_on_workload(
    servers: Servers, workload_name: str, implementation_names: list[str], repeat_count: int
) -> bool:
    """Print a workload's table. Return False if an implementation failed; its row is omitted."""
    workload = WORKLOADS[workload_name]
    results: dict[str, list[Result]] = {
        name: [] for name in implementation_names if workload.includes_peers or name == "errands"
    }
    passed = True
    for name in list(results) * repeat_count:
        print(f"{workload_name}: {name}", file=sys.stderr)
        effective_workload = replace(workload, timeout=DEFAULT_TIMEOUT) if name == "errands" else workload
        try:
            results[name].append(await measure_workload(servers, IMPLEMENTATIONS[name], effective_workload))
        except BenchmarkError as error:
            print(f"{name} failed: {error}", file=sys.stderr)
            passed = False
    medians = {
        name: sorted(repeats, key=lambda result: result.cpu_per_turn)[repeat_count // 2]
        for name, repeats in results.items()
        if len(repeats) == repeat_count
    }
    if rows := [build_row(name, workload, result, medians.get("errands")) for name, result in medians.items()]:
        print(f"**{workload_name}**: {workload}\n\n{format_table(rows)}\n", flush=True)
    return passed


async def compare_on_workloads(workload_names: list[str], implementation_names: list[str], repeat_count: int) -> bool:
    task = asyncio.current_task()
    assert task
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)  # Stop the servers on SIGTERM too.
    async with Servers.start() as servers:
        passed = [
            await compare_on_workload(servers, workload_name, implementation_names, repeat_count)
            for workload_name in workload_names
        ]
    print(LEGEND)
    return all(passed)


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    parser.add_argument(
        "workloads", nargs="*", metavar="WORKLOAD", help=f"{', '.join(WORKLOADS)}; by default those with peers"
    )
    parser.add_argument(
        "--only", nargs="+", choices=IMPLEMENTATIONS, metavar="IMPLEMENTATION", help=", ".join(IMPLEMENTATIONS)
    )
    parser.add_argument("--repeat", type=int, default=1, metavar="N", help="measure N times and show the median")
    options = parser.parse_args()
    if unknown := set(options.workloads) - WORKLOADS.keys():
        parser.error(f"unknown workload {unknown.pop()!r}; choose from {', '.join(WORKLOADS)}")
    if options.repeat < 1:
        parser.error(f"--repeat must be at least 1, not {options.repeat}")
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, min(hard_limit, 65_535)), hard_limit))
    workload_names = options.workloads or [
        workload_name for workload_name, workload in WORKLOADS.items() if workload.includes_peers
    ]
    implementation_names = options.only or list(IMPLEMENTATIONS)
    try:
        sys.exit(not asyncio.run(compare_on_workloads(workload_names, implementation_names, options.repeat)))
    except KeyboardInterrupt, asyncio.CancelledError:
        sys.exit(130)


if __name__ == "__main__":
    main()
