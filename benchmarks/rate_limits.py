"""Submit a backlog to two workers under a request rate limit, then a token rate limit. Exit 1 on a missed target."""

import sys
import tempfile
from argparse import ArgumentParser
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from errands.local.servers import Postgres, Redis
from errands.testing import Reply, Request, ScriptedModel, call
from errands.testing.deployment import Deployment
from errands.testing.process import wait_until

CONFIG = """
[agents.default]
tools = ["benchmarks.implementations.tools:lookup"]
"""
MIN_UTILIZATION, MAX_REJECTED_FRACTION = 0.9, 0.15
MAX_TURN_DELAY = 2.0
"""The maximum added seconds per turn of the `high` run: enough for one 429 and its `retry-after`."""
MEAN_TOKENS = 1000


@dataclass(frozen=True)
class Load:
    runs: int = 2000
    turns: int = 1
    per_second: float = 50
    """The request rate limit. The token rate limit is this times MEAN_TOKENS."""
    delay: float = 0.2


@dataclass(frozen=True)
class Result:
    seconds: float
    utilization: float
    rejected_fraction: float
    dead_letter_count: int
    high_priority_seconds: float
    high_priority_turn_delay: float
    """The seconds per turn of the `high` run, excluding model latency."""

    def list_missed_targets(self) -> list[str]:
        targets = {
            "no dead letters": not self.dead_letter_count,
            f"{MIN_UTILIZATION:.0%} of the rate limit used": self.utilization >= MIN_UTILIZATION,
            f"under {MAX_REJECTED_FRACTION:.0%} rejected": self.rejected_fraction < MAX_REJECTED_FRACTION,
            f"the high run slowed by under {MAX_TURN_DELAY:g} s per turn": self.high_priority_turn_delay
            < MAX_TURN_DELAY,
        }
        return [target for target, is_met in targets.items() if not is_met]


def measure_rate_limit(deployment: Deployment, model: ScriptedModel, load: Load, limit_type: str) -> Result:
    """Utilization is measured from the first admitted request to the last."""
    request_times: list[float] = []

    def script(request: Request) -> Reply:
        request_times.append(request.at)
        is_last_turn = request.turn + 1 == load.turns
        block = "Done." if is_last_turn else call("lookup", {"key": f"{request.goal} {request.turn}", "size": 10})
        output_tokens = (
            (len(request_times) * 7 % 11 + 3) * MEAN_TOKENS // 10
        )  # From 30% to 130% of the mean; input is the rest.
        return Reply(block, delay=load.delay, usage={"input_tokens": MEAN_TOKENS // 5, "output_tokens": output_tokens})

    model.script, model.admitted, model.limited, model.tokens = script, 0, 0, 0
    model.requests_per_second = load.per_second if limit_type == "requests" else None
    model.tokens_per_second = load.per_second * MEAN_TOKENS if limit_type == "tokens" else None
    timeout = 60 + 5 * load.runs * load.turns / load.per_second
    deployment.client.submit_many(f"Errand {number}" for number in range(load.runs))
    wait_until(lambda: model.admitted >= load.runs * load.turns / 2, timeout)
    high_priority_run = deployment.run("An urgent errand", priority="high")
    with suppress(TimeoutError):  # Polling the API throughout would compete with the workers for CPU.
        wait_until(lambda: model.admitted > load.runs * load.turns, timeout)
    wait_until(lambda: not {"queued", "running"} & {group.state for group in deployment.client.summary()}, timeout)

    seconds = max(request_times) - min(request_times)
    consumed = model.admitted if limit_type == "requests" else model.tokens / MEAN_TOKENS
    assert high_priority_run.finished_at
    high_priority_seconds = (high_priority_run.finished_at - high_priority_run.created_at).total_seconds()
    return Result(
        seconds=seconds,
        utilization=consumed / (load.per_second * (seconds + 1)),  # The bucket starts with one second of capacity.
        rejected_fraction=model.limited / (model.limited + model.admitted),
        dead_letter_count=sum(group.count for group in deployment.client.dead_letters()),
        high_priority_seconds=high_priority_seconds,
        high_priority_turn_delay=high_priority_seconds / load.turns - load.delay,
    )


def main() -> int:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=Load.runs)
    parser.add_argument("--turns", type=int, default=Load.turns, help="turns per run")
    parser.add_argument("--per-second", type=float, default=Load.per_second, help="the model's request rate limit")
    parser.add_argument("--concurrency", default="200", help="concurrent runs per worker")
    parser.add_argument("--limit", choices=["requests", "tokens"], help="by default both, in sequence")
    options = parser.parse_args()
    load, has_missed_target = Load(options.runs, options.turns, options.per_second), False
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        (config := directory / "errands.toml").write_text(CONFIG)
        env = {"PYTHONPATH": str(Path(__file__).parents[1])}
        with Postgres(directory / "postgres") as postgres, Redis(directory / "redis") as redis:
            for limit_type in [options.limit] if options.limit else ["requests", "tokens"]:
                with (
                    ScriptedModel(keep=False) as model,
                    Deployment(config, model.url, postgres, redis, directory, workers=0, env=env) as deployment,
                ):
                    for _ in range(2):
                        deployment.start_worker("--concurrency", options.concurrency)
                    result = measure_rate_limit(deployment, model, load, limit_type)
                print(
                    f"limit on {limit_type}: {load.runs:,} runs in {result.seconds:.1f} s, "
                    f"{result.utilization:.1%} of the rate limit used, "
                    f"{result.rejected_fraction:.1%} rejected, {result.dead_letter_count} dead letters, "
                    f"the high run took {result.high_priority_seconds:.2f} s "
                    f"({load.turns * load.delay:.2f} s in the model)",
                    *(f"MISSED: {target}" for target in result.list_missed_targets()),
                    sep="\n",
                    flush=True,
                )
                has_missed_target |= bool(result.list_missed_targets())
    return int(has_missed_target)


if __name__ == "__main__":
    sys.exit(main())
