"""The command line's help and tables."""

import sys

import pytest

from errands import cli
from errands.cli.output import print_table
from support.cli_environment import run_cli_in_process


@pytest.mark.parametrize("command", [name for group in cli._COMMANDS.values() for name in group])
def test_command_is_listed_and_has_help(monkeypatch, capsys, command):
    usage, _, description, *_ = run_cli_in_process(monkeypatch, capsys, command, "--help").out.splitlines()

    assert usage.startswith(f"Usage: errands {command}")
    assert description[0].isupper()
    assert f" {command} " in run_cli_in_process(monkeypatch, capsys, "--help").out


@pytest.mark.parametrize("is_terminal", [False, True])
def test_table_does_not_interpret_markup_or_escape_sequences(monkeypatch, capsys, is_terminal):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)

    print_table(["GOAL"], [["[red]a[/red] [/b] :smile: \x1b[2J\nb"]])

    assert capsys.readouterr().out.splitlines()[1] == "[red]a[/red] [/b] :smile: \\x1b[2J b"


@pytest.mark.parametrize(("name", "value"), [("COLUMNS", "20"), ("TERM", "dumb"), ("FORCE_COLOR", "1")])
def test_piped_table_is_not_wrapped_truncated_or_styled(monkeypatch, capsys, name, value):
    monkeypatch.setenv(name, value)
    run_id, goal = "a" * 36, " ".join(["word"] * 200)

    print_table(["RUN", "GOAL"], [[run_id, goal], ["b", None]])

    assert capsys.readouterr().out == f"{'RUN':36}  GOAL\n{run_id}  {goal}\nb\n"


def test_table_aligns_double_width_characters(capsys):
    print_table(["GOAL", "STATE"], [["日本語", "dead"]])

    assert capsys.readouterr().out == "GOAL    STATE\n日本語  dead\n"
