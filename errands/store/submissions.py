"""Inserting runs, at most one for each idempotency key."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from sqlalchemy.exc import IntegrityError

from errands.batching import Batcher
from errands.domain.events import LimitValues
from errands.domain.hash_chain import extend_chain
from errands.domain.json_codec import to_text
from errands.domain.steps import StepRecord
from errands.errors import Conflict
from errands.schemas.requests import Submission
from errands.store.dispatch import PRIORITY_RANKS
from errands.store.step_queries import StepRow
from errands.store.trail_writer import TrailWriter

_INSERT = """
    WITH inserted_steps AS (
        INSERT INTO errands.steps (run_id, at, seq, turn, kind, is_error, tool_use_id, tool, salt, digest, hash, body)
        SELECT * FROM unnest(CAST(:steps AS errands.new_step[]))
    )
    INSERT INTO errands.runs (id, agent, tenant, priority, rank, seq, hash, seal, model, limits, metadata, webhook,
        idempotency_key, fingerprint, created_at, due_at, offered_at, is_deferred)
    SELECT id, agent, tenant, priority, rank, seq, hash, seal, model, limits, metadata, webhook,
        idempotency_key, fingerprint, created_at, greatest(now(), not_before), greatest(now(), not_before),
        (not_before > now()) IS TRUE
    FROM unnest(CAST(:runs AS errands.new_run[])) ORDER BY idempotency_key"""
_SELECT_USED_KEYS = """
    SELECT CAST(id AS text), tenant, idempotency_key, fingerprint FROM errands.runs
    WHERE idempotency_key = ANY (:keys) AND coalesce(tenant, '') = ANY (:tenants)"""


@dataclass(slots=True)
class NewRun:
    """A validated submission and its first steps."""

    submission: Submission
    tenant: str | None
    model: str
    limits: LimitValues
    fingerprint: bytes | None
    steps: list[StepRecord]
    id: str = field(default_factory=lambda: str(uuid.uuid7()))
    """Time-ordered: the dispatcher uses it as submission order, and it keeps current steps adjacent in their index."""


class _RunRow(NamedTuple):
    """The SQL type `errands.new_run`."""

    id: str
    agent: str
    tenant: str | None
    priority: str
    rank: int
    seq: int
    hash: bytes
    seal: bytes | None
    model: str
    limits: str
    metadata: str
    webhook: str | None
    idempotency_key: str | None
    fingerprint: bytes | None
    created_at: datetime
    not_before: datetime | None


class _KeyOwner(NamedTuple):
    run_id: str
    fingerprint: bytes | None


type _KeyOwners = dict[tuple[str | None, str], _KeyOwner]
"""By tenant and idempotency key."""


class RunInserter:
    def __init__(self, writer: TrailWriter) -> None:
        self._writer, self._database = writer, writer.database
        self._insert = Batcher(self._insert_batches, max_size=50)

    async def insert_runs(self, runs: Sequence[NewRun]) -> list[str]:
        """Commit all or none, and return their ids. A used idempotency key yields the id of the existing run."""
        for run in runs:
            extend_chain(run.id, 0, 0, b"", run.steps)
        key_owners: _KeyOwners = {}
        while True:
            ids = _resolve_ids(runs, dict(key_owners))
            if not (new_runs := [run for run, run_id in zip(runs, ids, strict=True) if run_id == run.id]):
                return ids
            try:
                await self._insert(new_runs)
            except IntegrityError:
                # The conflict may be with this same insert, if the connection was lost as it committed.
                if await self._database.fetch_value("SELECT true FROM errands.runs WHERE id = :id", id=new_runs[0].id):
                    return ids
                previous_owners, key_owners = key_owners, await self._find_key_owners(runs)
                if key_owners == previous_owners:
                    raise
            else:
                return ids

    async def _find_key_owners(self, runs: Sequence[NewRun]) -> _KeyOwners:
        keys, tenants = [run.submission.idempotency_key for run in runs], list({run.tenant or "" for run in runs})
        rows = await self._database.fetch_rows(_SELECT_USED_KEYS, keys=keys, tenants=tenants)
        return {(row.tenant, row.idempotency_key): _KeyOwner(row.id, row.fingerprint) for row in rows}

    async def _insert_batches(self, batches: list[list[NewRun]]) -> list[None]:
        runs = [*batch for batch in batches]
        step_rows = [StepRow.from_step(run.id, step) for run in runs for step in run.steps]
        await self._database.fetch_rows(_INSERT, runs=list(map(self._build_row, runs)), steps=step_rows)
        self._writer.notifier.notify_queued({run.submission.agent for run in runs})
        return [None] * len(batches)

    def _build_row(self, run: NewRun) -> _RunRow:
        submission, last_step = run.submission, run.steps[-1]
        return _RunRow(
            id=run.id,
            agent=submission.agent,
            tenant=run.tenant,
            priority=submission.priority,
            rank=PRIORITY_RANKS[submission.priority],
            seq=last_step.seq,
            hash=last_step.hash,
            seal=self._writer.compute_seal(run.id, last_step),
            model=run.model,
            limits=to_text(run.limits),
            metadata=to_text(submission.metadata),
            webhook=submission.webhook,
            idempotency_key=submission.idempotency_key,
            fingerprint=run.fingerprint,
            created_at=run.steps[0].at,
            not_before=submission.not_before,
        )


def _resolve_ids(runs: Sequence[NewRun], key_owners: _KeyOwners) -> list[str]:
    ids = []
    for run in runs:
        owner = _KeyOwner(run.id, run.fingerprint)
        if key := run.submission.idempotency_key:
            owner = key_owners.setdefault((run.tenant, key), owner)
        if owner.fingerprint != run.fingerprint and owner.fingerprint:
            message = f"{key!r} has been used for a different request"
            raise Conflict.for_field("idempotency_key", message, code="idempotency_key_reused")
        if owner.fingerprint != run.fingerprint:
            message = f"{key!r} has been used for a run that has since been redacted"
            raise Conflict.for_field("idempotency_key", message, code="run_redacted")
        ids.append(owner.run_id)
    return ids
