"""A user's Celery app works in a tool as in the user's own process, and has no effect on Errands' app."""

import json
import os
import subprocess
import sys
from urllib.parse import urlsplit

import celery
import pytest
import redis

from errands.local.servers import Redis
from errands.testing.process import wait_until
from support.framework_project import PROJECT_DIRECTORY, run_calls, write_config

TOOL_NAMES = "publish_task", "publish_async", "publish_with_own_app", "wait_for_result", "describe_celery"


@pytest.fixture
def broker_url(tmp_path):
    with Redis(tmp_path / "user-redis") as server:
        yield server.url


@pytest.fixture
def deploy_mail(deploy, tmp_path, broker_url):
    def start_deployment(app_import, **env):
        config_path = write_config(tmp_path / "project", *(f"mail_tools:{name}" for name in TOOL_NAMES))
        # If the wrong app publishes, it uses this database instead of Celery's default address.
        (tmp_path / "project/celeryconfig.py").write_text(f"broker_url = {select_database(broker_url, 9)!r}")
        env |= {"MAIL_APP_IMPORT": app_import, "MAIL_BROKER_URL": broker_url, "SIGNAL_LOG": str(tmp_path / "signals")}
        return deploy(config_path, env=env)

    return start_deployment


def select_database(url, number):
    return f"{url.rpartition('/')[0]}/{number}"


def list_messages(url):
    with redis.Redis.from_url(url) as client:
        return [json.loads(message) for message in client.lrange("celery", 0, -1)]


def inspect_worker(deployment, command):
    with celery.Celery(broker=deployment.redis.url, set_as_current=False) as app, app.connection() as connection:
        [reply] = wait_until(getattr(app.control.inspect(limit=1, connection=connection), command)).values()
        return reply


def run_errands_task(deployment):
    """Have the worker execute a Celery task that arrives through Redis, unlike the task of a run."""
    task_count = inspect_worker(deployment, "stats")["total"].get("errands.work", 0)
    with celery.Celery(broker=deployment.redis.url, set_as_current=False) as app:
        app.send_task("errands.work", ["00000000-0000-0000-0000-000000000000"], queue="errands.default")
    wait_until(lambda: inspect_worker(deployment, "stats")["total"].get("errands.work", 0) > task_count)
    wait_until(lambda: not inspect_worker(deployment, "active"))


@pytest.mark.parametrize("app_import", ["eager", "lazy", "never"])
def test_tasks_reach_the_users_broker_without_a_parent(deploy_mail, scripted_model, broker_url, app_import):
    deployment = deploy_mail(app_import, **({"CELERY_BROKER_URL": broker_url} if app_import == "never" else {}))
    run_errands_task(deployment)
    inputs = [{"method": method} for method in ("shared_task", "send_task")]

    task_ids = run_calls(
        deployment, scripted_model, "publish_task", *[{"method": "shared_task", "concurrent": True}] * 2
    )
    inputs += [{"method": "app_task"}] * (app_import != "never")
    task_ids += run_calls(deployment, scripted_model, "publish_task", *inputs)
    task_ids += run_calls(deployment, scripted_model, "publish_async", *inputs)

    messages = list_messages(broker_url)
    assert sorted(message["headers"]["id"] for message in messages) == sorted(task_ids)
    for message in messages:
        assert message["headers"]["parent_id"] is None
        assert message["headers"]["root_id"] == message["headers"]["id"]
        assert message["properties"]["priority"] == 0
    assert list_messages(deployment.redis.url) == []


def test_concurrent_calls_keep_their_own_current_app(deploy_mail, scripted_model, broker_url):
    urls = [select_database(broker_url, number) for number in (1, 2)]

    inputs = [{"broker_url": url} for url in urls]
    task_ids = run_calls(deploy_mail("eager"), scripted_model, "publish_with_own_app", *inputs)

    assert [[message["headers"]["id"] for message in list_messages(url)] for url in urls] == [[id] for id in task_ids]


def test_tool_waits_for_a_result(deploy_mail, scripted_model, broker_url, tmp_path):
    deployment = deploy_mail("eager")
    command = [sys.executable, "-m", "celery", "-A", "mail_app", "worker", "-P", "solo", "-I", "mail_tasks"]
    env = os.environ | {"MAIL_BROKER_URL": broker_url, "SIGNAL_LOG": os.devnull}

    with subprocess.Popen(command, cwd=PROJECT_DIRECTORY, env=env) as user_worker:
        try:
            assert run_calls(deployment, scripted_model, "wait_for_result") == ["email sent to ada"]
        finally:
            user_worker.kill()


@pytest.mark.parametrize("env", [{}, {"DJANGO_SETTINGS_MODULE": "shop_settings"}], ids=["plain", "django_fixup"])
def test_apps_share_no_tasks_signal_handlers_or_pool_limit(deploy_mail, scripted_model, tmp_path, env):
    deployment = deploy_mail("eager", **env)

    run_calls(deployment, scripted_model, "publish_task", {"method": "shared_task"})
    run_errands_task(deployment)

    state = json.loads(*run_calls(deployment, scripted_model, "describe_celery"))
    assert sorted(state["tasks"]) == ["send_email", "send_invoice", "send_reminder"]
    assert state["pool_limit"] == 37
    assert inspect_worker(deployment, "registered") == ["errands.work"]
    assert (tmp_path / "signals").read_text().split() == ["before_task_publish", "after_task_publish"]


def test_celery_variables_are_visible_to_tools_and_ignored_by_errands(deploy, scripted_model, broker_url, tmp_path):
    config_path = write_config(tmp_path / "project", "mail_tools:describe_celery")
    (tmp_path / "project/celeryconfig.py").write_text("worker_enable_remote_control = False\naccept_content = []")
    url_names = "BROKER_URL", "BROKER_READ_URL", "BROKER_WRITE_URL", "RESULT_BACKEND"
    variables = {f"CELERY_{name}": broker_url for name in url_names}
    variables |= {"CELERY_CONFIG_MODULE": "celeryconfig", "CELERY_LOADER": "default"}
    with redis.Redis.from_url(broker_url) as user_redis:
        connection_count = user_redis.info()["total_connections_received"]
        deployment = deploy(config_path, env=variables | {"MAIL_APP_IMPORT": "never"})

        run_errands_task(deployment)

        environment = json.loads(*run_calls(deployment, scripted_model, "describe_celery"))["environment"]
        password = urlsplit(broker_url).password
        assert environment == {name: value.replace(password, "[secret]") for name, value in variables.items()}
        assert user_redis.info()["total_connections_received"] == connection_count


def test_app_created_in_a_call_does_not_redirect_later_calls(deploy, scripted_model, broker_url, tmp_path):
    (tmp_path / "apps.py").write_text(
        "import os, celery\n"
        "app = celery.Celery('shop', broker=os.environ['MAIL_BROKER_URL'])\n"
        "def create_app(): return celery.Celery('partner', broker=os.environ['MAIL_BROKER_URL']).main\n"
        "def get_app_name(): return celery.current_app.main\n"
    )
    (tmp_path / "errands.toml").write_text('agents.default.tools = ["apps:create_app", "apps:get_app_name"]')
    deployment = deploy(tmp_path / "errands.toml", env={"MAIL_BROKER_URL": broker_url})

    assert run_calls(deployment, scripted_model, "create_app") == ["partner"]
    assert run_calls(deployment, scripted_model, "get_app_name") == ["shop"]
