"""Commands that check and seal trails."""

import sys
import uuid
from collections.abc import Iterator, Sequence
from itertools import batched
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from errands.cli.database import run_with_database
from errands.cli.output import escape_controls
from errands.config.settings import Settings
from errands.errors import ConfigError, ErrandsError, NotFound
from errands.services.audit import find_deleted_runs, find_rewritten_runs, seal_run, verify_runs
from errands.services.export_format import Trail, read_export
from errands.store.audit import TrailEnd
from errands.store.database import Database
from errands.store.run_filters import match_id


class _Report:
    def __init__(self) -> None:
        self.run_count = self.error_count = 0

    def add_errors(self, *errors: str | None) -> None:
        for error in filter(None, errors):
            self.error_count += 1
            print(escape_controls(error))


def verify_trails(run_id: uuid.UUID | None = None, /, *, file: Path | None = None, against: Path | None = None) -> None:
    """Check the chain of one run or of all, and their seals if ERRANDS_AUDIT_KEY is set. Exit 1 on any fault.

    Args:
        file: Check this export instead, with no database.
        against: Also check that every run in this earlier export is still there, and still begins as it did.
    """
    keys, report = Settings().audit_keys, _Report()

    def iterate_valid_trails(file: Path, keys: Sequence[str]) -> Iterator[Trail]:
        with file.open("rb") as lines:
            for trail, error in read_export(lines, keys):
                if not run_id or trail.id == str(run_id):
                    report.add_errors(error and f"{file}: {error}")
                    if not error:
                        yield trail

    async def verify_database(database: Database) -> None:
        async for _, error in verify_runs(database, [match_id(str(run_id))] if run_id else [], keys):
            report.run_count += 1
            report.add_errors(error)
        if not run_id:
            report.add_errors(*await find_deleted_runs(database))
        # The export's own seals add nothing here, and may be those of a key that has been dropped.
        earlier_ends = (
            TrailEnd(trail.id, trail.seq, trail.hash)
            for trail in (iterate_valid_trails(against, ()) if against else ())
        )
        for ends in batched(earlier_ends, 1000, strict=False):
            report.add_errors(*await find_rewritten_runs(database, ends))

    if file and against:
        raise ErrandsError("--file needs no database and --against compares with one: give only one of them")
    if file:
        report.run_count = sum(1 for _ in iterate_valid_trails(file, keys)) + report.error_count
    else:
        run_with_database(verify_database)
    if run_id and not (report.run_count or report.error_count):
        raise NotFound(f"there is no run {run_id}")
    seals = "seals included" if keys else "no seals, since ERRANDS_AUDIT_KEY is not set"
    faults = f"{report.error_count or 'no'} fault{'s' * (report.error_count != 1)}"
    print(f"Checked {report.run_count:,} run{'s' * (report.run_count != 1)} ({seals}): {faults}.")
    sys.exit(bool(report.error_count))


def seal_trails(*, unsealed: Annotated[bool, Parameter(negative=())] = False) -> None:
    """Seal every valid run with the first ERRANDS_AUDIT_KEY, so that the other keys can be dropped.

    Args:
        unsealed: Also seal steps that were written without the key. This vouches for them as they are.
    """
    if not (keys := Settings().audit_keys):
        raise ConfigError("ERRANDS_AUDIT_KEY is not set")
    report = _Report()

    async def seal_database(database: Database) -> None:
        async for snapshot, error in verify_runs(database, [], keys, allow_unsealed=unsealed):
            report.add_errors(error)
            report.run_count += not error and await seal_run(database, snapshot, keys[0])

    run_with_database(seal_database)
    print(f"Runs sealed: {report.run_count:,}. Left as they were, with faults: {report.error_count:,}.")
    sys.exit(bool(report.error_count))
