"""Tools that publish tasks. MAIL_APP_IMPORT says when they import the app: `eager`, `lazy` or `never`."""

import importlib
import json
import os
import threading

import celery
import kombu.pools
from mail_tasks import send_email

if os.environ["MAIL_APP_IMPORT"] == "eager":
    importlib.import_module("mail_app")

barrier = threading.Barrier(2)


def publish_task(method: str, concurrent: bool = False) -> str:
    """Publish a task."""
    if concurrent:
        barrier.wait(30)
    if os.environ["MAIL_APP_IMPORT"] == "lazy":
        importlib.import_module("mail_app")
    match method:
        case "shared_task":
            return send_email.delay("ada").id
        case "send_task":
            return celery.current_app.send_task("send_email", ["ada"]).id
        case _:
            return importlib.import_module("mail_app").send_invoice.delay("ada").id


async def publish_async(method: str) -> str:
    """Publish a task from the event loop."""
    return publish_task(method)


def publish_with_own_app(broker_url: str) -> str:
    """Make an app current while another call does the same, then publish a task."""
    celery.Celery(broker=broker_url)
    barrier.wait(30)
    return send_email.delay("ada").id


def wait_for_result() -> str:
    """Publish a task and wait for its result."""
    return send_email.delay("ada").get(timeout=60)


def describe_celery() -> str:
    """Report the Celery state that a tool sees."""
    return json.dumps(
        {
            "tasks": [name for name in celery.current_app.tasks if not name.startswith("celery.")],
            "pool_limit": kombu.pools.get_limit(),
            "environment": {name: value for name, value in os.environ.items() if name.startswith("CELERY_")},
        }
    )
