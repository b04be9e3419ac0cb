"""The lines of an export, and verifying them without a database.

Each line is a JSON object whose `type` is `version` (a prompt and its tools), `run`, or, last of all, `end`.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any
from uuid import UUID

from errands.domain.hash_chain import ChainIntegrityError, compute_version_digest, is_seal_valid, verify_chain
from errands.domain.json_codec import encode_json, sanitize_text
from errands.domain.row_check import RECORDED_FIELDS, find_row_mismatch
from errands.domain.steps import StepRecord
from errands.domain.types import Usage
from errands.errors import ErrandsError
from errands.schemas.responses import Run


@dataclass(frozen=True, slots=True)
class Trail:
    """The parts of a run that verification reads."""

    id: str
    seq: int
    hash: bytes
    seal: bytes | None
    steps: list[StepRecord]
    row_fields: dict[str, Any]
    """What the run's row, or its line in an export, says of it."""


def encode_line(line_type: str, **fields: Any) -> bytes:
    return encode_json({"type": line_type, **fields}) + b"\n"


def encode_run_line(run: Run, seal: bytes | None, steps: Sequence[StepRecord]) -> bytes:
    return encode_line(
        "run", run=run.model_dump(mode="json"), seal=seal and seal.hex(), steps=list(map(_encode_step, steps))
    )


def find_version_digests(steps: Sequence[StepRecord]) -> dict[str, int]:
    """The digests that a trail names, each with the seq that names it. A redacted one names them in its last step."""
    seqs_by_digest = {}
    for step in steps:
        if step.kind == "event":
            summaries = step.data.get("events")
            for data in summaries if isinstance(summaries, list) else [step.data]:
                match data:
                    case {"type": "version", "digest": str(digest)}:
                        seqs_by_digest[sanitize_text(digest)] = step.seq
    return seqs_by_digest


def find_trail_error(
    trail: Trail, keys: Sequence[str], valid_digests: set[str], *, allow_unsealed: bool = False
) -> str | None:
    """The first integrity error, if any. With no keys, the seal is not checked."""
    try:
        verify_chain(trail.id, trail.steps, trail.seq, trail.hash)
        if keys and (sealed_seq := _find_last_sealed_seq(trail, keys)) < trail.seq and not allow_unsealed:
            raise ChainIntegrityError(sealed_seq + 1, "no seal covers the trail from here on")
        for digest, seq in find_version_digests(trail.steps).items():
            if digest not in valid_digests:
                raise ChainIntegrityError(seq, "the prompt and tools that it names are missing, or were changed")
        if mismatch := find_row_mismatch(trail.row_fields, trail.steps):
            raise ChainIntegrityError(trail.seq, mismatch)
    except ChainIntegrityError as error:
        return f"run {trail.id}, {error}"
    return None


def read_export(lines: Iterable[bytes], keys: Sequence[str]) -> Iterator[tuple[Trail, str | None]]:
    """Each run with its integrity error, if any. Raises ErrandsError unless the lines are one or more whole exports."""
    valid_digests: set[str] = set()
    run_count, has_end_line = 0, False
    for line_number, text in enumerate(lines, 1):
        try:
            if not (stripped := text.decode("utf-8-sig").strip()):
                continue
            match record := json.loads(stripped):
                case {"type": "version", "digest": digest, "body": body}:
                    if digest == compute_version_digest(body):
                        valid_digests.add(digest)
                case {"type": "run", "run": run}:
                    steps, seal = list(map(_decode_step, record["steps"])), _decode_hex(record["seal"])
                    run_id, head_hash = str(UUID(run["id"])), bytes.fromhex(run["head_hash"])
                    trail = Trail(run_id, run["seq"], head_hash, seal, steps, _get_row_fields(run, steps))
                    run_count += 1
                    yield trail, find_trail_error(trail, keys, valid_digests) or _find_content_mismatch(run, steps)
                case {"type": "end", "runs": expected_count}:
                    if run_count != expected_count:
                        raise ErrandsError(
                            f"line {line_number} ends an export of {expected_count} runs, but follows {run_count}"
                        )
                    run_count = 0
                case _:
                    raise ValueError("it is no version, run or end; an export made with --results has no trails")
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise ErrandsError(f"line {line_number} is not a line of an export: {cause}") from None
        has_end_line = record["type"] == "end"
    if not has_end_line:
        raise ErrandsError("the export is cut off")


def _find_last_sealed_seq(trail: Trail, keys: Sequence[str]) -> int:
    """The seq that its seal was made at, or 0 if it has none. A writer that lacks the key leaves the seal behind."""
    if trail.seal is None:
        return 0
    for step in reversed(trail.steps):
        if is_seal_valid(keys, trail.id, step.seq, step.hash, trail.seal):
            return step.seq
    raise ChainIntegrityError(trail.seq, "no key that is set made its seal")


def _get_row_fields(run: dict[str, Any], steps: list[StepRecord]) -> dict[str, Any]:
    action_seqs = {step.tool_use_id: step.seq for step in steps if step.kind == "action"}
    pending = [action_seqs.get(call["tool_use_id"]) for call in (*run["pending_approvals"], *run["unknown_calls"])]
    row_fields = {name: run[name] for name in Run.model_fields.keys() & RECORDED_FIELDS}
    row_fields |= {name: run["usage"][name] for name in Usage.model_fields}
    return row_fields | {"pending": pending}


def _find_content_mismatch(run: dict[str, Any], steps: list[StepRecord]) -> str | None:
    answer = next((step for step in steps if step.kind == "answer"), StepRecord("answer", None, seq=len(steps)))
    if run["goal"] != steps[0].content:
        return f"run {run['id']}, step 1: the run shows another goal"
    if (run["answer"], run["output"]) != (answer.content, answer.data.get("output")):
        return f"run {run['id']}, step {answer.seq}: the run shows another answer"
    return None


def _encode_step(step: StepRecord) -> dict[str, Any]:
    """`body` is a string, since the digest is of its exact bytes."""
    return {
        "seq": step.seq,
        "turn": step.turn,
        "kind": step.kind,
        "at": step.at.isoformat(timespec="microseconds"),
        "tool_use_id": step.tool_use_id,
        "tool": step.tool,
        "is_error": step.is_error,
        "body": step.body and step.body.decode(),
        "salt": step.salt and step.salt.hex(),
        "digest": step.digest.hex(),
        "hash": step.hash.hex(),
    }


def _decode_step(step: dict[str, Any]) -> StepRecord:
    body = None if step["body"] is None else step["body"].encode()
    fields = {name: step[name] for name in ("seq", "turn", "kind", "tool_use_id", "tool", "is_error")}
    fields |= {name: _decode_hex(step[name]) for name in ("salt", "digest", "hash")}
    return StepRecord(body=body, at=datetime.fromisoformat(step["at"]), **fields)


def _decode_hex(text: str | None) -> bytes | None:
    return None if text is None else bytes.fromhex(text)
