"""Cancellation takes effect in every state of a run."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from errands.errors import Conflict
from errands.testing import Reply
from errands.testing.process import wait_until
from support.cluster import CONFIG, build_call  # noqa: F401
from support.postgres_fault_proxy import PostgresFaultProxy
from support.scripted_runner import ENDLESS_REPLY

OPTIONS = {"workers": 0}


@pytest.fixture(scope="module", autouse=True)
def proxy(module_deployment):
    deployment, _ = module_deployment
    with PostgresFaultProxy(deployment.database_url) as proxy:
        deployment.start_worker("--concurrency", "1", ERRANDS_DATABASE_URL=proxy.url)
        yield proxy


def cancel_and_unblock(runner, run, unblock):
    """The API delays its response while the run is running, so the cancel request is sent from a thread."""
    with ThreadPoolExecutor() as executor:
        executor.submit(runner.client.cancel, run, note="no longer needed")
        wait_until(
            lambda: runner.deployment.execute_sql(
                "SELECT id FROM errands.runs WHERE id = :id AND cancel IS NOT NULL", id=run.id
            )
        )
        unblock()
    assert runner.wait_for_outcomes(run) == ["cancelled"]
    assert [(event["by"], event["note"]) for event in runner.list_events(run, "cancel")] == [
        ("operator", "no longer needed")
    ]


def test_cancelled_queued_run_never_starts(deployment, runner):
    blocking_run = runner.submit(Reply(build_call("read_record", "a", gated=True)))
    runner.wait_until_calls_start("a")
    run, later_run = runner.submit(), runner.submit()

    assert deployment.client.cancel(run).state == "cancelled"
    runner.gate.open()

    assert runner.wait_for_outcomes(blocking_run, later_run, run) == ["succeeded", "succeeded", "cancelled"]
    assert not runner.get_requests(run)


def test_cancel_between_claim_and_first_request_starts_no_call(runner, proxy):
    fault = proxy.inject_fault('"type":"claim"', "slow")
    run = runner.submit(Reply(build_call("read_record", "a"), build_call("send_message", "b")))
    wait_until(fault.triggered.is_set)

    cancel_and_unblock(runner, run, fault.released.set)

    assert runner.call_log.list_names() == []


def test_cancel_interrupts_a_streaming_reply(deployment, runner):
    run = runner.submit(ENDLESS_REPLY)
    wait_until(lambda: runner.get_requests(run))

    deployment.client.cancel(run)

    assert runner.wait_for_outcomes(run, runner.submit()) == ["cancelled", "succeeded"]
    assert len(runner.get_requests(run)) == 1


def test_cancel_before_an_unsafe_call_starts_prevents_it(runner, proxy):
    fault = proxy.inject_fault('"type":"reply"', "slow")
    run = runner.submit(Reply(build_call("send_message", "a")))
    wait_until(fault.triggered.is_set)

    cancel_and_unblock(runner, run, fault.released.set)

    assert runner.call_log.list_names() == []


def test_cancel_abandons_an_idempotent_call(deployment, runner):
    run = runner.submit(Reply(build_call("read_record", "a", gated=True)))
    runner.wait_until_calls_start("a")

    deployment.client.cancel(run)

    assert runner.wait_for_outcomes(run) == ["cancelled"]
    assert runner.list_observed_contents(run) == []


@pytest.mark.parametrize(
    ("calls", "limits", "observations"),
    [
        pytest.param([build_call("send_message", "a", gated=True)], {}, ["sent a"], id="before next turn"),
        pytest.param(
            [build_call("send_message", "a", gated=True), build_call("send_with_approval", "b")],
            {},
            ["sent a"],
            id="before approval",
        ),
        pytest.param([build_call("send_message", "a", gated=True)], {"max_turns": 1}, ["sent a"], id="before limit"),
        pytest.param([build_call("send_unconfirmed", "a", gated=True)], {}, [], id="before unknown outcome"),
    ],
)
def test_cancel_waits_for_an_unsafe_call_and_records_it(runner, calls, limits, observations):
    run = runner.submit(Reply(*calls), limits=limits)
    runner.wait_until_calls_start("a")

    cancel_and_unblock(runner, run, runner.gate.open)

    assert runner.list_observed_contents(run) == observations
    assert len(runner.list_events(run, "unknown")) == 1 - len(observations)
    assert (runner.call_log.list_names(), len(runner.get_requests(run))) == (["a"], 1)


def test_cancel_of_a_waiting_run_clears_its_pending_approvals(deployment, runner):
    run = runner.submit(Reply(build_call("send_with_approval", "a")))
    assert runner.wait_for_outcomes(run) == ["waiting"]

    cancelled = deployment.client.cancel(run)

    assert (cancelled.state, cancelled.pending_approvals) == ("cancelled", [])


def test_cancellation_is_final(deployment, runner):
    run = runner.submit(Reply(build_call("send_with_approval", "a")))
    runner.wait_for_outcomes(run)
    cancelled = deployment.client.cancel(run)

    with pytest.raises(Conflict):
        deployment.client.approve(run, "a")
    with pytest.raises(Conflict):
        deployment.client.redrive(run)
    assert deployment.client.cancel(run) == cancelled
    assert runner.call_log.list_names() == []
