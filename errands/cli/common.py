"""Options that several commands share, and the connection to the API."""

import getpass
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, cast

from cyclopts import Parameter
from pydantic import ValidationError

from errands.cli.output import JsonFlag as JsonFlag
from errands.cli.output import format_count, print_diagnostic
from errands.client import Client
from errands.client.arguments import FilterOptions, SubmitOptions, omit_none
from errands.config.settings import Settings
from errands.domain.json_codec import parse_json
from errands.domain.types import Priority, Reason, State
from errands.errors import ErrandsError
from errands.local import address
from errands.toolkit.attachment import Attachment
lazy from errands.config.file import load_config
lazy from errands.local import stack
lazy from errands.observability.logs import configure_logging

Note = Annotated[str | None, Parameter(help="The reason, recorded in the trail.")]
Actor = Annotated[str | None, Parameter(help="The user to record in the trail. Default: your login name.")]
ExpectedSeq = Annotated[int | None, Parameter(help="The run's seq as last shown. Fail if it has changed since.")]
StringList = Annotated[list[str], Parameter(negative=(), show_default=False)]


@Parameter(name="*", group="Filter")
@dataclass(kw_only=True)
class RunFilterOptions:
    """
    Args:
        agent: Only this agent's runs.
        reason: Only dead letters with this reason.
        tenant: Only this tenant's runs.
        since: Created at or after this time, such as 2027-01-05 or 2027-01-05T09:00Z. The default time zone is local.
        until: Created before this time.
        metadata: KEY=VALUE; may be repeated.
        batch: Short for --metadata batch=NAME.
        has_unknown_calls: Only dead and cancelled runs with calls whose outcome is unknown.
    """

    state: State | None = None
    agent: str | None = None
    reason: Reason | None = None
    tenant: str | None = None
    since: str | None = None
    until: str | None = None
    metadata: StringList = field(default_factory=list)
    batch: str | None = None
    has_unknown_calls: Annotated[bool | None, Parameter(negative=())] = None

    def to_filter(self) -> FilterOptions:
        fields = asdict(self) | {"since": parse_time(self.since), "until": parse_time(self.until)}
        fields["metadata"] = parse_pairs(self.metadata) | omit_none({"batch": fields.pop("batch")})
        return cast(FilterOptions, omit_none(fields | {"metadata": fields["metadata"] or None}))

    def to_command_line(self) -> str:
        """Format this filter as shell-quoted command-line options."""
        fields = omit_none(asdict(self))
        options = [*(("metadata", pair) for pair in fields.pop("metadata")), *fields.items()]
        return shlex.join(f"--{name}={value}" for name, value in options)


@Parameter(name="*")
@dataclass(kw_only=True)
class LimitOptions:
    """
    Args:
        max_turns: The maximum number of turns in the run.
        max_cost_usd: The maximum cost of the run, in USD.
        max_seconds: The maximum execution time, in seconds.
        max_repeats: The maximum number of consecutive turns with identical calls and results.
    """

    max_turns: int | None = None
    max_cost_usd: float | None = None
    max_seconds: float | None = None
    max_repeats: int | None = None

    def to_limits(self) -> dict[str, float] | None:
        return omit_none({name: getattr(self, name) for name in LimitOptions.__dataclass_fields__}) or None


@Parameter(name="*")
@dataclass(kw_only=True)
class GoalOptions(LimitOptions):
    """
    Args:
        agent: The agent's name. Default: the agent named default.
        attach: An image or a PDF; may be repeated.
        output_schema: A file with the JSON Schema that the answer must match.
        metadata: KEY=VALUE; may be repeated.
        tenant: The tenant that owns the run.
        webhook: The name of a webhook in the config.
    """

    agent: str | None = None
    attach: Annotated[list[Path], Parameter(negative=(), show_default=False)] = field(default_factory=list)
    output_schema: Path | None = None
    priority: Priority | None = None
    metadata: StringList = field(default_factory=list)
    tenant: str | None = None
    webhook: str | None = None

    def to_submit_options(self) -> SubmitOptions:
        fields: dict[str, Any] = {name: getattr(self, name) for name in ("agent", "priority", "tenant", "webhook")}
        fields |= {"limits": self.to_limits(), "metadata": parse_pairs(self.metadata)}
        fields["attachments"] = [_parse_file(file, lambda data: Attachment(data).to_block()) for file in self.attach]
        fields["output_schema"] = self.output_schema and _parse_file(self.output_schema, parse_json)
        return cast(SubmitOptions, omit_none(fields))


@contextmanager
def connect_client() -> Iterator[Client]:
    """Connect to ERRANDS_URL, else to `errands dev`, else to a temporary API in this process."""
    if is_api_available():
        with connect_to_running_api() as client:
            yield client
        return
    configure_logging("error")
    load_config()
    if not (Settings().config_file or Settings().database_url):
        print_diagnostic("There is no errands.toml here; using the database of runs submitted without a config file.")
    with stack.open_stores() as database_url, stack.serve_api_in_thread() as url:
        key = Settings().api_key or stack.ensure_operator_key(database_url)
        with Client(url, key, retry_seconds=15) as client:
            yield client
            if queued_count := sum(agent.queued for agent in client.status().agents if not agent.workers):
                print_diagnostic(
                    f"No worker is running for {format_count(queued_count, 'queued run')}. `errands dev` starts one."
                )


def is_api_available() -> bool:
    """Ignore `errands dev` if ERRANDS_DATABASE_URL is set, because it may use a different database."""
    return bool(Settings().api_url or (not Settings().database_url and address.find_dev_address()))


def connect_to_running_api() -> Client:
    """Probe the API with a short retry timeout first, so that a wrong URL fails quickly."""
    with Client(retry_seconds=2) as probe_client:
        try:
            probe_client.page(limit=1)
        except ValidationError:
            raise ErrandsError("the server at ERRANDS_URL is not an Errands API") from None
    return Client()


def resolve_actor(actor: str | None) -> str | None:
    with suppress(KeyError, OSError):  # A container's user may have no name.
        return actor or getpass.getuser()
    return None


def parse_pairs(arguments: list[str], expected_format: str = "KEY=VALUE") -> dict[str, str]:
    for argument in arguments:
        if "=" not in argument:
            raise ErrandsError(f"{argument!r} must be {expected_format}")
    return dict(argument.split("=", 1) for argument in arguments)


def parse_time(text: str | None) -> datetime | None:
    try:
        return None if text is None else datetime.fromisoformat(text).astimezone()
    except ValueError, OverflowError:
        raise ErrandsError(f"{text!r} is not an ISO 8601 timestamp, such as 2027-01-05 or 2027-01-05T09:00Z") from None


def _parse_file(file: Path, parse: Any) -> Any:
    try:
        return parse(file.read_bytes())
    except ValueError as error:
        raise ErrandsError(f"{file}: {error}") from None
