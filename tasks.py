"""Usage: python3 tasks.py TASK [ARGUMENTS]

  ask GOAL [...]    run a goal on the example in examples/towers; other arguments go to `errands run`
  errands [...]     the errands command, on the same example and its data
  test [...]        the tests; arguments go to pytest
  lint              ruff, mypy and import-linter
  bench NAME [...]  the benchmark in benchmarks/NAME.py

Needs only Python 3.15 or later. Each task first installs what it needs into .venv."""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NoReturn

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"
EXAMPLE_CONFIG = ROOT / "examples" / "towers" / "errands.toml"
# Programs that tests run, with their conda-forge packages. The tests install Postgres and Redis as the product does.
TEST_PROGRAMS = {"curl": "curl", "docker-compose": "docker-compose>=5", "npm": "nodejs>=26"}
INSTALL_TIMEOUT_SECONDS = 300


def run_command(*command: str | Path, timeout: float | None = None) -> None:
    # Stdout is reserved for the task's result, which may be piped.
    subprocess.run(command, cwd=ROOT, stdout=sys.stderr, check=True, timeout=timeout)


def exec_command(*command: str | Path) -> NoReturn:
    """Replace this process, so that `command` receives signals directly and sets the exit code."""
    os.execvp(command[0], command)


def prepare_venv(*groups: str) -> None:
    """Install the project and the dependency `groups` into .venv, and prepend it to PATH."""
    os.environ["PATH"] = os.pathsep.join([str(PYTHON.parent), *os.get_exec_path()])
    constraints_file = ROOT / "constraints.txt"
    dependency_specs = b"".join(
        path.read_bytes() for path in (ROOT / "pyproject.toml", constraints_file) if path.exists()
    )
    digest = hashlib.sha256(dependency_specs).hexdigest()
    marker_files = [VENV / f"{name}.installed" for name in ("errands", *groups)]
    if all(marker_file.exists() and marker_file.read_text() == digest for marker_file in marker_files):
        return
    print(f"Installing {', '.join(marker_file.stem for marker_file in marker_files)} into {VENV}", file=sys.stderr)
    if not (VENV / "bin" / "pip").exists():
        run_command(sys.executable, "-m", "venv", VENV)
    pip_install = (PYTHON, "-m", "pip", "install", "-qq", "--disable-pip-version-check")
    run_command(*pip_install, "pip>=25.1")  # The first version that supports --group.
    constraints = ["-c", constraints_file.name] if constraints_file.exists() else []
    run_command(*pip_install, "-e", ".", *constraints, *(f"--group={group}" for group in groups))
    for marker_file in marker_files:
        marker_file.write_text(digest)


def install_test_programs() -> None:
    """Install the missing TEST_PROGRAMS into .venv and add them to PATH. A failure only causes tests to be skipped."""
    for program, spec in TEST_PROGRAMS.items():
        # A docker-compose on PATH may be version 1, which cannot parse docker-compose.yml.
        if program != "docker-compose" and shutil.which(program):
            continue
        prefix = VENV / "programs" / program
        marker_file = prefix / ".installed"
        if not marker_file.exists():
            print(f"Installing {spec} from conda-forge into {prefix}", file=sys.stderr)
            shutil.rmtree(prefix, ignore_errors=True)
            try:
                run_command(PYTHON, "-m", "errands.local.install", spec, prefix, timeout=INSTALL_TIMEOUT_SECONDS)
            except subprocess.SubprocessError:
                print(f"Could not install {spec}. Continuing without it.", file=sys.stderr)
                continue
            marker_file.touch()
        os.environ["PATH"] = os.pathsep.join([str(prefix / "bin"), *os.get_exec_path()])


def check_installed_layout() -> None:
    """Run mypy and import-linter on a copy in which `api/` and the others are subpackages, as they are installed."""
    with tempfile.TemporaryDirectory() as directory:
        shutil.copytree(ROOT / "errands", package := Path(directory, "errands"))
        for name in ("api", "migrations", "tools", "worker"):
            shutil.copytree(ROOT / name, package / name)
        config_file = ROOT / "pyproject.toml"
        mypy = "mypy", "--config-file", config_file, "--cache-dir", ROOT / ".mypy_cache", "errands"
        subprocess.run(mypy, cwd=directory, check=True)
        subprocess.run(["lint-imports", config_file, "--no-cache"], cwd=directory, check=True)


def run_example_goal(arguments: list[str]) -> NoReturn:
    os.environ["ERRANDS_CONFIG"] = str(EXAMPLE_CONFIG)
    if os.environ.get("ANTHROPIC_API_KEY") or os.environ.get("ANTHROPIC_BASE_URL"):
        prepare_venv()
        exec_command("errands", "run", *arguments)
    prepare_venv("local-model")
    os.environ["TOWERS_MODEL"] = "smollm3-3b"
    exec_command(PYTHON, ROOT / "examples" / "local_model", "errands", "run", *arguments)


def main() -> None:
    match sys.argv[1:]:
        case ["ask", goal, *arguments]:
            run_example_goal([goal, *arguments])
        case ["errands", *arguments]:
            prepare_venv()
            os.environ.setdefault("ERRANDS_CONFIG", str(EXAMPLE_CONFIG))
            exec_command("errands", *arguments)
        case ["test", *arguments]:
            prepare_venv("dev")
            install_test_programs()
            os.chdir(ROOT)
            exec_command("pytest", *arguments)
        case ["lint"]:
            prepare_venv("dev")
            run_command("ruff", "check")
            run_command("ruff", "format", "--check")
            check_installed_layout()
        case ["bench", name, *arguments]:
            prepare_venv("dev", "peers")
            os.chdir(ROOT)
            exec_command(PYTHON, "-m", f"benchmarks.{name}", *arguments)
        case ["-h" | "--help"]:
            print(__doc__)
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    if sys.version_info < (3, 15):  # noqa: UP036 - nothing has checked the version yet
        sys.exit("Errands needs Python 3.15 or later.")
    try:
        main()
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)
    except KeyboardInterrupt:
        sys.exit(130)
