"""The wheel, built from a copy of the checkout and installed in a clean environment."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import httpx2
import pytest
from uv import find_uv_bin

from errands.testing import Reply, call

ROOT = Path(__file__).parents[3]
PACKAGE_PATHS = {"errands": "errands", **{name: f"errands/{name}" for name in ("api", "migrations", "tools", "worker")}}

pytestmark = pytest.mark.timeout(600)  # With an empty cache, it downloads every dependency.


def run_uv(*arguments):
    subprocess.run([find_uv_bin(), "--quiet", *arguments], check=True)


@pytest.fixture(scope="module")
def source_directory(tmp_path_factory):
    source_directory = tmp_path_factory.mktemp("source")
    for name in PACKAGE_PATHS:
        shutil.copytree(ROOT / name, source_directory / name, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source_directory)
    return source_directory


@pytest.fixture(scope="module")
def wheel(source_directory):
    run_uv("build", "--wheel", "--python", sys.executable, source_directory)
    (wheel,) = source_directory.glob("dist/*.whl")
    return wheel


def test_wheel_contains_every_source_file_under_one_package(source_directory, wheel):
    expected = {
        f"{package}/{file.relative_to(source_directory / name)}"
        for name, package in PACKAGE_PATHS.items()
        for file in (source_directory / name).rglob("*")
        if file.is_file()
    }
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected


def test_installed_wheel_finishes_a_run_and_serves_the_console(wheel, scripted_model, tmp_path):
    run_uv("venv", "--python", sys.executable, tmp_path / "venv")
    run_uv("pip", "install", "--python", tmp_path / "venv", "--constraints", ROOT / "constraints.txt", wheel)
    scripted_model.script = [Reply(call("python", {"code": "print(6 * 7)"})), "It is 42."]
    executable = tmp_path / "venv/bin/errands"
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    env |= {"ERRANDS_HOME": str(tmp_path / "home"), "ANTHROPIC_BASE_URL": scripted_model.url}
    process_options = {"cwd": tmp_path, "env": env, "text": True}

    with subprocess.Popen([executable, "dev", "--port", "0"], stdout=subprocess.PIPE, **process_options) as dev_process:
        try:
            _, url = dev_process.stdout.readline().split()
            run = json.loads(
                subprocess.check_output([executable, "run", "What is 6 times 7?", "--json"], **process_options)
            )
            with httpx2.Client(base_url=url, follow_redirects=True, trust_env=False, timeout=60) as http_client:
                page = http_client.get("/console").raise_for_status()
                stylesheet = http_client.get(re.search(r'href="([^"]+\.css[^"]*)"', page.text)[1]).raise_for_status()
        finally:
            dev_process.terminate()

    assert (run["answer"], scripted_model.requests[-1].results[0]["content"].strip()) == ("It is 42.", "42")
    assert stylesheet.headers["content-type"].startswith("text/css")
    assert dev_process.returncode == 0
