"""The errands.toml that docker-compose.yml mounts."""

from pathlib import Path

import pytest

from errands.config.file import load_config

ROOT = Path(__file__).parents[2]


def test_shipped_config_loads(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("ERRANDS_CONFIG", str(ROOT / "deploy" / "agents" / "errands.toml"))
    assert list(load_config().agents) == ["default"]
