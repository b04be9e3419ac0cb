"""Holding unfinished runs after the database has been restored from a backup."""

from collections.abc import Sequence

from errands.domain import events
from errands.domain.steps import build_event_step
from errands.domain.transitions import TRANSITIONS
from errands.errors import ConfigError, Conflict
from errands.services.cancellation import append_cancel
from errands.services.run_actions import apply_to_matching_runs
from errands.store.run_filters import exclude_agents, match_states
from errands.store.snapshots import RunSnapshot
from errands.store.trail_writer import StateChange, TrailWriter

_DETAIL = "the database was restored from a backup, so it may have done more than its trail shows"


async def hold_restored_runs(writer: TrailWriter, idempotent_agents: Sequence[str]) -> int:
    """Make each unfinished run a dead letter, except those of agents whose tools are all idempotent."""
    unsealed_ids = []

    async def hold_run(snapshot: RunSnapshot) -> None:
        if not writer.is_sealed(snapshot):  # A step appended without the key would not be covered by the seal.
            unsealed_ids.append(snapshot.id)
            raise Conflict
        if snapshot.cancel:
            await append_cancel(writer, snapshot, snapshot.cancel)
        else:
            step = build_event_step(events.Death(reason="restored", detail=_DETAIL))
            await writer.append(snapshot, [step], StateChange("death", "restored", _DETAIL))

    conditions = [match_states(*TRANSITIONS["death"].sources), exclude_agents(idempotent_agents)]
    held_count = await apply_to_matching_runs(writer.database, conditions, hold_run)
    if unsealed_ids:
        raise ConfigError(
            f"runs not held, since their seals do not match ERRANDS_AUDIT_KEY: {len(unsealed_ids):,}, such as "
            f"{unsealed_ids[0]}. Set it as the workers have it and run this again, or see `errands verify`"
        )
    return held_count
