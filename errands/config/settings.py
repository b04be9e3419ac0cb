"""The environment variables that Errands reads."""

from hashlib import sha256
from pathlib import Path
from typing import Annotated

import platformdirs
from pydantic import BeforeValidator, Field
from pydantic_settings import BaseSettings, SettingsConfigDict

from errands.errors import ConfigError

# Compose files pass an unset variable as an empty one, so a blank value counts as unset.
Variable = Annotated[str | None, BeforeValidator(lambda value: (value or "").strip() or None)]


class Settings(BaseSettings):
    """Reads the environment when it is created. A local deployment sets the stores' URLs after the process starts."""

    model_config = SettingsConfigDict(case_sensitive=True, frozen=True, hide_input_in_errors=True)

    database_url: Variable = Field(None, alias="ERRANDS_DATABASE_URL", repr=False)
    redis_url: Variable = Field(None, alias="ERRANDS_REDIS_URL", repr=False)
    api_url: Variable = Field(None, alias="ERRANDS_URL")
    api_key: Variable = Field(None, alias="ERRANDS_API_KEY", repr=False)
    config_path: Variable = Field(None, alias="ERRANDS_CONFIG")
    home: Variable = Field(None, alias="ERRANDS_HOME")
    audit_key_list: Variable = Field(None, alias="ERRANDS_AUDIT_KEY", repr=False)
    log_level: Variable = Field(None, alias="ERRANDS_LOG_LEVEL")
    has_parent_socket: bool = Field(False, alias="ERRANDS_PARENT_SOCKET")
    """Set for a local worker, whose stdin is a socket to the command that started it."""
    anthropic_api_key: Variable = Field(None, alias="ANTHROPIC_API_KEY", repr=False)
    anthropic_auth_token: Variable = Field(None, alias="ANTHROPIC_AUTH_TOKEN", repr=False)
    anthropic_base_url: Variable = Field(None, alias="ANTHROPIC_BASE_URL", repr=False)
    anthropic_workspace_id: Variable = Field(None, alias="ANTHROPIC_WORKSPACE_ID")

    @property
    def audit_keys(self) -> list[str]:
        """The first key seals, and any of them verifies."""
        return [key.strip() for key in (self.audit_key_list or "").split(",") if key.strip()]

    @property
    def config_file(self) -> Path | None:
        if self.config_path:
            return Path(self.config_path).resolve()
        return default_file if (default_file := Path("errands.toml").resolve()).exists() else None

    @property
    def data_directory(self) -> Path:
        """Where the local servers of this config file store their data."""
        root = Path(self.home or platformdirs.user_data_dir("errands")).expanduser().resolve()
        return root / (sha256(bytes(self.config_file)).hexdigest()[:12] if self.config_file else "default")

    def require_database_url(self) -> str:
        return _require_store_url("ERRANDS_DATABASE_URL", self.database_url)

    def require_redis_url(self) -> str:
        return _require_store_url("ERRANDS_REDIS_URL", self.redis_url)

    def check_model_access(self) -> None:
        if not (self.anthropic_api_key or self.anthropic_auth_token or self.anthropic_base_url):
            raise ConfigError(
                "there is no model to call. Set ANTHROPIC_API_KEY to use Claude, or ANTHROPIC_BASE_URL to use another "
                "Messages API server. In a checkout, `python3 tasks.py ask GOAL` sets up a small open model"
            )
        for name in ("anthropic_api_key", "anthropic_auth_token", "anthropic_workspace_id"):
            if not ((value := getattr(self, name) or "").isascii() and value.isprintable()):
                raise ConfigError(f"{name.upper()} is sent as an HTTP header, so it must be printable ASCII")
        if not (self.anthropic_base_url or "https://").lower().startswith(("http://", "https://")):
            raise ConfigError("ANTHROPIC_BASE_URL must start with http:// or https://")


def _require_store_url(name: str, url: str | None) -> str:
    if url:
        return url
    raise ConfigError(f"{name} is not set. Set the URLs of both Postgres and Redis, or neither and use `errands dev`")
