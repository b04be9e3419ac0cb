from pathlib import Path

import pytest

from support.cli_environment import CliEnvironment

collect_ignore = ["test_local_model.py"]  # It downloads a model, so it runs only when named on the command line.


@pytest.fixture(scope="session")
def cli_directory(tmp_path_factory):
    """Shared because initdb is slow. Each test must therefore leave no active run."""
    return tmp_path_factory.mktemp("cli")


@pytest.fixture
def cli(cli_directory, scripted_model):
    """The teardown fails the test if it leaked a process."""
    environment = CliEnvironment(cli_directory, Path(__file__).with_name("errands.toml"), scripted_model.url)
    yield environment
    environment.assert_no_leaked_processes()
