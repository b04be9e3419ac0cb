"""Execute runs on three workers while injecting worker, tool, Redis and Postgres faults, then check the guarantees.

The seed determines the workload, the faults, their order and their targets. The exit code is 1 on any violation.
"""

import random
import shutil
import signal
import sys
import tempfile
import time
from argparse import ArgumentParser
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from benchmarks import chaos_agent
from benchmarks.chaos_checks import InvariantChecker
from benchmarks.chaos_faults import FAULT_KINDS, FaultInjector, plan_faults
from benchmarks.processes import ROOT
from errands.domain.types import ACTIVE_STATES
from errands.local.servers import Postgres, Redis
from errands.schemas.responses import Run
from errands.testing import ScriptedModel
from errands.testing.deployment import Deployment
from errands.testing.process import wait_until

WORKER_COUNT = 3
ROUND_SECONDS = 3
"""The duration of a round, in which one fault is injected while an equal share of the runs is submitted."""
PROGRESS_TIMEOUT = 3 * max(chaos_agent.BLOCKING_SECONDS.values())
"""Allows for the longest call to be interrupted near its end and repeated after a takeover."""
_BATCHES_PER_ROUND = 10


def submit_round(deployment: Deployment, goals: Sequence[str]) -> list[Run]:
    runs = []
    for batch_index in range(_BATCHES_PER_ROUND):
        runs += deployment.client.submit_many(goals[batch_index::_BATCHES_PER_ROUND])
        time.sleep(ROUND_SECONDS / _BATCHES_PER_ROUND)
    return runs


def submit_with_faults(
    deployment: Deployment, injector: FaultInjector, faults: list[str], goals: list[str], rng: random.Random
) -> list[Run]:
    """Inject each of `faults` while submitting `goals`, and return the runs that the API accepted."""
    accepted_runs = []
    with ThreadPoolExecutor(1) as executor:
        for index, kind in enumerate(faults):
            submission = executor.submit(submit_round, deployment, goals[index :: len(faults)])
            time.sleep(rng.uniform(0.4, 0.9) * ROUND_SECONDS)
            print(f"fault {index + 1} of {len(faults)}: {kind}", file=sys.stderr)
            injector.inject_fault(kind)
            accepted_runs += submission.result()
    injector.wait_for_recovery()
    return accepted_runs


def wait_until_idle(deployment: Deployment) -> None:
    """Wait until no run is active, or none has finished for PROGRESS_TIMEOUT seconds."""

    def count_active_runs() -> int:
        time.sleep(0.2)
        return sum(group.count for group in deployment.client.summary() if group.state in ACTIVE_STATES)

    with suppress(TimeoutError):
        while active_count := count_active_runs():
            wait_until(lambda: count_active_runs() < active_count, PROGRESS_TIMEOUT)


def run_benchmark(run_count: int, kinds: Sequence[str], fault_count: int, seed: int, directory: Path) -> bool:
    """Print a report, and return whether all checks passed."""
    rng, config, call_log = random.Random(seed), directory / "errands.toml", directory / "calls.log"
    faults = plan_faults(kinds, fault_count, rng)
    goals = [f"run-{seed}-{number}" for number in range(run_count)]
    config.write_text(chaos_agent.CONFIG)
    call_log.touch()
    env = {
        "PYTHONPATH": str(ROOT),
        chaos_agent.CALL_LOG_VARIABLE: str(call_log),
        "ERRANDS_AUDIT_KEY": "the chaos benchmark's key",
    }
    with (
        Postgres(directory / "postgres") as postgres,
        Redis(directory / "redis") as redis,
        ScriptedModel(chaos_agent.script, keep=False) as model,
        Deployment(config, model.url, postgres, redis, directory, workers=WORKER_COUNT, env=env) as deployment,
    ):
        started_at, injector = time.monotonic(), FaultInjector(deployment, rng)
        accepted_runs = submit_with_faults(deployment, injector, faults, goals, rng)
        wait_until_idle(deployment)
        seconds = time.monotonic() - started_at
        checker = InvariantChecker(deployment, call_log)
        verification = deployment.run_command("verify")
        verification_errors = (
            (verification.stdout.splitlines()[:-1] or [verification.stderr]) if verification.returncode else []
        )
        violations_by_check = {
            "runs lost or stuck": [*checker.find_unfinished_runs(accepted_runs + injector.slow_payment_runs)],
            "runs with a blocking tool that did not succeed": [
                *checker.find_failed_blocking_runs(injector.blocking_runs)
            ],
            "duplicate runs": [*checker.find_duplicate_runs()],
            "incorrect answers": [*checker.find_incorrect_answers()],
            "unsafe effects repeated": [*checker.find_repeated_effects()],
            "observed calls rerun": [*checker.find_unjustified_attempts()],
            "requests rejected by the strict model": model.refused,
            "chains that do not verify": verification_errors,
            "dead letters other than unknown_outcome after a kill or freeze": [
                *checker.find_unexpected_dead_letters(injector.outages)
            ],
            "unexpected worker exits": injector.find_unexpected_exits(),
            "child processes that outlived a killed worker": injector.kill_orphans(),
        }
    outcome_counts = Counter(run.reason or run.state for run in checker.runs.values())
    takeover_count = sum(
        step.body.startswith('{"type":"takeover"') for trail in checker.trails.values() for step in trail
    )
    print(f"Seed {seed}: {len(accepted_runs):,} runs on {WORKER_COUNT} workers in {seconds:.0f} s.")
    print(f"{fault_count} faults: {', '.join(f'{faults.count(kind)} {kind}' for kind in kinds)}.")
    print(f"Outcomes: {', '.join(f'{number:,} {outcome}' for outcome, number in outcome_counts.most_common())}.")
    print(
        f"{takeover_count:,} takeovers, {model.admitted:,} model requests, {len(checker.attempts):,} call attempts.\n"
    )
    for name, violations in violations_by_check.items():
        print(
            f"{len(violations):7,} {name}", *(f"          {violation[:200]}" for violation in violations[:3]), sep="\n"
        )
    return not any(violations_by_check.values())


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.chaos", description=__doc__)
    parser.add_argument("--runs", type=int, default=10_000, metavar="N")
    parser.add_argument("--faults", type=int, default=9 * len(FAULT_KINDS), metavar="N")
    parser.add_argument(
        "--only", nargs="+", choices=FAULT_KINDS, default=FAULT_KINDS, metavar="KIND", help=", ".join(FAULT_KINDS)
    )
    parser.add_argument("--seed", type=int, default=1, metavar="N")
    options = parser.parse_args()
    if options.runs < 1 or options.faults < 1:
        parser.error(f"--runs and --faults must be at least 1, not {options.runs} and {options.faults}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Stop the servers on SIGTERM too.
    directory = Path(tempfile.mkdtemp(prefix="errands-chaos-"))
    if not run_benchmark(options.runs, options.only, options.faults, options.seed, directory):
        sys.exit(f"\nFAILED. The logs, the call log and the database are in {directory}")
    shutil.rmtree(directory)
    print("\nPassed.")


if __name__ == "__main__":
    main()
