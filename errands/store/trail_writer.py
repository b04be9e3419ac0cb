"""The fenced append: new steps and a change of state in one statement. Concurrent appends share a commit."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol

from sqlalchemy import column, text

from errands.batching import Batcher
from errands.domain import events
from errands.domain.hash_chain import compute_seal, extend_chain, is_seal_valid
from errands.domain.json_codec import sanitize_text, to_text
from errands.domain.steps import StepRecord
from errands.domain.transitions import Trigger, get_next_state
from errands.domain.types import ACTIVE_STATES, Reason, State, Usage
from errands.store.database import Database, Row, retry_while_unavailable
from errands.store.dispatch import PRIORITY_RANKS, RECOVERED_RANK
from errands.store.row_locks import LOCK_TIMEOUT_SECONDS, retry_while_locked
from errands.store.snapshots import RunSnapshot
from errands.store.step_queries import StepRow, find_unknown_calls

_APPEND = text("SELECT id, cancel, paused FROM errands.append(errands.lock_runs(:ids), :writes, :steps)").columns(
    *map(column, ["id", "cancel", "paused"])
)
_INSPECT_SKIPPED = """
    SELECT last.hash, run.seq, cancel, false AS paused,
        (SELECT hash FROM errands.steps WHERE run_id = last.id AND seq = last.seq) = last.hash AS is_written
    FROM unnest(CAST(:ids AS uuid[]), CAST(:seqs AS integer[]), CAST(:hashes AS bytea[])) AS last (id, seq, hash)
        JOIN errands.runs AS run ON run.id = last.id AND run.id = ANY (CAST(:ids AS uuid[]))"""
_USAGE_FIELDS = list(Usage.model_fields)


class StaleWriteError(Exception):
    """Another writer has appended to the run since the snapshot was read."""


class CancelRequestedError(Exception):
    """Nothing was written, since a cancel has been requested."""


class Notifier(Protocol):
    """Announces commits to other processes, on a best-effort basis."""

    def notify_queued(self, agents: Collection[str]) -> None: ...
    def notify_appended(self, run_ids: Collection[str], settled_ids: Collection[str]) -> None: ...


@dataclass(frozen=True, slots=True)
class StateChange:
    """What an append does to the run's row besides adding steps."""

    trigger: Trigger | None = None
    reason: Reason | None = None
    detail: str | None = None
    holder: str | None = None
    pending: list[int] | None = None
    model: str | None = None
    limits: events.LimitValues | None = None
    delay: float = 0
    """Seconds until a queued run is due."""


NO_CHANGE = StateChange()


@dataclass(slots=True)
class _Append:
    snapshot: RunSnapshot
    steps: Sequence[StepRecord]
    change: StateChange
    error: Exception | None = None

    @property
    def is_refused_on_cancel(self) -> bool:
        """After a cancel request, a run records what has happened, but starts no call and ends in no other state."""
        starts_call = any(isinstance(step.event, events.CallStart) for step in self.steps)
        return starts_call or self.change.trigger not in (None, "cancel")


@dataclass(slots=True)
class _RunWrite:
    """The appends of one run's parallel calls, which share a snapshot and so must be chained together."""

    snapshot: RunSnapshot
    appends: list[_Append] = field(default_factory=list)


class _WriteRow(NamedTuple):
    """The SQL type `errands.write`."""

    id: str
    after_seq: int
    unless_cancelling: bool
    seq: int
    hash: bytes
    seal: bytes | None
    turns: int
    input_tokens: float
    output_tokens: float
    cache_read_tokens: float
    cache_write_tokens: float
    cost_usd: float
    state: State | None
    reason: Reason | None
    detail: str | None
    holder: str | None
    pending: list[int] | None
    model: str | None
    limits: str | None
    rank: int | None
    delay: float


class TrailWriter:
    def __init__(
        self, database: Database, notifier: Notifier, audit_keys: Sequence[str], *, waits_for_database: bool = False
    ) -> None:
        """With `waits_for_database`, appends wait out an outage or a row lock instead of raising Unavailable."""
        self.database, self.notifier, self.audit_keys = database, notifier, audit_keys
        self._waits_for_database = waits_for_database
        self._commit: Batcher[_Append, asyncio.Task[None] | None] = Batcher(self._commit_batch)
        self._lock_retries: dict[int, asyncio.Task[None]] = {}
        """By the identity of the snapshot, the last write that is waiting for a row lock."""
        self.find_unknown_calls: Batcher[str, list[int]] = Batcher(
            lambda ids: self._call_database(find_unknown_calls, database, ids)
        )

    async def append(self, snapshot: RunSnapshot, steps: Sequence[StepRecord], change: StateChange = NO_CHANGE) -> None:
        """Return once the steps are durable. Raises StaleWriteError or CancelRequestedError."""
        append = _Append(snapshot, steps, change)
        if lock_retry := await self._commit(append):
            await asyncio.shield(lock_retry)
        if append.error:
            raise append.error

    def is_sealed(self, snapshot: RunSnapshot) -> bool:
        return is_seal_valid(self.audit_keys, snapshot.id, snapshot.seq, snapshot.hash, snapshot.seal)

    def compute_seal(self, run_id: str, last_step: StepRecord) -> bytes | None:
        return compute_seal(self.audit_keys[0], run_id, last_step.seq, last_step.hash) if self.audit_keys else None

    async def _commit_batch(self, appends: list[_Append]) -> list[asyncio.Task[None] | None]:
        """A write that must be retried continues in a task of its own, so that it delays no other run."""
        writes: dict[int, _RunWrite] = {}
        for append in appends:
            writes.setdefault(id(append.snapshot), _RunWrite(append.snapshot)).appends.append(append)
        # A statement can update a run only once, so a competing write waits, as does one behind a lock retry.
        first_writes = {
            write.snapshot.id: write for key, write in reversed(writes.items()) if key not in self._lock_retries
        }
        later_writes = [write for write in writes.values() if first_writes.get(write.snapshot.id) is not write]
        for write in later_writes + await self._write_runs(list(reversed(first_writes.values()))):
            key = id(write.snapshot)
            self._lock_retries[key] = asyncio.create_task(self._retry_write(write, self._lock_retries.get(key)))
        return [self._lock_retries.get(id(append.snapshot)) for append in appends]

    async def _retry_write(self, write: _RunWrite, previous_retry: asyncio.Task[None] | None) -> None:
        timeout = None if self._waits_for_database else LOCK_TIMEOUT_SECONDS
        try:
            if previous_retry:
                await previous_retry
            await retry_while_locked(write.snapshot.id, partial(self._write_runs, [write]), timeout)
        except Exception as error:
            for append in write.appends:
                append.error = error
        finally:
            if self._lock_retries[id(write.snapshot)] is asyncio.current_task():
                del self._lock_retries[id(write.snapshot)]

    async def _write_runs(self, writes: list[_RunWrite]) -> list[_RunWrite]:
        """Commit them, set `error` on each refused append, and return the writes to retry."""
        if not writes:
            return []
        rows, step_rows = [], []
        for write in writes:
            snapshot, steps = write.snapshot, [*append.steps for append in write.appends]
            extend_chain(snapshot.id, snapshot.seq, snapshot.turns, snapshot.hash, steps)
            # An invalid seal is left unchanged, since resealing would hide the tampering.
            seal = self.compute_seal(snapshot.id, steps[-1]) if self.is_sealed(snapshot) else snapshot.seal
            rows.append(_build_write_row(write, steps, seal))
            step_rows += [StepRow.from_step(snapshot.id, step) for step in steps]
        ids = [row.id for row in rows]
        results = await self._call_database(self.database.fetch_rows, _APPEND, ids=ids, writes=rows, steps=step_rows)
        results_by_id = {str(result.id): result for result in results}
        skipped_results = await self._inspect_skipped([row for row in rows if row.id not in results_by_id])
        retries = []
        for write, row in zip(writes, rows, strict=True):
            snapshot, result = write.snapshot, results_by_id.get(row.id) or skipped_results.get(row.hash)
            if result and getattr(result, "is_written", True):
                snapshot.seq, snapshot.turns, snapshot.hash, snapshot.seal = row.seq, row.turns, row.hash, row.seal
                snapshot.state = row.state or snapshot.state
                snapshot.cancel, snapshot.is_paused = result.cancel, result.paused
            elif not result or result.seq != snapshot.seq:
                for append in write.appends:
                    append.error = StaleWriteError()
            elif _refuse_on_cancel(write, result.cancel):
                retries.append(write)
        self._notify_subscribers(writes)
        return retries

    async def _inspect_skipped(self, rows: list[_WriteRow]) -> dict[bytes, Row]:
        """By hash, why these writes matched no row. One may have committed just as its connection was lost."""
        if not rows:
            return {}
        ids, seqs, hashes = [row.id for row in rows], [row.seq for row in rows], [row.hash for row in rows]
        results = await self._call_database(
            self.database.fetch_rows, _INSPECT_SKIPPED, ids=ids, seqs=seqs, hashes=hashes
        )
        return {result.hash: result for result in results}

    def _notify_subscribers(self, writes: list[_RunWrite]) -> None:
        snapshots = [write.snapshot for write in writes]
        settled_ids = [snapshot.id for snapshot in snapshots if snapshot.state not in ACTIVE_STATES]
        self.notifier.notify_appended([snapshot.id for snapshot in snapshots], settled_ids)
        self.notifier.notify_queued({snapshot.agent for snapshot in snapshots if snapshot.state == "queued"})

    def _call_database[T](self, function: Callable[..., Awaitable[T]], /, *args: Any, **kwargs: Any) -> Awaitable[T]:
        if self._waits_for_database:
            return retry_while_unavailable(function, *args, **kwargs)
        return function(*args, **kwargs)


def _refuse_on_cancel(write: _RunWrite, cancel_request: dict[str, Any] | None) -> bool:
    """Fail the appends that a cancel request forbids, and return whether any remain to be written."""
    if cancel_request:
        write.snapshot.cancel = cancel_request
        for append in write.appends:
            append.error = CancelRequestedError() if append.is_refused_on_cancel else None
        write.appends = [append for append in write.appends if not append.error]
    return bool(write.appends)


def _build_write_row(write: _RunWrite, steps: list[StepRecord], seal: bytes | None) -> _WriteRow:
    snapshot, last_step, change = write.snapshot, steps[-1], write.appends[-1].change
    state = change.trigger and get_next_state(change.trigger, snapshot.state)
    usages = [event.usage for step in steps if isinstance(event := step.event, events.RequestEvent) and event.usage]
    return _WriteRow(
        id=snapshot.id,
        after_seq=snapshot.seq,
        unless_cancelling=any(append.is_refused_on_cancel for append in write.appends),
        seq=last_step.seq,
        hash=last_step.hash,
        seal=seal,
        turns=last_step.turn,
        state=state,
        reason=change.reason,
        detail=change.detail and sanitize_text(change.detail),
        holder=change.holder,
        pending=change.pending,
        model=change.model,
        limits=to_text(change.limits) if change.limits else None,
        rank=_get_rank(snapshot, last_step) if state == "queued" else None,
        delay=change.delay,
        **{name: sum(usage[name] for usage in usages) for name in _USAGE_FIELDS},
    )


def _get_rank(snapshot: RunSnapshot, last_step: StepRecord) -> int:
    match last_step.event:
        case events.Takeover() | events.Handoff(cause="shutdown"):
            return RECOVERED_RANK
    return PRIORITY_RANKS[snapshot.priority]
