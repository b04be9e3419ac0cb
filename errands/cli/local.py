"""Commands that start the local servers they need: `errands run` and `errands dev`."""

import signal
import sys
import time
from contextlib import ExitStack, suppress

from errands.cli import transcript
from errands.cli.common import GoalOptions, connect_to_running_api, is_api_available, resolve_actor
from errands.cli.output import JsonFlag, escape_controls, format_count, print_diagnostic, print_json
from errands.client import Client
from errands.config.file import load_config
from errands.config.settings import Settings
from errands.domain.json_codec import to_text
from errands.domain.types import FINISHED_STATES
from errands.errors import Conflict, ErrandsError, Forbidden, Invalid
from errands.local import address
from errands.local.worker import WorkerProcess
from errands.observability.logs import configure_logging
from errands.process import create_listener
from errands.schemas.responses import Run
lazy from errands.local import stack


def run_goal(goal: str, /, *, options: GoalOptions | None = None, json: JsonFlag = False) -> None:
    """Run one goal. Its steps go to stderr and its answer to stdout. The exit code is 0 only if it succeeded.

    It uses ERRANDS_URL or `errands dev`, or else starts local servers. Ctrl-C cancels the run.
    """
    submit_options = (options or GoalOptions()).to_submit_options()
    if not goal.strip():
        raise Invalid.for_field("goal", "must not be blank")
    _install_interrupt_handlers()
    with ExitStack() as exit_stack:
        if is_api_available():
            client, worker = connect_to_running_api(), None
        else:
            client, worker = _start_local_stack(exit_stack, submit_options.get("agent", "default"))
        run = exit_stack.enter_context(client).submit(goal, **submit_options | {"actor": resolve_actor(None)})
        try:
            print_diagnostic(f"Run          {run.id}")
            if not (worker or Settings().api_url):
                print_diagnostic("             on `errands dev`, with the tools and config that it started with")
            run = _follow_run(client, run, worker)
            exit_code = int(run.state != "succeeded")
        except KeyboardInterrupt:
            with suppress(Conflict):  # The run succeeded before the cancellation arrived.
                client.cancel(run, actor=resolve_actor(None))
            run, exit_code = client.get(run, wait=2), 130
        if json:
            print_json(run)
        elif run.answer is not None:
            print(escape_controls(run.answer))
        sys.stdout.flush()
        print_diagnostic("\n" + transcript.format_run_status(run))
        if run.state == "queued":
            condition = ", under the next `errands run` or `errands dev`" if worker else ""
            print_diagnostic(
                f"The run stays queued and resumes when possible{condition}. To cancel: errands cancel {run.id}"
            )
    sys.exit(exit_code)


def serve_dev(*, port: int = 8000) -> None:
    """Run Postgres, Redis, the API, the console and a worker until Ctrl-C. Data persists between starts.

    While it runs, commands and Client() with the same config discover its URL and key.

    Args:
        port: The port of the API and the console, on 127.0.0.1.
    """
    configure_logging()
    load_config()
    Settings().check_model_access()
    _install_interrupt_handlers()
    with suppress(KeyboardInterrupt), ExitStack() as exit_stack:
        Settings().data_directory.mkdir(0o700, parents=True, exist_ok=True)
        exit_stack.enter_context(address.acquire_dev_lock())
        try:
            listener = create_listener("127.0.0.1", port)
        except ErrandsError as error:
            raise ErrandsError(f"{error}. Choose another with --port") from None
        key = stack.ensure_operator_key(database_url := exit_stack.enter_context(stack.open_stores()))
        worker = exit_stack.enter_context(WorkerProcess("--grace", "2", log_level="info"))
        exit_stack.enter_context(address.publish_address(address.DevAddress(stack.format_url(listener), key)))
        url = exit_stack.enter_context(stack.serve_api_in_thread(listener))
        worker.wait_until_ready()
        # Redirected output may be stored as a log, so it must not contain the key.
        displayed_key = key if sys.stdout.isatty() else f"in {stack.get_key_file(database_url)}"
        print(f"API      {url}\nConsole  {url}/console\nKey      {displayed_key}\nCtrl-C stops it.", flush=True)
        while True:
            time.sleep(0.5)
            worker.restart_if_exited()


def _install_interrupt_handlers() -> None:
    # A shell script starts its background jobs with SIGINT ignored.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.default_int_handler)


def _start_local_stack(exit_stack: ExitStack, agent: str) -> tuple[Client, WorkerProcess]:
    configure_logging("error")
    load_config().select_agents([agent])
    Settings().check_model_access()
    # The worker starts first because it is slowest, but the stores must stop after it.
    stores_stack = exit_stack.enter_context(ExitStack())
    worker = exit_stack.enter_context(WorkerProcess("--agent", agent, "--grace", "0", log_level="error"))
    key = stack.ensure_operator_key(stores_stack.enter_context(stack.open_stores()))
    client = Client(exit_stack.enter_context(stack.serve_api_in_thread()), key)
    if active_count := sum(status.queued + status.running for status in client.status().agents if status.name == agent):
        print_diagnostic(
            f"This agent has {format_count(active_count, 'other active run')}, which the worker will also execute."
        )
    worker.wait_until_ready()
    return client, worker


def _follow_run(client: Client, run: Run, worker: WorkerProcess | None) -> Run:
    """Print steps until the run finishes, is paused, or needs an approval that cannot be prompted for."""
    seq, last_reason = 0, None
    while True:
        if run.seq > seq:
            steps = client.steps(run, seq)
            transcript.print_steps([step for step in steps if step.kind != "answer"], sys.stderr)
            seq = steps[-1].seq
        if run.state == "waiting" and sys.stdin.isatty():
            try:
                _prompt_for_approvals(client, run)
            except Forbidden as error:
                print_diagnostic(f"This key cannot decide the approval: {error}")
                return run
        elif run.state in (*FINISHED_STATES, "waiting"):
            return run
        elif run.state == "queued" and (run.detail or not worker):
            agent = next(agent for agent in client.status().agents if agent.name == run.agent)
            if agent.pauses and (run := client.get(run)).state == "queued":
                return run
            reason = run.detail if agent.workers else f"no worker serves the agent {run.agent} yet"
            if reason and reason != last_reason:
                print_diagnostic(f"Waiting      {(last_reason := reason)}")
        if worker:
            worker.restart_if_exited()
        run = client.get(run, wait=0.25)


def _prompt_for_approvals(client: Client, run: Run) -> None:
    for call in run.pending_approvals:
        print_diagnostic(f"Allow {call.tool} {to_text(call.input)}? [y/N]")
        decide = client.approve if sys.stdin.readline().strip().lower() in ("y", "yes") else client.deny
        with suppress(Conflict):  # Another client decided the call concurrently.
            decide(run, call.tool_use_id, actor=resolve_actor(None))
