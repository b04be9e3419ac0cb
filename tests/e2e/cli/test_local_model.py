"""The README's first command, end to end on a real model. It downloads 6.4 GB, so it runs only when named."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

TASKS = Path(__file__).parents[3] / "tasks.py"


pytestmark = pytest.mark.timeout(3600)


@pytest.fixture
def run_task(tmp_path):
    env = {name: value for name, value in os.environ.items() if not name.startswith(("ANTHROPIC_", "ERRANDS_"))}
    env["ERRANDS_HOME"] = str(tmp_path)

    def run_script(*arguments):
        command = [sys.executable, TASKS, *arguments]
        return subprocess.run(command, env=env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True)

    return run_script


@pytest.mark.parametrize(
    ("goal", "height", "source"),
    [
        ("How tall is the Burj Khalifa?", "828", "burj-khalifa.md"),
        ("How tall is the Quillmarrow Spire?", "417", "quillmarrow-spire.md"),
    ],
)
def test_example_answers_from_its_documents(run_task, goal, height, source):
    result = run_task("ask", goal, "--json")
    assert result.returncode == 0, result.stdout
    run = json.loads(result.stdout)
    assert height in run["answer"]
    assert source in run_task("errands", "show", run["id"]).stdout


def test_example_becomes_dead_letter_at_max_turns(run_task):
    result = run_task("ask", "How tall is the Burj Khalifa?", "--agent", "hasty", "--json")
    assert result.returncode != 0
    run = json.loads(result.stdout)
    assert (run["state"], run["reason"], run["turns"], run["answer"]) == ("dead", "max_turns", 1, None)
