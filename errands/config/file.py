"""Loading and validation of errands.toml."""

import json
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from importlib.metadata import entry_points
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from errands.config.settings import Settings
from errands.domain.pricing import KNOWN_MODELS, Effort, ModelCatalog, ModelSpec, strip_date_suffix
from errands.domain.types import Limits
from errands.domain.validation import StrictModel, format_field_errors, suggest_name
from errands.errors import ConfigError
from errands.observability.secrets import register_secret, register_url_passwords
from errands.schemas.requests import Name, PositiveAmount, PositiveCount
from errands.toolkit.json_schema import check_output_schema

TableName = Annotated[str, Field(pattern=r"^[a-zA-Z0-9_-]{1,64}$")]
_VARIABLE = re.compile(r"\$\{(\w+)(?::-([^{}]*))?\}")
_SECRET_NAME = re.compile(r"(?i)KEY|TOKEN(?!S)|SECRET|PASS|CREDENTIAL|AUTH(ORIZATION)?$|_(PAT|PWD?)$")
# These values are stored in the trail and sent to the model, so variables in them are not expanded.
_UNEXPANDED_KEYS = {"system", "description", "output_schema"}


def _parse_number(value: Any) -> Any:
    """Parse a numeric string, which is what an expanded variable yields."""
    with suppress(TypeError, ValueError):
        return json.loads(value)
    return value


_Count = Annotated[PositiveCount, BeforeValidator(_parse_number)]
_Number = Annotated[PositiveAmount, BeforeValidator(_parse_number)]


class AgentConfig(StrictModel):
    model: str = "claude-sonnet-5-6"
    system: str = ""
    tools: list[str] = Field(default_factory=list)
    effort: Effort | None = None
    max_tokens: _Count = 16_000
    output_schema: Annotated[dict[str, Any], AfterValidator(check_output_schema)] | None = None
    max_turns: _Count = 30
    max_cost_usd: _Number = 5.0
    max_seconds: _Number = 3600
    max_repeats: _Count = 10
    daily_budget_usd: _Number | None = None

    @property
    def limits(self) -> dict[str, float]:
        return {name: getattr(self, name) for name in Limits.model_fields}


class WebhookConfig(StrictModel):
    url: str
    secret: str | list[str]
    """Each of several secrets, listed or separated by spaces, signs every delivery."""
    tenant: Name | None = None
    """Only this tenant's runs may use the webhook."""

    @field_validator("tenant")
    @classmethod
    def _reject_variable(cls, tenant: str | None) -> str | None:
        if tenant and _VARIABLE.search(tenant):
            raise ValueError("must be a literal name, since the API does not read the variables of [webhooks]")
        return tenant


class WorkerConfig(StrictModel):
    lease_seconds: Annotated[_Number, Field(ge=0.5)] = 5
    """A worker that has not renewed its lease for this long is considered dead."""
    stuck_seconds: Annotated[_Number, Field(ge=0.5)] = 30
    """A worker whose event loop is blocked for this long exits."""
    stall_seconds: _Number = 120
    """A model request that receives no data for this long is retried."""
    outage_seconds: _Number = 3600
    """How long a run backs off for a model or a toolset that is unavailable."""
    probe_seconds: _Number = 15
    """The interval at which one run retries after a rejected API key or a spend cap."""
    retention_days: Annotated[_Number, Field(lt=1_000_000)] | None = None
    """Delete succeeded and cancelled runs this long after they finish. Unset, nothing is ever deleted."""


class Config(StrictModel):
    agents: dict[TableName, AgentConfig] = Field(
        default_factory=lambda: {"default": AgentConfig(tools=["python"])}, min_length=1
    )
    tools: dict[TableName, dict[str, Any]] = Field(default_factory=dict)
    """Unexpanded: only workers expand these tables' variables and validate their settings."""
    models: Annotated[Mapping[str, ModelSpec], AfterValidator(ModelCatalog)] = Field(default={}, validate_default=True)
    webhooks: dict[TableName, WebhookConfig] = Field(default_factory=dict)
    """Unexpanded, like `tools`."""
    worker: WorkerConfig = Field(default_factory=WorkerConfig)

    @field_validator("models", mode="before")
    @classmethod
    def _merge_known_models(cls, tables: Any) -> Any:
        if not isinstance(merged := _merge_tables(KNOWN_MODELS, tables), dict):
            return merged
        return {name: _merge_tables(merged.get(strip_date_suffix(name)), table) for name, table in merged.items()}

    @model_validator(mode="after")
    def _validate_references(self) -> Self:
        kinds = entry_points(group="errands.toolsets").names
        for name, table in self.tools.items():
            if "kind" not in table:
                raise ValueError(f"tools.{name}: kind is missing; {suggest_name('', kinds)}")
            _require_known_name(f"tools.{name}.kind", str(table["kind"]), kinds)
        for name, agent in self.agents.items():
            if agent.model not in self.models:
                raise ValueError(f"agents.{name}.model: {self.describe_missing_price(agent.model)}")
            _check_model_limits(name, agent, self.models[agent.model])
            for tool in agent.tools:
                _require_known_name(f"agents.{name}.tools", tool, kinds | self.tools.keys())
        return self

    def describe_missing_price(self, model: str) -> str:
        return (
            f"{model!r} has no price; {suggest_name(model, self.models)} "
            f'(for another model, add [models."{model}"] with usd_per_mtok = {{ input = ..., output = ... }})'
        )

    def select_agents(self, names: Iterable[str]) -> dict[str, AgentConfig]:
        """Return the agents in `names`, or all agents if `names` is empty."""
        for name in names:
            if name not in self.agents:
                raise ConfigError(f"there is no agent {name!r}; {suggest_name(name, self.agents)}")
        return {name: self.agents[name] for name in names} or self.agents


def load_config() -> Config:
    """Load the config file that Settings names, or return the defaults if there is none."""
    config_path = Settings().config_file
    try:
        tables = tomllib.loads(config_path.read_text("utf-8-sig")) if config_path else {}
        _check_variable_syntax(tables)
        for name in tables.keys() & {"agents", "models", "worker"}:
            tables[name] = expand_variables(tables[name], name)
        return Config.model_validate(tables)
    except ValidationError as error:
        raise ConfigError(f"{config_path}: {format_field_errors(error.errors())}") from None
    except UnicodeDecodeError as error:
        raise ConfigError(f"{config_path}: byte {error.start} is not UTF-8; save the file as UTF-8") from None
    except (OSError, tomllib.TOMLDecodeError) as error:
        raise ConfigError(f"{config_path}: {getattr(error, 'strerror', error)}") from None


def get_config_directory() -> Path:
    """The first directory searched for tool modules, and the base of relative paths in the config file."""
    return config_path.parent if (config_path := Settings().config_file) else Path.cwd()


def expand_variables(value: Any, *path: str) -> Any:
    """Expand `${NAME}` and `${NAME:-default}` recursively in `value`, and register secrets for masking."""
    if isinstance(value, dict):
        is_named_table = len(path) == 2
        return {
            key: item if is_named_table and key in _UNEXPANDED_KEYS else expand_variables(item, *path, key)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [expand_variables(item, *path) for item in value]
    if not isinstance(value, str):
        return value

    def read_variable(match: re.Match[str]) -> str:
        name, default = match.groups()
        if (variable_value := os.environ.get(name) or default) is None:
            raise ConfigError(f"{'.'.join(path)}: the environment variable {name} is not set, or is empty")
        if "headers" in path or _SECRET_NAME.search(name) or _SECRET_NAME.search(path[-1]):
            register_secret(variable_value)
            register_secret(re.sub(r"(?i)^(Bearer|Basic|Token) ", "", variable_value.strip()))
        return variable_value

    register_url_passwords(text := _VARIABLE.sub(read_variable, value))
    return text


def _check_variable_syntax(value: Any, *path: str) -> None:
    """Reject any `${` that `expand_variables` would not expand. Messages omit the value, which may contain a secret."""
    if isinstance(value, dict):
        for key, item in value.items():
            if "${" in key:
                raise ConfigError(f"{'.'.join((*path, key))}: variables are expanded in values, not in keys")
            if not (len(path) == 2 and key in _UNEXPANDED_KEYS):
                _check_variable_syntax(item, *path, key)
    elif isinstance(value, list):
        for item in value:
            _check_variable_syntax(item, *path)
    elif isinstance(value, str) and "${" in _VARIABLE.sub(" ", value):
        raise ConfigError(
            f"{'.'.join(path)}: a variable must be ${{NAME}} or ${{NAME:-default}}, with no braces inside it; "
            "for a value that differs by tenant, use `credentials` in the tool's table"
        )


def _check_model_limits(name: str, agent: AgentConfig, model: ModelSpec) -> None:
    if agent.effort and not model.supports_effort(agent.effort):
        advice = f"choose from {', '.join(model.effort_levels)}" if model.effort_levels else "remove effort"
        raise ValueError(f"agents.{name}.effort: {agent.model} does not support effort={agent.effort!r}; {advice}")
    if "max_tokens" in agent.model_fields_set and agent.max_tokens > model.max_output:
        raise ValueError(
            f"agents.{name}.max_tokens: {agent.max_tokens} exceeds max_output={model.max_output} of {agent.model}"
        )


def _require_known_name(key_path: str, name: str, choices: set[str]) -> None:
    if ":" not in name and name not in choices:
        raise ValueError(f"{key_path}: {name!r} is neither module:name nor a known name; {suggest_name(name, choices)}")


def _merge_tables(base: Any, overrides: Any) -> Any:
    if isinstance(base, dict) and isinstance(overrides, dict):
        return base | {key: _merge_tables(base.get(key), value) for key, value in overrides.items()}
    return overrides
