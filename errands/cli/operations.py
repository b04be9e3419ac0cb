"""Commands about agents, dead letters and webhooks."""

from dataclasses import replace

from errands.cli.common import Actor, Note, RunFilterOptions, connect_client, resolve_actor
from errands.cli.output import JsonFlag, escape_controls, print_json, print_table
from errands.schemas.responses import AgentStatus


def show_status(*, json: JsonFlag = False) -> None:
    """Show each agent's queue, workers, spend today and pauses, and who last paused or resumed one."""
    with connect_client() as client:
        status = client.status()
    if json:
        return print_json(status)
    print_table(
        ["AGENT", "WORKERS", "QUEUED", "OLDEST", "RUNNING", "WAITING", "DEAD", "USD TODAY", "PAUSED"],
        [
            [
                *(agent.name, agent.workers, agent.queued, f"{agent.oldest_queued_seconds:.0f} s", agent.running),
                *(agent.waiting, agent.dead, f"{agent.cost_usd_today:.2f}", _format_pauses(agent)),
            ]
            for agent in status.agents
        ],
    )
    if unknown_call_count := sum(agent.unknown_calls for agent in status.agents):
        print(f"\nCalls with an unknown outcome: {unknown_call_count:,}. See: errands list --has-unknown-calls")
    if status.workers:
        print()
        print_table(
            ["WORKER", "SLOTS", "AGENTS"],
            [[worker.id, worker.slots, ", ".join(worker.agents)] for worker in status.workers],
        )
    if status.interventions:
        print()
        print_table(
            ["AT", "ACTION", "SUBJECT", "KEY", "ACTOR", "NOTE"],
            [
                [action.at, action.action, action.subject, action.by, action.actor, action.note]
                for action in status.interventions
            ],
        )
    return None


def list_dead_letters(*, filter: RunFilterOptions | None = None, json: JsonFlag = False) -> None:
    """Show dead letters by agent and reason, each group with a diagnosis of its newest run."""
    with connect_client() as client:
        groups = client.dead_letters(**(filter or RunFilterOptions()).to_filter())
    if json:
        return print_json({"groups": groups})
    for group in groups:
        print(f"{group.count:,} of {group.agent}: {group.reason}, last at {group.last_died_at.astimezone():%F %T}")
        print(f"  {' '.join(escape_controls(group.diagnosis).split())}\n  errands show {group.example}")
        if group.reason != "unknown_outcome":
            group_filter = replace(filter or RunFilterOptions(), agent=group.agent, reason=group.reason)
            print(escape_controls(f"  errands redrive {group_filter.to_command_line()}"))
    return None if groups else print("There are no dead letters.")


def pause_agent(agent: str, /, *, note: Note = None, actor: Actor = None, json: JsonFlag = False) -> None:
    """Pause an agent. Each of its runs returns to the queue after its current turn."""
    with connect_client() as client:
        _print_agent(client.pause(agent, note=note, actor=resolve_actor(actor)), json)


def resume_agent(agent: str, /, *, actor: Actor = None, json: JsonFlag = False) -> None:
    """Resume a paused agent. A rejected API key or a spend cap is rechecked immediately."""
    with connect_client() as client:
        _print_agent(client.resume(agent, actor=resolve_actor(actor)), json)


def list_or_retry_webhooks(*, retry: str | None = None, actor: Actor = None, json: JsonFlag = False) -> None:
    """Show the webhook deliveries whose last attempt failed.

    Args:
        retry: Retry this webhook's failed deliveries now, instead of listing them.
    """
    with connect_client() as client:
        if retry:
            result = client.retry_webhooks(retry, actor=resolve_actor(actor))
            return print_json(result) if json else print(f"{result.count:,} deliveries are scheduled for a retry.")
        deliveries = client.failing_webhooks()
    if json:
        return print_json({"deliveries": deliveries})
    return print_table(
        ["WEBHOOK", "RUN", "TYPE", "ATTEMPTS", "ERROR", "NEXT"],
        [
            [
                delivery.webhook,
                delivery.run_id,
                delivery.type,
                delivery.attempts,
                delivery.error,
                delivery.next_attempt_at or "abandoned",
            ]
            for delivery in deliveries
        ],
    )


def _format_pauses(agent: AgentStatus) -> str:
    return " ".join(pause.detail for pause in agent.pauses)


def _print_agent(agent: AgentStatus, json: bool) -> None:
    state = _format_pauses(agent) or "Not paused."
    print_json(agent) if json else print(escape_controls(f"{agent.name}: {state}"))
