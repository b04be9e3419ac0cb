import pytest
from agent_loop_setup import CONFIG, WORKER_OPTIONS

from support.deployments import start_deployment
from support.scripted_runner import ScriptedRunner


@pytest.fixture(scope="session")
def module_deployment(errands_postgres, tmp_path_factory):
    """One deployment for all modules in this directory."""
    directory = tmp_path_factory.mktemp("agent_loop")
    with start_deployment(CONFIG, errands_postgres, directory, keep_requests=False, workers=0) as (deployment, model):
        deployment.start_worker(*WORKER_OPTIONS)
        yield deployment, model


@pytest.fixture(scope="session")
def shared_runner(module_deployment, tmp_path_factory):
    """A runner whose runs may outlive a test."""
    return ScriptedRunner(*module_deployment, tmp_path_factory.mktemp("runner"))


@pytest.fixture
def runner(shared_runner):
    """Fails the test if the model received a request that the real API would reject."""
    yield shared_runner
    shared_runner.gate.close()
    rejected_requests = shared_runner.model.refused.copy()
    shared_runner.model.refused.clear()
    assert not rejected_requests
