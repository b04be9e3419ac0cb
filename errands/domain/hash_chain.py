"""The hash chain over a run's steps, and the seal (an HMAC) over its last hash."""

import hmac
import os
from collections.abc import Sequence
from hashlib import sha256

from errands.domain.events import Redact, Reply
from errands.domain.json_codec import encode_json
from errands.domain.steps import StepRecord

_SALT_BYTES = 16


class ChainIntegrityError(Exception):
    """A trail was modified after it was written."""

    def __init__(self, seq: int, cause: str) -> None:
        super().__init__(f"step {seq}: {cause}")


def extend_chain(run_id: str, seq: int, turn: int, previous_hash: bytes, steps: Sequence[StepRecord]) -> None:
    """Number, salt and hash `steps`, so that they follow the step with this `seq`, `turn` and hash.

    An existing salt is kept, so that a retried write has the same hashes as an attempt that may have committed.
    """
    salts = os.urandom(_SALT_BYTES * len(steps))
    for index, step in enumerate(steps):
        turn += isinstance(step.event, Reply)
        step.seq, step.turn = seq + index + 1, turn
        step.salt = step.salt or salts[_SALT_BYTES * index : _SALT_BYTES * (index + 1)]
        step.digest = _compute_digest(step)
        step.hash = previous_hash = _compute_hash(run_id, previous_hash, step)


def compute_version_digest(body: str) -> str:
    """The identifier of a system prompt and its tools in a trail."""
    return sha256(body.encode()).hexdigest()


def compute_seal(key: str, run_id: str, seq: int, head_hash: bytes) -> bytes:
    return hmac.digest(key.encode(), f"{run_id} {seq} ".encode() + head_hash, "sha256")


def is_seal_valid(keys: Sequence[str], run_id: str, seq: int, head_hash: bytes, seal: bytes | None) -> bool:
    """Whether one of `keys` produced `seal`. With no keys, whether the run is unsealed."""
    if seal is None:
        return not keys
    return any(hmac.compare_digest(seal, compute_seal(key, run_id, seq, head_hash)) for key in keys)


def verify_chain(run_id: str, steps: Sequence[StepRecord], last_seq: int, head_hash: bytes) -> None:
    """Raise ChainIntegrityError unless `steps` are exactly those of a run that ends at `last_seq` and `head_hash`."""
    previous_hash, redacted_count = b"", 0
    for expected_seq, step in enumerate(steps, 1):
        if step.seq != expected_seq:
            cause = "it is missing" if step.seq > expected_seq else "it was added"
            raise ChainIntegrityError(min(step.seq, expected_seq), cause)
        if step.hash != _compute_hash(run_id, previous_hash, step):
            raise ChainIntegrityError(expected_seq, "it was changed, moved or added")
        if step.body is None and step.salt is None and redacted_count == expected_seq - 1:
            redacted_count += 1
        elif step.digest != _compute_digest(step) or not step.data:
            raise ChainIntegrityError(expected_seq, "its content was changed")
        previous_hash = step.hash
    if not steps:
        raise ChainIntegrityError(1, "it is missing")
    if len(steps) != last_seq:
        cause = "it is missing" if len(steps) < last_seq else "it was added"
        raise ChainIntegrityError(min(last_seq, len(steps)) + 1, cause)
    if previous_hash != head_hash:
        raise ChainIntegrityError(last_seq, "it is not the step that the run ends with")
    # A redaction erases every step before its own, which is the last.
    if redacted_count != (last_seq - 1 if isinstance(steps[-1].event, Redact) else 0):
        raise ChainIntegrityError(1, "its content does not agree with the record of redaction")


def _compute_digest(step: StepRecord) -> bytes:
    """The salt prevents confirming a guess at redacted content."""
    return sha256((step.salt or b"").hex().encode() + b" " + (step.body or b"")).digest()


def _compute_hash(run_id: str, previous_hash: bytes, step: StepRecord) -> bytes:
    timestamp = step.at.isoformat(timespec="microseconds")
    fields = [run_id, step.seq, step.turn, step.kind, timestamp, step.tool_use_id, step.tool, step.is_error]
    return sha256(previous_hash + encode_json(fields) + step.digest).digest()
