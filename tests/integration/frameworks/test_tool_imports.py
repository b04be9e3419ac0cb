"""Errors in loading a tool module stop the worker at start, with a message that names the cause."""

import pytest

from errands.testing import Reply, call
from support.framework_project import write_config

CONFIG = "[agents.default]"
OPTIONS = {"workers": 0}
TOOLSET_SOURCE = """
from contextlib import asynccontextmanager
from errands import Toolset
from mail_tasks import send_email

class Mail(Toolset):
    @asynccontextmanager
    async def open(self):
        yield [send_email]
"""


def start_failing_worker(deployment, directory, tool_path):
    env = {"ERRANDS_CONFIG": str(write_config(directory, tool_path)), "MAIL_BROKER_URL": deployment.redis.url}
    worker = deployment.start_process("worker", SIGNAL_LOG=str(directory / "signals"), **env)
    assert worker.wait() == 1
    assert worker.read_logs()[-1]["event"] == "cannot start"
    return worker.read_logs()


@pytest.mark.parametrize(
    "tool_path",
    [
        "mail_tasks:send_email",
        "mail_app:send_invoice",
        "mail_tasks:send_reminder",
        "mail_tasks:SendReport",
        "sets:Mail",
    ],
)
def test_celery_task_is_a_config_error(deployment, tmp_path, tool_path):
    (tmp_path / "sets.py").write_text(TOOLSET_SOURCE)

    message = start_failing_worker(deployment, tmp_path, tool_path)[-1]["error"]

    for expected in (tool_path.partition(":")[2], 'kind = "celery"', "task.delay()"):
        assert expected in message


@pytest.mark.parametrize("argument", ["0", "'API_TOKEN is not set'"])
def test_exit_during_import_is_reported_with_the_output(deployment, tmp_path, argument):
    (tmp_path / "script.py").write_text(f"import sys\nprint('loading settings')\nsys.exit({argument})")

    logs = start_failing_worker(deployment, tmp_path, "script:main")

    assert logs[-1]["error"] == f"agents.default.tools: script:main cannot be imported: it called sys.exit({argument})"
    assert "loading settings" in [line.get("text") for line in logs]


def test_module_can_run_an_event_loop_and_configure_structlog_at_import(deploy, scripted_model, tmp_path):
    (tmp_path / "startup.py").write_text(
        "import asyncio, structlog\n"
        "structlog.configure(processors=[structlog.processors.KeyValueRenderer()])\n"
        "GREETING = asyncio.run(asyncio.sleep(0, 'hello'))\n"
        "def greet(): return GREETING\n"
    )
    scripted_model.script = lambda request: request.results[0]["content"] if request.turn else Reply(call("greet"))
    deployment = deploy(write_config(tmp_path, "startup:greet"))

    assert deployment.run("Greet.").answer == "hello"
    assert "call" in [line["event"] for line in deployment.workers[0].read_logs()]
    assert deployment.run_command("check").returncode == deployment.run_command("tools").returncode == 0
