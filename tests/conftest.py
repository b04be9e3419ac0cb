import os
import signal
from pathlib import Path

import pytest

lazy from support.deployments import start_deployment
lazy from support.scripted_runner import ScriptedRunner

pytest_plugins = ["errands.testing.plugin"]
pytest.register_assert_rewrite("support.cluster", "support.scripted_runner")

for name in [name for name in os.environ if name.startswith(("ANTHROPIC_", "ERRANDS_", "PG"))]:
    del os.environ[name]
os.environ["PYTHONPATH"] = str(Path(__file__).parent)  # So that tools in worker processes can import shared helpers.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Otherwise every subprocess recompiles its imports.
signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs and their children ignore SIGINT.


@pytest.fixture(scope="module")
def module_deployment(request, errands_postgres, tmp_path_factory):
    """One deployment for a whole module, from its CONFIG (a path, or TOML text) and its OPTIONS, if any."""
    directory, config = tmp_path_factory.mktemp("shared"), request.module.CONFIG
    if isinstance(config, str):
        (directory / "errands.toml").write_text(config)
        config = directory / "errands.toml"
    options = getattr(request.module, "OPTIONS", {})
    with start_deployment(config, errands_postgres, directory, **options) as (deployment, model):
        yield deployment, model


@pytest.fixture
def deployment(module_deployment):
    return module_deployment[0]


@pytest.fixture
def model(module_deployment):
    """The model of `deployment`, with its script, rate limits and recorded requests reset."""
    model = module_deployment[1]
    model.script = model.requests_per_second = model.tokens_per_second = None
    model.requests.clear()
    model.refused.clear()
    yield model
    assert not model.refused


@pytest.fixture
def runner(deployment, model, tmp_path):
    return ScriptedRunner(deployment, model, tmp_path)
