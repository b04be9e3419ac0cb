"""A deployment with a dedicated Postgres and Redis, for the benchmarks that have no peers."""

import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

from benchmarks.processes import ROOT, list_children, signal_processes
from errands.local.servers import Postgres, Redis
from errands.testing.deployment import Deployment
from errands.testing.process import Server


@contextmanager
def start_deployment(config: str, script: str, *, workers: int = 1) -> Iterator[Deployment]:
    """Start a deployment whose model runs in a separate process and serves `script`, given as MODULE:NAME."""
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="errands-bench-")))
        (directory / "errands.toml").write_text(config)
        command = [sys.executable, "-m", "errands.testing", script, "--lenient"]
        model = stack.enter_context(subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True))
        stack.callback(model.kill)
        stores = stack.enter_context(Postgres(directory / "postgres")), stack.enter_context(Redis(directory / "redis"))
        assert model.stdout
        url, env = model.stdout.readline().strip(), {"PYTHONPATH": str(ROOT)}
        yield stack.enter_context(
            Deployment(directory / "errands.toml", url, *stores, directory, workers=workers, env=env)
        )


def run_measurements(
    measurements: Mapping[str, Callable[[Deployment], Iterator[str]]], config: str, script: str
) -> None:
    """Run the `measurements` named on the command line, or all of them, each on a new deployment."""
    if unknown_names := set(sys.argv[1:]) - measurements.keys():
        sys.exit(f"Unknown measurement {min(unknown_names)!r}. Choose from {', '.join(measurements)}.")
    for name in sys.argv[1:] or measurements:
        with start_deployment(config, script, workers=0) as deployment:
            deployment.start_worker("--agent", "default")
            for line in measurements[name](deployment):
                print(line, flush=True)


def kill_worker(worker: Server, *, include_children: bool) -> list[psutil.Process]:
    """Send SIGKILL to `worker`, and return its child processes. `include_children` simulates a lost machine.

    `Server.kill` cannot simulate the crash of one process, because it signals the whole process group.
    """
    children = list_children(worker.pid)
    if include_children:
        # Stop all of them first, so that none can react to the exit of another.
        worker.send_signal(signal.SIGSTOP)
        signal_processes(children, signal.SIGSTOP)
        signal_processes(children, signal.SIGKILL)
    worker.send_signal(signal.SIGKILL)
    worker.wait()
    return children
