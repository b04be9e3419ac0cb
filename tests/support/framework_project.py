"""Helpers for tests that run a user's Celery or Django code as tools."""

import shutil
from pathlib import Path

from errands.testing import Reply, call
from support.trail_queries import list_observations

PROJECT_DIRECTORY = Path(__file__).parents[1] / "integration" / "frameworks" / "project"


def write_config(directory, *tool_paths):
    """Copy the sample project to `directory`, with a config whose default agent has the tools in `tool_paths`."""
    shutil.copytree(PROJECT_DIRECTORY, directory, dirs_exist_ok=True)
    config_path = directory / "errands.toml"
    config_path.write_text(f"[agents.default]\ntools = {list(tool_paths)}\n")
    return config_path


def run_calls(deployment, model, tool_name, *inputs):
    """Call the tool once per input, concurrently, and return the observations in the order of `inputs`."""
    calls = [call(tool_name, input, f"call-{index:03}") for index, input in enumerate(inputs or [{}])]
    model.script = [Reply(*calls), "Done."]
    run = deployment.run("Make the calls.")
    assert run.state == "succeeded", run.detail
    observations = list_observations(deployment, run)
    return [step.content for step in sorted(observations, key=lambda step: step.tool_use_id)]
