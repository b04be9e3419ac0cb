"""Fixtures for testing your own agents and tools. In conftest.py: `pytest_plugins = ["errands.testing.plugin"]`."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pytest

from errands.local.servers import Postgres, Redis
from errands.testing.deployment import Deployment
from errands.testing.model import ScriptedModel


@pytest.fixture(scope="session")
def errands_postgres(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Postgres]:
    with Postgres(tmp_path_factory.mktemp("postgres")) as postgres:
        yield postgres


@pytest.fixture
def scripted_model() -> Iterator[ScriptedModel]:
    """A ScriptedModel; assign its `script`. The test fails if it received a request that the real API would reject."""
    with ScriptedModel() as model:
        yield model
    assert not model.refused


@pytest.fixture
def deploy(
    errands_postgres: Postgres, scripted_model: ScriptedModel, tmp_path: Path
) -> Iterator[Callable[..., Deployment]]:
    """`deploy("errands.toml")` starts an API and a worker that send requests to `scripted_model`."""
    with ExitStack() as exit_stack:

        def start_deployment(config: Path | str = "errands.toml", **options: Any) -> Deployment:
            directory = Path(tempfile.mkdtemp(dir=tmp_path))
            redis = exit_stack.enter_context(Redis(directory / "redis"))
            options.setdefault("postgres", errands_postgres)
            return exit_stack.enter_context(
                Deployment(Path(config), scripted_model.url, redis=redis, directory=directory, **options)
            )

        yield start_deployment
