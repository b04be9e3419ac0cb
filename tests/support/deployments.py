"""The setup that deployment fixtures of any scope share."""

from contextlib import contextmanager

from errands.local.servers import Redis
from errands.testing import ScriptedModel
from errands.testing.deployment import Deployment


@contextmanager
def start_deployment(config, postgres, directory, *, keep_requests=True, **options):
    """Yield `(deployment, model)`, with a new Redis server and scripted model. `options` go to `Deployment`."""
    with (
        ScriptedModel(keep=keep_requests) as model,
        Redis(directory / "redis") as redis,
        Deployment(config, model.url, postgres, redis, directory, **options) as deployment,
    ):
        yield deployment, model
