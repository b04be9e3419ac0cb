"""Backup and restore, with the commands in docs/operations.md."""

import os
import re
import subprocess
import sys
from pathlib import Path

from errands.local.programs import find_program
from errands.testing import Error, Reply, call

CONFIG = Path(__file__).with_name("errands.toml")
OPERATIONS_DOC = (Path(__file__).parents[3] / "docs" / "operations.md").read_text()
BACKUP_COMMANDS, RESTORE_COMMANDS = re.search(r"```sh\n(pg_dump .+?)\n\n(.+?)```", OPERATIONS_DOC, re.DOTALL).groups()


def reply_to_goal(request):
    if request.goal == "invalid":
        return Error(400)
    return "Done." if request.turn or request.goal == "a count" else Reply(call("ship_item", {"item": request.goal}))


def test_restore_repeats_no_side_effect_without_an_operator_redrive(deploy, scripted_model, tmp_path):
    def run_shell(commands):
        path = os.pathsep.join(
            [str(find_program("pg_dump").parent), str(Path(sys.executable).parent), os.environ["PATH"]]
        )
        subprocess.run(["sh", "-ec", commands], env=deployment.env | {"PATH": path}, cwd=tmp_path, check=True)

    scripted_model.script, shipments_file = reply_to_goal, tmp_path / "shipments"
    deployment = deploy(CONFIG, env={"ERRANDS_AUDIT_KEY": "the audit key", "SHIPMENTS": str(shipments_file)})
    succeeded, dead, waiting = map(deployment.run, ["nails", "invalid", "gold"])
    for agent in ("default", "reader"):
        deployment.client.pause(agent)
    queued, read_only_run = deployment.client.submit("screws"), deployment.client.submit("a count", agent="reader")
    run_shell(BACKUP_COMMANDS)
    deployment.client.resume("default")
    deployment.client.wait(queued)

    deployment.api.kill()
    deployment.workers[0].kill()
    deployment.execute_sql("DROP SCHEMA errands CASCADE")
    restore_commands, mark_restored_command = RESTORE_COMMANDS.strip().rsplit("\n", 1)
    run_shell(restore_commands)
    result_without_key = deployment.run_command("restored", ERRANDS_AUDIT_KEY="")
    assert result_without_key.returncode == 1
    assert "do not match ERRANDS_AUDIT_KEY: 2" in result_without_key.stderr
    run_shell(mark_restored_command)

    deployment.start_process("worker")
    deployment.start_api()
    for agent in ("default", "reader"):
        deployment.client.resume(agent)
    assert deployment.client.wait(read_only_run).answer == "Done."
    assert [deployment.client.get(run) for run in (succeeded, dead)] == [succeeded, dead]
    assert [deployment.client.get(run).reason for run in (queued, waiting)] == ["restored", "restored"]

    deployment.client.cancel(queued)
    assert (
        deployment.wait_until_settled(deployment.client.redrive(waiting)).pending_approvals == waiting.pending_approvals
    )
    deployment.client.wait(deployment.client.approve(waiting, waiting.pending_approvals[0].tool_use_id))
    assert shipments_file.read_text().split() == ["nails", "screws", "gold"]
    run_shell("errands verify")
