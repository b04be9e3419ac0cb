"""Exporting, verifying and sealing trails."""

from collections.abc import AsyncIterator, Sequence

from errands.domain.hash_chain import compute_seal
from errands.schemas.requests import RunFilter
from errands.services.authorization import Caller, requires
from errands.services.export_format import Trail, encode_line, encode_run_line, find_trail_error, find_version_digests
from errands.store import audit
from errands.store.database import Database
from errands.store.run_filters import Conditions
from errands.store.run_queries import list_run_page
from errands.store.snapshots import RunSnapshot
from errands.store.versions import load_version


@requires("read")
async def export_runs(caller: Caller, run_filter: RunFilter, *, include_trails: bool) -> AsyncIterator[bytes]:
    """Chunks of JSON Lines, newest run first. It raises Unauthorized once the key is revoked."""
    export = export_trails if include_trails else _export_results
    async for chunk in export(caller.context.database, caller.build_conditions(run_filter)):
        await caller.reauthenticate()
        yield chunk


async def export_trails(database: Database, conditions: Conditions) -> AsyncIterator[bytes]:
    exported_digests, run_count = set[str](), 0
    async for chunk in audit.iterate_runs_with_trails(database, conditions):
        lines = []
        for run, seal, steps in chunk:
            for digest in find_version_digests(steps).keys() - exported_digests:
                exported_digests.add(digest)
                if body := await load_version(database, digest):
                    lines.append(encode_line("version", digest=digest, body=body))
            lines.append(encode_run_line(run, seal, steps))
        run_count += len(chunk)
        yield b"".join(lines)
    yield encode_line("end", runs=run_count)


async def verify_runs(
    database: Database, conditions: Conditions, keys: Sequence[str], *, allow_unsealed: bool = False
) -> AsyncIterator[tuple[RunSnapshot, str | None]]:
    """Each run with its integrity error, if any."""
    valid_digests: set[str] = set()
    async for snapshot in audit.iterate_snapshots_with_trails(database, conditions):
        new_digests = find_version_digests(snapshot.steps).keys() - valid_digests
        valid_digests |= {digest for digest in new_digests if await load_version(database, digest)}
        row_fields = snapshot.get_row_fields()
        trail = Trail(snapshot.id, snapshot.seq, snapshot.hash, snapshot.seal, snapshot.steps, row_fields)
        yield snapshot, find_trail_error(trail, keys, valid_digests, allow_unsealed=allow_unsealed)


async def find_deleted_runs(database: Database) -> list[str]:
    """An error for each trail whose run was deleted."""
    return [
        f"run {row.run_id}, step {row.seq}: its run was removed" for row in await audit.find_orphaned_steps(database)
    ]


async def find_rewritten_runs(database: Database, earlier_ends: Sequence[audit.TrailEnd]) -> list[str]:
    """An error for each run that no longer contains the last step that an earlier export shows."""
    return [
        f"run {row.run_id}, step {row.seq}: "
        + ("it was rolled back or rewritten" if row.run_exists else "its run was removed")
        for row in await audit.find_missing_trail_ends(database, earlier_ends)
    ]


async def seal_run(database: Database, snapshot: RunSnapshot, key: str) -> bool:
    """False if the run already has this key's seal, or has changed since `snapshot` was verified."""
    seal = compute_seal(key, snapshot.id, snapshot.seq, snapshot.hash)
    return seal != snapshot.seal and await audit.update_seal(database, snapshot, seal)


async def _export_results(database: Database, conditions: Conditions) -> AsyncIterator[bytes]:
    position = None
    while True:
        runs, position = await list_run_page(database, conditions, 200, position)
        yield "".join(run.model_dump_json() + "\n" for run in runs).encode()
        if not position:
            return
