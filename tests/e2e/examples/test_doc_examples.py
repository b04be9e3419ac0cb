"""The examples in the README and in docs/ run against a deployment."""

import json
import re
import subprocess
import sys

import pytest

from support.doc_blocks import (
    parametrize_blocks,
    write_page_files,
)
from support.external_programs import require_program

CONFIG = "[agents.default]"


@pytest.fixture
def directory(block, tmp_path):
    """A directory with the modules and the first config of the block's page."""
    return write_page_files(block.page, tmp_path)


def run_example(command, deployment, directory):
    result = subprocess.run(command, cwd=directory, env=deployment.env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@parametrize_blocks("python")
def test_python_example_runs(block, directory, deployment, model):
    model.script = lambda request: '{"late_orders": 3}' if "late_orders" in json.dumps(request.body) else "There are 3."
    (file := directory / (block.file_name or "example.py")).write_text(block.code)

    stdout = run_example(
        [sys.executable, *["-m", "pytest"] * file.name.startswith("test_"), file], deployment, directory
    )

    if ".submit(" in block.code:
        assert stdout.rstrip(".\n").endswith("3")


@parametrize_blocks("toml", pattern=r'"\w+:\w+"')
def test_tools_of_a_toml_example_can_be_opened(block, directory, deployment):
    (directory / "errands.toml").write_text(block.code)
    urls = dict.fromkeys(re.findall(r"\$\{(\w+_URL)\}", block.code), deployment.database_url)

    result = deployment.run_command("tools", "--json", ERRANDS_CONFIG=str(directory / "errands.toml"), **urls)

    assert result.returncode == 0, result.stderr
    assert all(json.loads(result.stdout).values())


@parametrize_blocks("sh", pattern="^curl ")
def test_curl_example_returns_an_answer(block, directory, deployment, model):
    require_program("curl")
    run = {"id": ""}
    for line in block.code.splitlines():
        run = json.loads(run_example(["sh", "-c", line.replace("RUN_ID", run["id"])], deployment, directory))

    assert run["answer"] == "Done."
