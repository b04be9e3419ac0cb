"""The built-in toolsets, called through a worker."""

import pytest

from errands.testing.script import call

RUN_OPTIONS = {"agent": "built_in", "tenant": "t1"}


@pytest.mark.parametrize(
    ("name", "input", "content"),
    [
        ("python", {"code": "print('hi'); 6 * 7"}, "hi\n42"),
        ("handbook", {"query": "returning a parcel"}, "A parcel may be returned within 30 days."),
        ("orders", {"query": "SELECT * FROM orders WHERE id = 'A-1'"}, "id,total\nA-1,40\n(1 row)"),
        ("shop", {"path": "/orders/1"}, "HTTP 200 OK\n\nGET /t1/orders/1 with Bearer [secret]"),
    ],
)
def test_built_in_tool_returns_its_result(runner, name, input, content):
    actual_content, is_error = runner.call_tool(name, input, **RUN_OPTIONS)
    assert actual_content.endswith(content) and not is_error


@pytest.mark.parametrize(
    ("name", "input", "expected_message"),
    [
        ("python", {"code": "1 / 0"}, "ZeroDivisionError"),
        ("orders", {"query": "DELETE FROM orders"}, "readonly"),
        ("shop", {"path": "/../t2/orders/1"}, "outside this tool's base URL"),
        ("shop_write", {"method": "DELETE", "path": "/orders/1"}, "Invalid input: method"),
        ("mcp_fail", {}, "no such order"),
        ("mcp_env", {}, "There is no tool 'mcp_env'"),
    ],
)
def test_rejected_call_is_an_error_observation(runner, name, input, expected_message):
    actual_content, is_error = runner.call_tool(name, input, **RUN_OPTIONS)
    assert is_error and expected_message in actual_content


def test_built_in_and_mcp_tools_can_need_an_approval(deployment, runner):
    count_query = {"query": "SELECT count(*) AS n FROM orders WHERE id = 'B-2'"}
    insert = call("orders_write", {"query": "INSERT INTO orders VALUES ('B-2', 5)"}, "sql")
    run = runner.run_calls(insert, call("mcp_a_b", {}, "mcp"), call("orders", count_query, "before"), **RUN_OPTIONS)
    assert [tool_call.tool for tool_call in run.pending_approvals] == ["orders_write", "mcp_a_b"]
    for id in ("sql", "mcp"):
        deployment.client.approve(run, id)
    assert runner.wait_for_results(run) == {
        "sql": ("Done. Rows changed: 1", False),
        "mcp": ("a_b", False),
        "before": ("n\n0\n(1 row)", False),
    }
    assert runner.call_tool("orders", count_query, **RUN_OPTIONS) == ("n\n1\n(1 row)", False)


def test_lost_response_to_a_read_is_retried(runner):
    run = runner.submit_calls(call("shop", {"path": "/lost-read"}, "only"), **RUN_OPTIONS)
    assert runner.wait_for_results(run) == {"only": ("HTTP 200 OK\n\nGET /t1/lost-read with Bearer [secret]", False)}
    assert len(runner.list_event_steps(run, "tool_retry")) == 1


def test_lost_response_to_a_write_is_unknown_and_a_rerun_reuses_the_key(deployment, runner, shop_server):
    def list_idempotency_keys():
        return [
            headers["Idempotency-Key"] for path, headers in shop_server.received_requests if path == "/t1/lost-write"
        ]

    run = runner.run_calls(
        call("shop_write", {"method": "POST", "path": "/lost-write", "body": {}}, "only"), **RUN_OPTIONS
    )
    assert run.reason == "unknown_outcome"
    [key] = list_idempotency_keys()
    assert not runner.wait_for_results(deployment.client.redrive(run, resolve={"only": "rerun"}))["only"][1]
    assert key and list_idempotency_keys() == [key, key]


def test_mcp_images_and_text_reach_the_model_within_the_size_limit(runner):
    (image, *texts), is_error = runner.call_tool("mcp_mixed", **RUN_OPTIONS)
    assert (image["source"]["media_type"], texts[-1]["text"], is_error) == ("image/png", '{"n":1}', False)
    assert sum(len(block["text"]) for block in texts) <= 100_000


def test_mcp_server_crash_is_an_unknown_outcome_and_the_server_restarts(runner):
    old_pid, _ = runner.call_tool("mcp_pid", **RUN_OPTIONS)
    assert runner.run_calls(call("mcp_die"), **RUN_OPTIONS).reason == "unknown_outcome"
    new_pid, _ = runner.call_tool("mcp_pid", **RUN_OPTIONS)
    assert int(new_pid) != int(old_pid)


def test_credentials_are_masked_in_the_observation(deployment, runner, shop_server, tmp_path):
    (tmp_path / "shop_auth.py").write_text("def get_token(call): return {'token': f'canary-{call.tenant}'}")
    (config := tmp_path / "errands.toml").write_text(f"""
        [agents.plain]
        tools = ["shop"]

        [tools.shop]
        kind = "http"
        base_url = "http://127.0.0.1:{shop_server.server_port}/{{token}}"
        headers = {{ Authorization = "Bearer {{token}}" }}
        credentials = "shop_auth:get_token"
    """)
    worker = deployment.start_worker("--agent=plain", ERRANDS_CONFIG=str(config))
    try:
        result = runner.call_tool("shop", {"path": "/orders"}, agent="plain", tenant="t2")
    finally:
        worker.kill()
    assert result == ("HTTP 200 OK\n\nGET /[secret]/orders with Bearer [secret]", False)
    assert shop_server.received_requests[-1][1]["Authorization"] == "Bearer canary-t2"
