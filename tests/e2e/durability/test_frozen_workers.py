"""A worker that is suspended beyond its lease blocks no run, and has no effect after it resumes."""

import signal

from errands.testing import Reply
from errands.testing.process import wait_until
from support.cluster import CONFIG, build_call  # noqa: F401
from support.postgres_fault_proxy import PostgresFaultProxy
from support.scripted_runner import ENDLESS_REPLY, GatedReply

OPTIONS = {"workers": 0}


def test_resumed_worker_writes_nothing_and_starts_no_call(deployment, model, runner, cluster):
    frozen_worker = cluster.ensure_single_worker()
    requesting_run = runner.submit(GatedReply(Reply(build_call("send_message", "a"))))
    calling_run = runner.submit(
        Reply(build_call("read_record", "b", gated=True)), Reply(build_call("send_message", "c"))
    )
    sending_run = runner.submit(Reply(build_call("send_message", "d", gated=True)))
    streaming_run = runner.submit(ENDLESS_REPLY)
    runs = requesting_run, calling_run, sending_run, streaming_run
    runner.wait_until_calls_start("b", "d")
    wait_until(lambda: all(map(runner.get_requests, runs)))

    frozen_worker.send_signal(signal.SIGSTOP)
    runner.gate.open()
    replacement_worker = deployment.start_worker()
    assert runner.wait_for_outcomes(*runs) == ["succeeded", "succeeded", "unknown_outcome", "succeeded"]
    trails, request_count = list(map(deployment.client.steps, runs)), len(model.requests)
    frozen_worker.send_signal(signal.SIGCONT)
    wait_until(lambda: frozen_worker.get_metric("errands_slots_used") == 0)

    assert list(map(deployment.client.steps, runs)) == trails
    assert len(model.requests) == request_count
    assert runner.call_log.list_names() == ["a", "b", "b", "c", "d"]

    replacement_worker.kill()
    assert runner.wait_for_outcomes(runner.submit()) == ["succeeded"]


def test_commit_confirmed_after_a_takeover_starts_no_call(deployment, runner, cluster):
    cluster.kill_workers()
    with PostgresFaultProxy(deployment.database_url) as proxy:
        frozen_worker = deployment.start_worker(ERRANDS_DATABASE_URL=proxy.url)
        fault = proxy.inject_fault('"type":"reply"', "slow")
        run = runner.submit(Reply(build_call("read_record", "a"), build_call("send_message", "b")))
        wait_until(fault.triggered.is_set)

        frozen_worker.send_signal(signal.SIGSTOP)
        fault.released.set()
        deployment.start_worker()
        assert runner.wait_for_outcomes(run) == ["succeeded"]
        frozen_worker.send_signal(signal.SIGCONT)
        wait_until(lambda: frozen_worker.get_metric("errands_slots_used") == 0)
        frozen_worker.kill()

    assert runner.call_log.list_names() == ["a", "b"]
