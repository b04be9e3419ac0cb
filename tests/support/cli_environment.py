"""Helpers that run the `errands` command, in a subprocess or in the test's process."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest

from errands import cli
from errands.local.servers import Postgres, Redis
from errands.testing.process import wait_until


class CommandResult(NamedTuple):
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def run_cli_in_process(monkeypatch, capsys, *arguments, exit_code=0):
    """Faster than a subprocess, because no interpreter starts."""
    monkeypatch.setattr(sys, "argv", ["errands", *arguments])
    with pytest.raises(SystemExit) as raised:
        sys.exit(cli.main())
    result = CommandResult(*capsys.readouterr())
    assert (raised.value.code or 0) == exit_code, result.err
    return result


class CommandProcess(subprocess.Popen):
    def __init__(self, arguments, env, stdin, directory):
        self._stdout_path, self._stderr_path = directory / "out", directory / "err"
        with self._stdout_path.open("wb") as out, self._stderr_path.open("wb") as err:
            command = [sys.executable, "-Pm", "errands", *arguments]
            super().__init__(command, env=env, cwd=directory, stdin=stdin, stdout=out, stderr=err, process_group=0)

    @property
    def out(self):
        return self._stdout_path.read_text()

    @property
    def err(self):
        return self._stderr_path.read_text()

    @property
    def json(self):
        return json.loads(self.out)

    def wait_for_output(self, text):
        wait_until(lambda: self.poll() is not None or text in self.out + self.err, 120)
        assert text in self.out + self.err
        return self

    def wait_for_exit(self, expected_code):
        assert self.wait(120) == expected_code, self.err
        assert "Traceback" not in self.err
        return self


class CliEnvironment:
    """An isolated ERRANDS_HOME with no database, Redis or API URL configured."""

    def __init__(self, directory, config_file, model_url):
        self.directory, self.home = directory, directory / "home"
        self.env = {"ERRANDS_HOME": str(self.home), "ERRANDS_CONFIG": str(config_file), "ANTHROPIC_BASE_URL": model_url}

    def start_command(self, *arguments, stdin=subprocess.DEVNULL, **env):
        """A variable whose value is None is unset."""
        env = {name: str(value) for name, value in (os.environ | self.env | env).items() if value is not None}
        return CommandProcess(arguments, env, stdin, Path(tempfile.mkdtemp(dir=self.directory)))

    def list_processes(self):
        """Return the commands, their workers and cleanup processes, the subprocesses of tools, and the stores."""
        processes = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("ERRANDS_HOME") == str(self.home):
                    processes.append(process)
        for data_directory in self.home.glob("*"):
            processes += Postgres(data_directory / "postgres")._list_processes()
            processes += Redis(data_directory / "redis")._list_processes()
        return processes

    def assert_no_leaked_processes(self):
        """Kill any process that is still running after 30 s, and fail."""
        try:
            wait_until(lambda: not self.list_processes(), 30)
        except TimeoutError:
            leaked_commands = []
            for process in self.list_processes():
                with suppress(psutil.Error):
                    leaked_commands.append(process.cmdline())
                    process.kill()
            raise AssertionError(f"leaked processes: {leaked_commands}") from None
