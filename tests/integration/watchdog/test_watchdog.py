"""The event loop watchdog is independent of `lease_seconds`."""

import pytest

from errands.testing import Reply, call

TOOLS_SOURCE = """
import asyncio
import time

async def sleep_async(): await asyncio.sleep(9)
async def block_event_loop(): time.sleep(600)
"""


@pytest.fixture
def start_deployment(deploy, tmp_path):
    def start_deployment(lease_seconds):
        (tmp_path / "watchdog_tools.py").write_text(TOOLS_SOURCE)
        (tmp_path / "errands.toml").write_text(f"""
            agents.default.tools = ["watchdog_tools:sleep_async", "watchdog_tools:block_event_loop"]
            worker = {{ lease_seconds = {lease_seconds}, stuck_seconds = 2 }}
        """)
        return deploy(tmp_path / "errands.toml")

    return start_deployment


def test_responsive_worker_survives_a_renewal_interval_above_stuck_seconds(start_deployment, scripted_model):
    scripted_model.script = [Reply(call("sleep_async")), "Done."]
    deployment = start_deployment(lease_seconds=12)
    assert deployment.run("Wait").state == "succeeded"
    assert deployment.workers[0].poll() is None


def test_blocked_worker_exits_before_its_next_lease_renewal(start_deployment, scripted_model):
    scripted_model.script = [Reply(call("block_event_loop"))]
    deployment = start_deployment(lease_seconds=3600)
    deployment.client.submit("Block")
    [worker] = deployment.workers
    assert worker.wait() == 1
    assert "watchdog_tools.py" in worker.read_logs()[-1]["at"]
