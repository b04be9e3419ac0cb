"""Commands that change runs."""

from typing import Any

from errands.cli import transcript
from errands.cli.common import (
    Actor,
    ExpectedSeq,
    LimitOptions,
    Note,
    RunFilterOptions,
    StringList,
    connect_client,
    parse_pairs,
    parse_time,
    resolve_actor,
)
from errands.cli.output import Flag, JsonFlag, format_count, print_json
from errands.client import Client
from errands.client.arguments import FilterOptions, RedriveOptions
from errands.errors import ErrandsError
from errands.schemas.responses import BulkResult, Run


def cancel_runs(
    run_id: str | None = None,
    /,
    *,
    filter: RunFilterOptions | None = None,
    dry_run: Flag = False,
    as_of: str | None = None,
    expected_seq: ExpectedSeq = None,
    note: Note = None,
    actor: Actor = None,
    json: JsonFlag = False,
) -> None:
    """Cancel one run, or every run that matches a filter. This also discards dead letters.

    Args:
        dry_run: Count the matching runs without changing them.
        as_of: The timestamp printed by --dry-run. Runs that the dry run did not count are skipped.
    """
    filters = _validate_selection(run_id, filter, dry_run, expected_seq)
    with connect_client() as client:
        if run_id:
            _print_run(client.cancel(run_id, expected_seq=expected_seq, note=note, actor=resolve_actor(actor)), json)
        else:
            bulk_result = client.cancel_all(
                filters, dry_run=dry_run, as_of=parse_time(as_of), note=note, actor=resolve_actor(actor)
            )
            _print_bulk_result(bulk_result, "cancelled", dry_run, json)


def redrive_runs(
    run_id: str | None = None,
    /,
    *,
    filter: RunFilterOptions | None = None,
    limits: LimitOptions | None = None,
    model: str | None = None,
    note: str | None = None,
    rerun: StringList | None = None,
    result: StringList | None = None,
    error: StringList | None = None,
    rerun_all: Flag = False,
    per_second: float | None = None,
    dry_run: Flag = False,
    as_of: str | None = None,
    expected_seq: ExpectedSeq = None,
    actor: Actor = None,
    json: JsonFlag = False,
) -> None:
    """Requeue one dead letter, or all that match a filter. The exceeded limit doubles unless a new value is given.

    Args:
        model: Continue with this model.
        note: A message for the model.
        rerun: The id of a call with an unknown outcome, to execute again.
        result: ID=TEXT, the result of a call with an unknown outcome.
        error: ID=TEXT, the error of a call with an unknown outcome.
        rerun_all: With --reason unknown_outcome, execute every unknown call again.
        per_second: How many of the matching runs start per second. Default: 50.
        dry_run: Count the matching runs without changing them.
        as_of: The timestamp printed by --dry-run. Runs that became dead letters later are skipped.
    """
    filters = _validate_selection(run_id, filter, dry_run, expected_seq)
    changes = RedriveOptions(
        limits=(limits or LimitOptions()).to_limits(), model=model, note=note, actor=resolve_actor(actor)
    )
    resolutions = dict.fromkeys(rerun or [], "rerun") | _parse_outcomes(result, error)
    if resolutions and not run_id:
        raise ErrandsError("--rerun, --result and --error require a run id; with a filter, use --rerun-all")
    with connect_client() as client:
        if run_id:
            run = client.get(run_id)
            if any(call.tool_use_id not in resolutions for call in run.unknown_calls):
                raise ErrandsError(
                    f"each unknown call needs --rerun, --result or --error.\n{transcript.format_run_status(run)}"
                )
            _print_run(client.redrive(run_id, resolve=resolutions, expected_seq=expected_seq, **changes), json)
        else:
            options: dict[str, Any] = {"per_second": per_second, "resolve": "rerun" if rerun_all else None}
            bulk_result = client.redrive_all(filters, dry_run=dry_run, as_of=parse_time(as_of), **options, **changes)
            _print_bulk_result(bulk_result, "redriven", dry_run, json)


def resolve_calls(
    run_id: str,
    /,
    *,
    result: StringList | None = None,
    error: StringList | None = None,
    expected_seq: ExpectedSeq = None,
    note: Note = None,
    actor: Actor = None,
    json: JsonFlag = False,
) -> None:
    """Record the outcome of unknown calls of a cancelled or dead run. The run's state does not change.

    Args:
        result: ID=TEXT, the result of a call that took effect.
        error: ID=TEXT, the error of a call that did not.
    """
    with connect_client() as client:
        if not (outcomes := _parse_outcomes(result, error)):
            raise ErrandsError(f"--result or --error is required.\n{transcript.format_run_status(client.get(run_id))}")
        run = client.resolve_calls(run_id, outcomes, expected_seq=expected_seq, note=note, actor=resolve_actor(actor))
        _print_run(run, json)


def approve_call(
    run_id: str, tool_use_id: str | None = None, /, *, note: Note = None, actor: Actor = None, json: JsonFlag = False
) -> None:
    """Approve a call. TOOL_USE_ID is optional if the run has only one pending approval."""
    with connect_client() as client:
        tool_use_id = _select_pending_call(client, run_id, tool_use_id)
        _print_run(client.approve(run_id, tool_use_id, note=note, actor=resolve_actor(actor)), json)


def deny_call(
    run_id: str, tool_use_id: str | None = None, /, *, note: Note = None, actor: Actor = None, json: JsonFlag = False
) -> None:
    """Deny a call, and send --note to the model. TOOL_USE_ID is optional if the run has only one pending approval."""
    with connect_client() as client:
        tool_use_id = _select_pending_call(client, run_id, tool_use_id)
        _print_run(client.deny(run_id, tool_use_id, note=note, actor=resolve_actor(actor)), json)


def redact_run(run_id: str, /, *, actor: Actor = None, json: JsonFlag = False) -> None:
    """Permanently erase the content of a succeeded or cancelled run. Its hash chain still verifies."""
    with connect_client() as client:
        run = client.redact(run_id, actor=resolve_actor(actor))
    print_json(run) if json else print(f"Run {run.id} is redacted.")


def _select_pending_call(client: Client, run_id: str, tool_use_id: str | None) -> str:
    if tool_use_id is not None:
        return tool_use_id
    run = client.get(run_id)
    if len(run.pending_approvals) != 1:
        problem = (
            "TOOL_USE_ID is required: several calls are pending"
            if run.pending_approvals
            else "the run has no pending approval"
        )
        raise ErrandsError(f"{problem}.\n{transcript.format_run_status(run)}")
    return run.pending_approvals[0].tool_use_id


def _parse_outcomes(results: list[str] | None, errors: list[str] | None) -> dict[str, Any]:
    return {
        tool_use_id: {"result": text, "is_error": is_error}
        for options, is_error in ((results, False), (errors, True))
        for tool_use_id, text in parse_pairs(options or [], "CALL_ID=TEXT").items()
    }


def _validate_selection(
    run_id: str | None, filter: RunFilterOptions | None, dry_run: bool, expected_seq: int | None
) -> FilterOptions:
    if expected_seq is not None and not run_id:
        raise ErrandsError("--expected-seq requires a run id; with a filter, use --as-of")
    filters = (filter or RunFilterOptions()).to_filter()
    if run_id == "" or bool(run_id) == bool(filters) or (run_id and dry_run):
        raise ErrandsError("specify either a run id or a filter such as --agent; --dry-run requires a filter")
    return filters


def _print_run(run: Run, json: bool) -> None:
    print_json(run) if json else print(transcript.format_run_status(run))


def _print_bulk_result(result: BulkResult, verb: str, dry_run: bool, json: bool) -> None:
    runs = format_count(result.count, "run")
    if json:
        print_json(result)
    elif dry_run:
        print(f"{runs} would be {verb}. To apply, replace --dry-run with --as-of {result.as_of.isoformat()}")
    else:
        print(f"{runs} {verb}.")
