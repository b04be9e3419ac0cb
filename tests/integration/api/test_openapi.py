"""Schemathesis generates requests from the OpenAPI document and validates the responses against it."""

import subprocess
import sys

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"


def test_seeded_fuzzing_finds_no_server_error_or_schema_violation(isolated_deployment, tmp_path):
    # Waits and streams of a cancelled run return immediately.
    cancelled_run = isolated_deployment.client.cancel(isolated_deployment.client.submit("x"))
    (tmp_path / "schemathesis.toml").write_text(f'[parameters]\n"path.run_id" = "{cancelled_run.id}"\n')
    command = [
        sys.executable,
        "-m",
        "schemathesis.cli",
        "run",
        f"{isolated_deployment.url}/openapi.json",
        "--checks",
        CHECKS,
    ]
    command += [
        "--header",
        f"Authorization: Bearer {isolated_deployment.env['ERRANDS_API_KEY']}",
        "--request-timeout",
        "60",
    ]
    command += ["--seed", "1", "--phases", "fuzzing", "--max-examples", "10", "--suppress-health-check", "all"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, env={"NO_PROXY": "127.0.0.1"})
    assert result.returncode == 0, result.stdout + result.stderr
    routes = {
        line["route"]
        for line in isolated_deployment.api.read_logs()
        if line["event"] == "request" and line["status"] < 300
    }
    assert {"/v1/runs/batch", "/v1/runs/{run_id}/steps", "/v1/summary", "/v1/bulk/cancel"} <= routes
