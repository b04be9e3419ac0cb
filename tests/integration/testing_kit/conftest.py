import anthropic
import pytest

from errands.testing import ScriptedModel


@pytest.fixture
def model():
    with ScriptedModel() as model:
        yield model


@pytest.fixture
def client(model):
    with anthropic.Anthropic(api_key="test", base_url=model.url, max_retries=0, timeout=10) as client:
        yield client
