"""Commands that read runs."""

import sys
from typing import Annotated

from cyclopts import Parameter, validators

from errands.cli import transcript
from errands.cli.common import RunFilterOptions, StringList, connect_client
from errands.cli.output import (
    Flag,
    JsonFlag,
    escape_json_controls,
    print_diagnostic,
    print_json,
    print_table,
    truncate_text,
)
from errands.domain.types import FINISHED_STATES

_NO_MATCH_MESSAGE = "No run matches."


def list_runs(
    *,
    filter: RunFilterOptions | None = None,
    limit: Annotated[int, Parameter(validator=validators.Number(gte=1, lte=1000))] = 50,
    cursor: str | None = None,
    json: JsonFlag = False,
) -> None:
    """List runs, newest first.

    Args:
        limit: The maximum number of runs, up to 1,000.
        cursor: The pagination cursor printed by the previous page.
    """
    with connect_client() as client:
        page = client.page(limit=limit, cursor=cursor, **(filter or RunFilterOptions()).to_filter())
    if json:
        return print_json(page)
    print_table(
        ["RUN", "CREATED", "AGENT", "STATE", "TURNS", "USD", "GOAL"],
        [
            [
                *(run.id, run.created_at, run.agent),
                run.state + (f" ({run.reason})" if run.reason else ""),
                *(run.turns, f"{run.usage.cost_usd:.4f}", truncate_text(run.goal or "(redacted)", 60)),
            ]
            for run in page.runs
        ],
    )
    if not page.runs:
        print_diagnostic(_NO_MATCH_MESSAGE)
    if page.next_cursor:
        print_diagnostic(f"For more, add --cursor {page.next_cursor}")
    return None


def show_run(run_id: str | None = None, /, *, full: Flag = False, follow: Flag = False, json: JsonFlag = False) -> None:
    """Show a run and its trail.

    Args:
        run_id: Default: the newest run.
        full: Show every event, and do not truncate observations.
        follow: Stream steps until the run finishes.
    """
    with connect_client() as client:
        runs = client.page(limit=1).runs if run_id is None else [client.get(run_id)]
        if not runs:
            sys.exit("errands: there are no runs yet")
        run, steps = runs[0], client.steps(runs[0])
        if not json:
            transcript.print_steps(steps, sys.stdout, full=full)
        if follow and run.state not in FINISHED_STATES:
            if not any(agent.workers for agent in client.status().agents if agent.name == run.agent):
                print_diagnostic(f"No worker serves the agent {run.agent} yet; waiting for one.")
            for step in client.stream(run, steps[-1].seq):
                steps.append(step) if json else transcript.print_steps([step], sys.stdout, full=full)
            run = client.get(run)
    if json:
        print_json(run.model_dump(mode="json") | {"steps": steps})
    else:
        print("\n" + transcript.format_run_status(run))


def summarize_runs(
    *, by: StringList | None = None, filter: RunFilterOptions | None = None, json: JsonFlag = False
) -> None:
    """Show run counts, token usage and cost.

    Args:
        by: Any of state (the default), agent, reason, tenant and day; repeated or comma-separated.
    """
    dimensions = ",".join(by or ["state"]).split(",")
    with connect_client() as client:
        groups = client.summary(dimensions, **(filter or RunFilterOptions()).to_filter())  # type: ignore[arg-type]
    if json:
        return print_json({"groups": groups})
    if not groups:
        return print_diagnostic(_NO_MATCH_MESSAGE)
    return print_table(
        [*map(str.upper, dimensions), "RUNS", "INPUT", "CACHED", "OUTPUT", "USD"],
        [
            [
                *(getattr(group, name, None) for name in dimensions),
                *(group.count, group.usage.input_tokens + group.usage.cache_write_tokens),
                *(group.usage.cache_read_tokens, group.usage.output_tokens, f"{group.usage.cost_usd:.4f}"),
            ]
            for group in groups
        ],
    )


def export_runs(*, filter: RunFilterOptions | None = None, results: Flag = False, json: Flag = True) -> None:
    """Write runs with their trails, prompts and tools to stdout, as JSON Lines.

    Args:
        results: Omit the trails: write each run with its goal, answer and metadata.
        json: Has no effect; the output is always JSON.
    """
    line_count, empty_line_count = 0, 0 if results else 1  # A full export always ends with a trailer line.
    with connect_client() as client:
        for line in client.export(results=results, **(filter or RunFilterOptions()).to_filter()):
            sys.stdout.buffer.write(escape_json_controls(line).encode() + b"\n")
            line_count += 1
    if line_count == empty_line_count:
        print_diagnostic(_NO_MATCH_MESSAGE)
