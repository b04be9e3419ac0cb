"""`errands check` on a deployment."""

from pathlib import Path

from errands.testing import Error, Reply, call

CONFIG = Path(__file__).with_name("errands.toml")


def test_check_sends_each_agents_tools_and_executes_no_call(deployment, model):
    model.script = [Reply(call("ship_item", {"item": "nails"}))]
    result = deployment.run_command("check", SHIPMENTS=str(deployment.directory / "shipments"))
    assert result.returncode == 0, result.stdout + result.stderr
    assert [[tool["name"] for tool in request.body["tools"]] for request in model.requests] == [
        ["get_stock", "ship_item"],
        ["get_stock"],
    ]
    assert not (deployment.directory / "shipments").exists()


def test_check_reports_each_failure_without_passwords(deployment, model):
    model.script = [Error(401, message="invalid x-api-key")]
    invalid_urls = {
        name: deployment.env[name].replace("@", "mistyped@") for name in ("ERRANDS_DATABASE_URL", "ERRANDS_REDIS_URL")
    }
    result = deployment.run_command("check", "--agent", "reader", **invalid_urls)
    failures = [line.removeprefix("FAILED").strip() for line in result.stdout.splitlines() if line.startswith("FAILED")]
    assert (result.returncode, result.stderr) == (1, "")
    assert [line.partition(":")[0] for line in failures] == ["Postgres and its schema", "Redis", "agent reader"]
    assert "invalid x-api-key" in failures[-1]
    assert "mistyped" not in result.stdout
