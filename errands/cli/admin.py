"""Commands that load the tools as a worker does, and so need a worker's environment."""

import asyncio
import json as jsonlib
import sys
from contextlib import redirect_stdout, suppress
from typing import Annotated

from cyclopts import Parameter

from errands.broker.notifications import Broker
from errands.cli.database import run_with_database
from errands.cli.output import JsonFlag, escape_controls, print_json
from errands.config.settings import Settings
from errands.errors import ConfigError
from errands.local import stack
from errands.observability.logs import configure_logging
from errands.services.restore import hold_restored_runs
from errands.store.database import Database
from errands.store.trail_writer import TrailWriter
from errands.worker.diagnostics import list_idempotent_agents, load_agent_tools, run_checks
from errands.worker.tool_loading import import_tool_modules

Agents = Annotated[tuple[str, ...], Parameter(negative=(), show_default=False, help="Only this one; may be repeated.")]


def show_tools(*, agent: Agents = (), json: JsonFlag = False) -> None:
    """Show each agent's tools exactly as the model sees them."""
    configure_logging("error")
    with redirect_stdout(sys.stderr):  # Output from a module's import must not corrupt the JSON.
        import_tool_modules(agent)
        tools_by_agent = asyncio.run(load_agent_tools(agent))
    if json:
        return print_json({name: agent_tools.version.tools for name, agent_tools in tools_by_agent.items()})
    for name, agent_tools in tools_by_agent.items():
        print(f"Agent {name}" + ("" if agent_tools.version.tools else " has no tools"))
        for definition in agent_tools.version.tools:
            notes = ["run by Anthropic"]
            if tool := agent_tools.tools.get(definition["name"]):
                notes = ["idempotent" if tool.idempotent else "unsafe", f"{tool.timeout:g} s"]
                notes += ["needs an approval" + " sometimes" * callable(tool.approval)] * bool(tool.approval)
            print(f"\n{definition['name']} ({', '.join(notes)})")
            print(escape_controls(jsonlib.dumps(definition, indent=2, ensure_ascii=False)))
        print()
    return None


def check_setup(*, agent: Agents = ()) -> None:
    """Check the config, Postgres, Redis, each agent's tools, and one small model request. Exit 1 if any fails."""

    async def print_results() -> bool:
        has_passed = True
        async for check_name, error in run_checks(agent):
            print(escape_controls(f"FAILED  {check_name}: {error}" if error else f"ok      {check_name}"), flush=True)
            has_passed &= not error
        return has_passed

    configure_logging("error")
    with stack.open_stores():
        with suppress(ConfigError):  # The results include it.
            import_tool_modules(agent)
        sys.exit(not asyncio.run(print_results()))


def hold_runs_after_restore() -> None:
    """After restoring a backup, and before starting workers: hold unfinished runs that have unsafe tools.

    They may have acted since the backup was taken. Each becomes a dead letter with the reason `restored`.
    """

    async def hold_runs(database: Database) -> int:
        settings = Settings()
        async with Broker(settings.require_redis_url()) as broker:
            writer = TrailWriter(database, broker, settings.audit_keys)
            return await hold_restored_runs(writer, await list_idempotent_agents())

    configure_logging("error")
    import_tool_modules(())
    print(f"Runs held: {run_with_database(hold_runs):,}. To see them: errands list --reason restored")
