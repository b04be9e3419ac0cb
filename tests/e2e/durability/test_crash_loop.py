"""A run that kills its worker is detected, and the worker's other runs are unaffected."""

from errands.testing import Reply
from errands.testing.process import wait_until
from support.cluster import CONFIG, build_call  # noqa: F401
from support.scripted_runner import GatedReply


def test_only_the_crashing_run_dies_as_a_crash_loop(deployment, runner, cluster):
    cluster.ensure_single_worker()
    requesting_runs = [runner.submit(GatedReply("Done.")) for _ in range(3)]
    wait_until(lambda: all(map(runner.get_requests, requesting_runs)))
    calling_runs = [
        runner.submit(Reply(build_call("read_record", f"other-{n}", gated=True, crash_count=3))) for n in range(3)
    ]
    runner.wait_until_calls_start("other-0", "other-1", "other-2")
    crashing_run = runner.submit(Reply(build_call("kill_worker", "crashing")))

    wait_until(lambda: cluster.restart_exited_worker() or runner.get_state(crashing_run) == "dead", seconds=170)
    runner.gate.open()

    assert runner.wait_for_outcomes(crashing_run) == ["crash_loop"]
    assert runner.call_log.list_names().count("crashing") == 6
    assert set(runner.wait_for_outcomes(*requesting_runs, *calling_runs)) == {"succeeded"}
    assert not any(claim.get("alone") for run in requesting_runs for claim in runner.list_events(run, "claim"))

    deployment.client.redrive(crashing_run)
    assert runner.wait_for_outcomes(crashing_run) == ["succeeded"]
