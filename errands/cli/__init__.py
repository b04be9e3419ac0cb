"""The command line. Cyclopts imports a command's module only when it runs, which keeps `errands --help` fast."""

import argparse
import gc
import os
import sys
from typing import Any

from cyclopts import App, Group

from errands.cli.output import print_diagnostic
from errands.errors import ErrandsError

_COMMANDS = {
    "Local development": {
        "run": ("local:run_goal", "Run one goal, show its steps and print its answer."),
        "dev": ("local:serve_dev", "Run the stores, the API, the console and a worker until Ctrl-C."),
        "tools": ("admin:show_tools", "Show each agent's tool definitions as sent to the model."),
        "check": ("admin:check_setup", "Check the config, the stores, the tools and model access."),
    },
    "Runs": {
        "submit": ("submit:submit_goals", "Submit a goal, or a file of goals."),
        "list": ("runs:list_runs", "List runs, newest first."),
        "show": ("runs:show_run", "Show a run and its trail."),
        "summary": ("runs:summarize_runs", "Show run counts and costs."),
        "export": ("runs:export_runs", "Write runs and their trails as JSON Lines."),
        "cancel": ("actions:cancel_runs", "Cancel a run, or all that match."),
        "approve": ("actions:approve_call", "Approve a call that a run is waiting on."),
        "deny": ("actions:deny_call", "Deny a call that a run is waiting on."),
        "redact": ("actions:redact_run", "Permanently erase the content of a run."),
    },
    "Operations": {
        "status": ("operations:show_status", "Show queues, pauses, workers and today's spend."),
        "dead-letters": ("operations:list_dead_letters", "Show dead letters by cause."),
        "redrive": ("actions:redrive_runs", "Requeue a dead letter, or all that match."),
        "resolve": ("actions:resolve_calls", "Record the outcome of a run's unknown calls, without a redrive."),
        "pause": ("operations:pause_agent", "Pause an agent's runs after their current turns."),
        "resume": ("operations:resume_agent", "Resume a paused agent."),
        "webhooks": ("operations:list_or_retry_webhooks", "Show or retry failing webhooks."),
    },
    "Servers and the database": {
        "api": ("servers:start_api", "Serve the API and the console."),
        "worker": ("servers:start_worker", "Start a worker that executes runs."),
        "migrate": ("servers:migrate_schema", "Create or upgrade the schema."),
        "keys": ("keys:app", "Create, list and revoke API keys."),
        "verify": ("audit:verify_trails", "Check the hash chains of runs."),
        "seal": ("audit:seal_trails", "Seal runs with the first ERRANDS_AUDIT_KEY."),
        "restored": (
            "admin:hold_runs_after_restore",
            "After a restore, hold the runs that may have acted since the backup.",
        ),
    },
}


def build_app(command: str | None = None) -> App:
    app = App(
        name="errands",
        help="Claude agents as durable, audited background jobs.",
        help_epilogue="Every command takes --config FILE. Default: ERRANDS_CONFIG, then ./errands.toml.",
        help_format="plaintext",
        result_action="return_none",
    )
    for title, commands in _COMMANDS.items():
        group = Group.create_ordered(title)
        for index, (name, (import_path, summary)) in enumerate(commands.items()):
            # Passing `help` would replace the docstring in the command's own --help.
            help_option: dict[str, Any] = {} if name == command else {"help": summary}
            app.command(f"errands.cli.{import_path}", name=name, group=group, sort_key=index, **help_option)
    return app


def main() -> None:
    gc.set_threshold(50_000, 20, 100)  # With the default thresholds, imports trigger slow collections that free little.
    global_parser = argparse.ArgumentParser("errands", add_help=False, allow_abbrev=False)
    global_parser.add_argument("--config")
    global_options, arguments = global_parser.parse_known_args()
    if global_options.config:
        os.environ["ERRANDS_CONFIG"] = global_options.config
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        build_app(*arguments[:1])(arguments)
        sys.stdout.flush()
    except ErrandsError as error:
        print_diagnostic(f"errands: {error}")
        sys.exit(1)
    except BrokenPipeError:
        os._exit(141)
    except OSError as error:
        print_diagnostic(f"errands: {error.filename}: {error.strerror}" if error.filename else f"errands: {error}")
        sys.exit(1)
