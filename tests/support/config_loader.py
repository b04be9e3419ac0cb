"""Loads TOML text as errands.toml. A test module imports `create_toml_loader` to get the fixture `load_toml`."""

import json
import sys
from collections.abc import Callable
from pathlib import Path

import pytest

from errands.config.file import Config, load_config
from errands.observability import secrets

TOOL_MODULE = """
import asyncio
from contextlib import asynccontextmanager
from errands import ConfigError, Toolset

LIMIT = 1

def refund(order: str): ...
def python(code: str): ...

class Unopened(Toolset): ...

class Slow(Toolset):
    @asynccontextmanager
    async def open(self):
        await asyncio.sleep(0.05)
        raise ConfigError("the account is invalid")
        yield
"""


@pytest.fixture(name="load_toml")
def create_toml_loader(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Callable[[str | bytes], Config]:
    monkeypatch.setenv("ERRANDS_CONFIG", str(tmp_path / "errands.toml"))
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(secrets, "_secrets", [])
    (tmp_path / "config_tools.py").write_text(TOOL_MODULE)

    def load_toml(text: str | bytes) -> Config:
        (tmp_path / "errands.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config()

    return load_toml


def build_agent_toml(*tools: str, table: str = "") -> str:
    return f"agents.a.tools = {json.dumps(tools)}\n" + (f"tools.t = {{ {table} }}" if table else "")
