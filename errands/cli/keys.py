"""Commands for API keys."""

from contextlib import suppress
from typing import Annotated

from cyclopts import App, Parameter

from errands.cli.database import run_with_database
from errands.cli.output import JsonFlag, print_diagnostic, print_json, print_table
from errands.config.file import load_config
from errands.domain.types import Role
from errands.domain.validation import suggest_name
from errands.errors import ConfigError, ErrandsError
from errands.store import keys
from errands.store.keys import ApiKey

app = App(name="keys", help="Create, list and revoke API keys. These need only the database.")


@app.command(name="create")
def create_key(
    name: str,
    /,
    *,
    role: Role,
    tenant: str | None = None,
    agent: Annotated[tuple[str, ...], Parameter(negative=(), show_default=False)] = (),
) -> None:
    """Print a new key. It cannot be shown again.

    Args:
        name: Its name in trails.
        role: All read. A service also submits and cancels, an approver decides approvals, an operator does everything.
        tenant: Access only this tenant's runs.
        agent: Access only this agent's runs; may be repeated.
    """
    for text in (name, *agent, *([] if tenant is None else [tenant])):
        if not (text.strip() and text.isprintable() and len(text) <= 255):
            raise ErrandsError(f"{text[:40]!r}: a name, a tenant or an agent is 1 to 255 printable characters")
    with suppress(ConfigError):  # This machine may not have the config that the servers have.
        for agent_name in set(agent) - (configured_agents := load_config().agents.keys()):
            print_diagnostic(
                f"The config here has no agent {agent_name!r}; {suggest_name(agent_name, configured_agents)}"
            )
    print(run_with_database(lambda database: keys.create_key(database, ApiKey(name, role, tenant, agent))))


@app.command(name="list")
def list_keys(*, json: JsonFlag = False) -> None:
    """List the keys, without their secrets."""
    rows = run_with_database(keys.list_keys)
    if json:
        return print_json({"keys": [row._asdict() for row in rows]})
    return print_table(
        ["NAME", "ROLE", "TENANT", "AGENTS", "CREATED", "REVOKED"],
        [[row.name, row.role, row.tenant, ", ".join(row.agents), row.created_at, row.revoked_at] for row in rows],
    )


@app.command(name="revoke")
def revoke_key(name: str, /) -> None:
    """Revoke a key. It stops working within five seconds, in open streams too."""
    run_with_database(lambda database: keys.revoke_key(database, name))
    print_diagnostic(f"The key {name} is revoked.")
