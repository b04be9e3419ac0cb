"""Django's database connections are managed around a call as around a request."""

import pytest

from errands.testing.process import wait_until
from support.framework_project import run_calls, write_config

TOOL_NAMES = (
    "query_sync",
    "query_async",
    "query_in_new_loop",
    "start_background_query",
    "finish_background_query",
    "break_cleanup",
    "list_django_modules",
)
FROM_SHOP_BACKENDS = "FROM pg_stat_activity WHERE application_name = 'shop' AND datname = current_database()"


@pytest.fixture
def deploy_shop(deploy, tmp_path):
    def start_deployment(conn_max_age, *, lazy_import=False):
        tool_paths = [f"shop_tools:{name}" for name in TOOL_NAMES]
        tool_paths += [] if lazy_import else ["shop_eager_tools:count_databases"]
        env = {"DJANGO_SETTINGS_MODULE": "shop_settings", "CONN_MAX_AGE": conn_max_age}
        return deploy(write_config(tmp_path / "project", *tool_paths), env=env)

    return start_deployment


def list_backend_pids(deployment):
    return {pid for (pid,) in deployment.execute_sql(f"SELECT pid {FROM_SHOP_BACKENDS}")}


def query_backend_pids(deployment, model, tool_name, *inputs):
    return set(map(int, run_calls(deployment, model, tool_name, *inputs)))


@pytest.mark.parametrize("tool_name", ["query_sync", "query_async", "query_in_new_loop"])
def test_persistent_connection_is_reused_and_replaced_after_termination(deploy_shop, scripted_model, tool_name):
    deployment = deploy_shop("null")
    original_pids = query_backend_pids(deployment, scripted_model, tool_name)
    # `query_in_new_loop` uses two threads, in either order.
    wait_until(lambda: query_backend_pids(deployment, scripted_model, tool_name) == original_pids, 20)

    deployment.execute_sql(f"SELECT pg_terminate_backend(pid, 30000) {FROM_SHOP_BACKENDS}")

    assert query_backend_pids(deployment, scripted_model, tool_name) != original_pids


@pytest.mark.parametrize("conn_max_age", ["0", "2"])
def test_concurrent_calls_get_separate_connections_that_expire(deploy_shop, scripted_model, conn_max_age):
    deployment = deploy_shop(conn_max_age)

    for tool_name in ("query_sync", "query_async"):
        assert len(query_backend_pids(deployment, scripted_model, tool_name, *[{"concurrent": True}] * 5)) == 5
        wait_until(lambda: not list_backend_pids(deployment), 30)


@pytest.mark.parametrize("tool_name", ["query_sync", "query_async"])
def test_django_is_imported_only_by_tools_and_then_managed(deploy_shop, scripted_model, tool_name):
    deployment = deploy_shop("0", lazy_import=True)
    for _ in range(2):
        assert run_calls(deployment, scripted_model, "list_django_modules") == ["[]"]

    assert query_backend_pids(deployment, scripted_model, tool_name)

    wait_until(lambda: not list_backend_pids(deployment), 30)


def test_background_task_can_query_after_its_call(deploy_shop, scripted_model):
    deployment = deploy_shop("0")
    run_calls(deployment, scripted_model, "start_background_query")

    assert query_backend_pids(deployment, scripted_model, "finish_background_query")

    wait_until(lambda: not list_backend_pids(deployment), 30)


def test_cleanup_error_is_logged_and_does_not_fail_the_call(deploy_shop, scripted_model):
    deployment = deploy_shop("0")

    assert run_calls(deployment, scripted_model, "break_cleanup") == ["finished"]

    wait_until(lambda: any(line.get("alias") == "default" for line in deployment.workers[0].read_logs()))
    assert query_backend_pids(deployment, scripted_model, "query_sync")
