"""Validating submissions and creating their runs."""

import asyncio
import json
from collections.abc import Sequence
from hashlib import sha256
from typing import NamedTuple

from errands.config.file import AgentConfig
from errands.domain import events
from errands.domain.json_codec import encode_json
from errands.domain.steps import StepRecord, build_event_step
from errands.domain.validation import suggest_name
from errands.errors import Conflict, FieldError, Forbidden, Invalid
from errands.schemas.requests import BatchSubmission, Submission, derive_member_key
from errands.schemas.responses import Run
from errands.services.authorization import Caller, requires
from errands.store.submissions import NewRun
from errands.toolkit.json_schema import check_output_schema
from errands.toolkit.media import MediaError, fit_blocks


class BatchResult(NamedTuple):
    runs: list[Run]
    created_count: int
    """Excludes the runs that an idempotency key had already created."""


@requires("submit")
async def submit_run(caller: Caller, submission: Submission) -> Run:
    return (await _insert_runs(caller, [await _build_run(caller, submission, {})]))[0]


@requires("submit")
async def submit_batch(caller: Caller, batch: BatchSubmission, idempotency_key: str | None = None) -> BatchResult:
    """Create all of the runs or none. A run without its own idempotency key gets one derived from `idempotency_key`."""
    new_runs, errors, schema_errors = [], [], dict[bytes, str | None]()
    for index, submission in enumerate(batch.runs):
        submission.actor = submission.actor or batch.actor
        batch_size = None  # Part of the fingerprint, so that a batch with more or fewer runs is a different request.
        if idempotency_key and not submission.idempotency_key:
            submission.idempotency_key, batch_size = derive_member_key(idempotency_key, index), len(batch.runs)
        try:
            new_runs.append(await _build_run(caller, submission, schema_errors, batch_size))
        except (Invalid, Forbidden) as error:
            run_errors = [FieldError(("runs", index, *loc), message) for loc, message in error.errors]
            if isinstance(error, Forbidden):
                raise Forbidden(errors=run_errors) from None
            errors += run_errors
    if errors:
        raise Invalid(errors=errors)
    runs = [] if batch.dry_run else await _insert_runs(caller, new_runs)
    return BatchResult(runs, len({run.id for run in runs} & {run.id for run in new_runs}))


async def _insert_runs(caller: Caller, new_runs: Sequence[NewRun]) -> list[Run]:
    ids = await caller.context.inserter.insert_runs(new_runs)
    runs = [
        run for run in await asyncio.gather(*map(caller.context.get_run, ids)) if run and caller.can_access_run(run)
    ]
    if len(runs) < len(new_runs):
        message = "it has been used for a different request"
        raise Conflict.for_field("idempotency_key", message, code="idempotency_key_reused")
    return runs


async def _build_run(
    caller: Caller, submission: Submission, schema_errors: dict[bytes, str | None], batch_size: int | None = None
) -> NewRun:
    """Raises Forbidden, or Invalid with every error. `schema_errors` caches the check of each output schema."""
    agent, tenant = caller.context.config.agents.get(submission.agent), caller.key.tenant or submission.tenant
    limits = _authorize_submission(caller, submission, agent) if agent else {}
    errors = _find_unknown_names(caller, submission, tenant)
    if submission.output_schema is not None:
        if (schema_json := encode_json(submission.output_schema)) not in schema_errors:
            schema_errors[schema_json] = await asyncio.to_thread(_find_schema_error, schema_json)
        if message := schema_errors[schema_json]:
            errors.append(FieldError(("output_schema",), message))
    blocks = [block.model_dump(exclude_none=True) for block in submission.attachments]
    try:
        blocks = await asyncio.to_thread(fit_blocks, blocks) if blocks else []
    except MediaError as error:
        errors.append(FieldError(("attachments", *error.location), str(error)))
    if errors or not agent:
        raise Invalid(errors=errors)
    submit = events.Submit(
        **caller.get_attribution(submission),
        agent=submission.agent,
        tenant=tenant,
        priority=submission.priority,
        limits=limits,
        webhook=submission.webhook,
        metadata=submission.metadata or None,
        output_schema=submission.output_schema or agent.output_schema,
    )
    steps = [
        StepRecord.from_data("goal", {"type": "text", "text": submission.goal}),
        build_event_step(submit),
        *(build_event_step(events.GoalAttachment(block=block)) for block in blocks),
    ]
    fingerprint = _compute_fingerprint(submission, batch_size) if submission.idempotency_key else None
    return NewRun(submission, tenant, agent.model, limits, fingerprint, steps)


def _authorize_submission(caller: Caller, submission: Submission, agent: AgentConfig) -> events.LimitValues:
    """Return the run's limits."""
    if not caller.can_access_agent(submission.agent):
        raise Forbidden.for_field("agent", f"this key has no access to {submission.agent}")
    if caller.key.tenant and submission.tenant not in (None, caller.key.tenant):
        raise Forbidden.for_field("tenant", "this key belongs to another tenant")
    limits, overrides = agent.limits, submission.limits.model_dump(exclude_none=True) if submission.limits else {}
    for name, value in overrides.items():
        if value > limits[name] and not caller.has_permission("operate"):
            raise Forbidden.for_field(
                f"limits.{name}", f"only an operator may raise it past the agent's {limits[name]:g}"
            )
    return limits | overrides


def _find_unknown_names(caller: Caller, submission: Submission, tenant: str | None) -> list[FieldError]:
    config, errors = caller.context.config, []
    if submission.agent not in config.agents:
        visible_agents = caller.key.agents or (() if caller.key.tenant else config.agents)
        suggestion = f"; {suggest_name(submission.agent, visible_agents)}" if visible_agents else ""
        errors.append(FieldError(("agent",), f"there is no {submission.agent!r}{suggestion}"))
    webhooks = [name for name, webhook in config.webhooks.items() if webhook.tenant in (None, tenant)]
    if submission.webhook and submission.webhook not in webhooks:
        suggestion = suggest_name(submission.webhook, webhooks)
        errors.append(
            FieldError(("webhook",), f"the config names no {submission.webhook!r} for this run; {suggestion}")
        )
    return errors


def _find_schema_error(schema_json: bytes) -> str | None:
    try:
        check_output_schema(json.loads(schema_json))
    except ValueError as error:
        return str(error)
    return None


def _compute_fingerprint(submission: Submission, batch_size: int | None) -> bytes:
    fields = submission.model_dump(exclude={"idempotency_key", "actor", "tenant"}, exclude_defaults=True)
    return sha256(json.dumps([fields, batch_size], sort_keys=True, default=str).encode()).digest()
