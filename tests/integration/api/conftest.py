import uuid

import pytest

from errands.local.servers import Redis
from errands.testing import ScriptedModel
from errands.testing.deployment import Deployment
from support.api_helpers import API_CONFIG, VerifyingReceiver, create_http_client, reply_to_goal


@pytest.fixture(scope="session")
def receiver():
    with VerifyingReceiver() as receiver:
        yield receiver


@pytest.fixture(scope="session")
def deployment(errands_postgres, receiver, tmp_path_factory):
    """Shared by the tests that do not stop its processes. The `tenant` fixture isolates their runs."""
    directory = tmp_path_factory.mktemp("api")
    with (
        ScriptedModel(reply_to_goal, keep=False) as model,
        Redis(directory / "redis") as redis,
        Deployment(
            API_CONFIG, model.url, errands_postgres, redis, directory, workers=0, env=receiver.env
        ) as deployment,
    ):
        deployment.start_worker("--agent", "default")
        yield deployment
    assert not model.refused


@pytest.fixture(scope="session")
def api(deployment):
    with create_http_client(deployment) as api:
        yield api


@pytest.fixture
def tenant():
    return f"tenant-{uuid.uuid4().hex[:8]}"


@pytest.fixture
def isolated_deployment(deploy, scripted_model, receiver):
    """A deployment without workers, whose processes the test may stop."""
    scripted_model.script = reply_to_goal
    return deploy(API_CONFIG, workers=0, env=receiver.env)
