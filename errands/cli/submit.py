"""`errands submit`: one goal, or a JSON Lines file of goals."""

import io
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from hashlib import sha256
from itertools import batched
from json import JSONDecodeError, dumps
from pathlib import Path
from typing import IO, Annotated, Any

from cyclopts import Parameter
from pydantic import ValidationError
lazy from rich.console import Console
lazy from rich.progress import Progress

from errands.cli.common import Actor, GoalOptions, connect_client, parse_time, resolve_actor
from errands.cli.output import JsonFlag, print_diagnostic, print_json
from errands.client import Client
from errands.client.arguments import encode_body, merge_options, omit_none
from errands.domain.json_codec import parse_json
from errands.domain.validation import format_field_errors
from errands.errors import ApiError, Conflict, ErrandsError, FieldError, format_errors
from errands.schemas.requests import MAX_BATCH_SIZE, MAX_REQUEST_BYTES, Submission

NumberedBody = tuple[int, dict[str, Any]]
"""A line number and the submission body parsed from that line."""
_SERVER_VALIDATED_FIELDS = ("agent", "tenant", "webhook", "limits", "output_schema")
_OPTIONS_CHANGED_MESSAGE = "this batch was sent before with other options; use the same options, or a new --batch name"


def submit_goals(
    goal: str | None = None,
    /,
    *,
    file: Annotated[Path | None, Parameter(allow_leading_hyphen=True)] = None,
    batch: str | None = None,
    options: GoalOptions | None = None,
    not_before: str | None = None,
    idempotency_key: str | None = None,
    actor: Actor = None,
    json: JsonFlag = False,
) -> None:
    """Submit a goal and print its run's id, or submit a file of goals.

    Args:
        file: JSON Lines, or - for stdin. Each line is a string or a body of POST /v1/runs; options supply defaults.
        batch: A name for the file's runs, stored as metadata. A line resubmitted under the same name is deduplicated.
            Default: a hash of the file's content and the options.
        not_before: The earliest start time, such as 2027-01-05T09:00Z.
    """
    start_time = parse_time(not_before)
    defaults: dict[str, Any] = {
        **(options or GoalOptions()).to_submit_options(),
        **omit_none({"not_before": start_time and start_time.isoformat(), "actor": resolve_actor(actor)}),
    }
    if (goal is None) == (file is None) or (file and idempotency_key):
        raise ErrandsError("specify either a goal or --file; with --file, each line has its own idempotency_key")
    batch = batch or defaults["metadata"].get("batch")
    if file:
        with tempfile.TemporaryFile() as temporary_file:  # The input is read twice, and a pipe is not seekable.
            with sys.stdin.buffer if str(file) == "-" else file.open("rb") as source:
                shutil.copyfileobj(source, temporary_file)
            lines = io.TextIOWrapper(temporary_file, "utf-8-sig", errors="surrogateescape")
            result = _submit_file(lines, defaults, batch)
        counts = f"{result['created']:,} created, {result['duplicates']:,} duplicates of existing runs"
        print_json(result) if json else print(f"Batch {result['batch']}: {counts}")
        return
    with connect_client() as client:
        run = client.submit(**_add_batch_name({**defaults, "goal": goal, "idempotency_key": idempotency_key}, batch))
    print_json(run) if json else print(run.id)


def _submit_file(file: IO[str], defaults: dict[str, Any], batch: str | None) -> dict[str, Any]:
    content_hash, line_count = sha256(_compute_digest(defaults | {"actor": None})), 0
    samples: dict[bytes, NumberedBody] = {}
    first_uses: dict[bytes, tuple[int, bytes]] = {}
    for line_number, body, digest in _parse_lines(file, defaults):
        try:
            submission = Submission.model_validate(_add_batch_name(body, batch or content_hash.hexdigest()[:12]))
        except ValidationError as error:
            raise _build_line_error(line_number, format_field_errors(error.errors())) from None
        if not batch and "batch" in body["metadata"]:
            raise _build_line_error(line_number, "metadata.batch applies to the whole file; set it with --batch")
        if submission.idempotency_key:
            key_digest = _compute_digest([submission.tenant, submission.idempotency_key])
            first_line_number, first_digest = first_uses.setdefault(key_digest, (line_number, digest))
            if first_digest != digest:
                raise _build_line_error(line_number, f"idempotency_key: line {first_line_number} has the same one")
        settings = {name: body.get(name) for name in _SERVER_VALIDATED_FIELDS}
        samples.setdefault(_compute_digest(settings), (line_number, settings | {"goal": "A sample"}))
        content_hash.update(digest)
        line_count += 1
    if not line_count:
        raise ErrandsError("the file has no goals")
    batch = batch or content_hash.hexdigest()[:12]
    with connect_client() as client:
        _validate_samples(client, list(samples.values()))
        created_count = _submit_lines(client, _add_idempotency_keys(file, defaults, batch), line_count)
    return {"batch": batch, "count": line_count, "created": created_count, "duplicates": line_count - created_count}


def _validate_samples(client: Client, samples: list[NumberedBody]) -> None:
    """Validate one sample of each combination of _SERVER_VALIDATED_FIELDS in a dry run."""
    try:
        client.submit_many((body for _, body in samples), dry_run=True)
    except ApiError as error:
        for location, message in error.errors:
            match location:
                case ("runs", int(index), *path):
                    detail = format_errors([FieldError(tuple(path), message)])
                    raise _build_line_error(samples[index][0], detail) from None
        raise


def _submit_lines(client: Client, lines: Iterator[NumberedBody], line_count: int) -> int:
    """Return the number of runs created."""
    created_count = 0
    with Progress(console=Console(stderr=True), disable=not sys.stderr.isatty()) as progress:
        task_id, sent_count = progress.add_task("Submitting", total=line_count), 0
        for chunk in batched(lines, MAX_BATCH_SIZE, strict=False):
            try:
                created_count += _submit_chunk(client, chunk)
            except ApiError as error:
                line_range = f"lines {chunk[0][0]} to {chunk[-1][0]}"
                message = (
                    _OPTIONS_CHANGED_MESSAGE if isinstance(error, Conflict) else f"{error}. Running this again is safe"
                )
                raise ErrandsError(f"{line_range}: {message}. Sent so far: {sent_count:,}") from None
            sent_count += len(chunk)
            progress.update(task_id, completed=sent_count)
            if progress.disable:
                print_diagnostic(f"{sent_count:,} of {line_count:,}")
    return created_count


def _submit_chunk(client: Client, lines: Sequence[NumberedBody]) -> int:
    """A line whose run is redacted fails its whole request, so bisect `lines` to find and skip it."""
    try:
        return client.submit_many(body for _, body in lines).created_count
    except Conflict as error:
        if error.code != "run_redacted":
            raise
        if midpoint := len(lines) // 2:
            return _submit_chunk(client, lines[:midpoint]) + _submit_chunk(client, lines[midpoint:])
        print_diagnostic(f"Line {lines[0][0]} is skipped: its run has been redacted.")
        return 0


def _add_idempotency_keys(file: IO[str], defaults: dict[str, Any], batch: str) -> Iterator[NumberedBody]:
    """Derive each key from the line's content, so that deduplication survives added, removed or reordered lines."""
    occurrence_counts: dict[bytes, int] = {}
    for line_number, body, digest in _parse_lines(file, defaults):
        occurrence_counts[digest] = occurrence_counts.get(digest, 0) + 1
        key = _compute_digest([batch, digest.hex(), occurrence_counts[digest]]).hex()
        yield line_number, {"idempotency_key": key} | _add_batch_name(body, batch)


def _parse_lines(file: IO[str], defaults: dict[str, Any]) -> Iterator[tuple[int, dict[str, Any], bytes]]:
    """Yield the line number, submission body and content digest of each non-blank line."""
    file.seek(0)
    max_line_bytes = MAX_REQUEST_BYTES - len(encode_body(defaults)) - 1000
    for line_number, line in enumerate(iter(lambda: file.readline(MAX_REQUEST_BYTES), ""), 1):
        try:
            if len(line.encode()) > max_line_bytes:
                raise ValueError("the line exceeds the request size limit of 16 MB")
            if not (text := line.lstrip("\ufeff").strip()):  # Each concatenated file may have a BOM.
                continue
            fields = parse_json(text)
            if not isinstance(fields := {"goal": fields} if isinstance(fields, str) else fields, dict):
                raise ValueError('a line must be a string, or an object such as {"goal": "..."}')
        except UnicodeError:
            raise _build_line_error(line_number, "invalid UTF-8; save the file as UTF-8") from None
        except JSONDecodeError as error:
            message = f"a line must be JSON by itself, such as a goal in quotes ({error.msg}: column {error.colno})"
            raise _build_line_error(line_number, message) from None
        except ValueError as error:
            raise _build_line_error(line_number, str(error)) from None
        yield line_number, merge_options(defaults, fields), _compute_digest(omit_none(fields))


def _compute_digest(value: Any) -> bytes:
    return sha256(dumps(value, sort_keys=True).encode()).digest()[:16]


def _build_line_error(line_number: int, message: str) -> ErrandsError:
    return ErrandsError(f"nothing was sent, because of line {line_number}: {message}")


def _add_batch_name(body: dict[str, Any], batch: str | None) -> dict[str, Any]:
    if batch is None or not isinstance(body["metadata"], dict):
        return body
    return body | {"metadata": body["metadata"] | {"batch": batch}}
