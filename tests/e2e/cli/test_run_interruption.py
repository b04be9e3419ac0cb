"""`errands run` when it is interrupted, killed, or run concurrently."""

import asyncio
import signal

import pytest

from errands.testing import Reply, call
from errands.testing.process import wait_until


@pytest.fixture
def marker_file(tmp_path):
    return tmp_path / "marker_file"


def test_sigint_cancels_run_and_kills_tool_subprocesses(cli, scripted_model, marker_file):
    scripted_model.script = [Reply(call("wait_for_child", {"marker_file": str(marker_file)}))]
    run = cli.start_command("run", "Wait", "--json").wait_for_output("Action")
    wait_until(marker_file.exists)

    run.send_signal(signal.SIGINT)

    run.wait_for_exit(130)
    assert cli.start_command("show", run.json["id"], "--json").wait_for_exit(0).json["state"] == "cancelled"


def test_shutdown_waits_for_unsafe_call_until_second_sigint(cli, scripted_model, marker_file):
    scripted_model.script = [Reply(call("block_while_file_exists", {"marker_file": str(marker_file)}))]
    run = cli.start_command("run", "Block").wait_for_output("Action")
    wait_until(marker_file.exists)

    run.send_signal(signal.SIGINT)
    run.wait_for_output("Waiting for unsafe calls")
    assert run.poll() is None
    run.send_signal(signal.SIGINT)

    run.wait_for_exit(130)


def test_sigkill_leaks_no_process_and_preserves_run(cli, scripted_model, marker_file):
    scripted_model.script = [Reply(call("wait_for_child", {"marker_file": str(marker_file)}))]
    killed = cli.start_command("run", "Wait").wait_for_output("Action")
    wait_until(marker_file.exists)

    killed.kill()
    killed.wait()
    cli.assert_no_leaked_processes()

    assert "cancelled" in cli.start_command("cancel", killed.err.split("Run ", 1)[1].split()[0]).wait_for_exit(0).out


def test_concurrent_command_survives_exit_of_first(cli, scripted_model):
    released_goals = set()

    async def reply_when_released(request):
        while request.goal not in released_goals:
            await asyncio.sleep(0.02)
        return f"{request.goal} is done"

    scripted_model.script = reply_when_released
    first, second = cli.start_command("run", "One"), cli.start_command("run", "Two")
    wait_until(lambda: {request.goal for request in scripted_model.requests} >= {"One", "Two"}, 120)

    released_goals.add("One")
    assert first.wait_for_exit(0).out == "One is done\n"
    released_goals.add("Two")
    assert second.wait_for_exit(0).out == "Two is done\n"


def test_tool_that_kills_worker_produces_dead_letter(cli, scripted_model):
    scripted_model.script = [Reply(call("kill_worker", id="toolu_crash"))]

    run = cli.start_command("run", "Crash", "--json").wait_for_exit(1)

    assert run.json["reason"] == "unknown_outcome"
    assert "the worker exited unexpectedly" in run.err
    assert "--rerun toolu_crash" in run.err
