"""Calls that need an approval."""

import pytest

from errands.errors import Conflict
from errands.testing.process import wait_until
from errands.testing.script import Reply, call
from support.sample_replies import build_calls

LARGE_REFUNDS = build_calls("refund", a={"order": "A-1", "amount": 500}, b={"order": "B-2", "amount": 500})


def list_pending_ids(run):
    return [tool_call.tool_use_id for tool_call in run.pending_approvals]


def test_other_calls_run_while_the_run_waits_without_a_slot(deployment, runner):
    run = runner.run_calls(LARGE_REFUNDS[0], call("refund", {"order": "C-3", "amount": 100}, "small"))
    assert (run.state, runner.call_log.list_names()) == ("waiting", ["refund C-3"])
    assert run.pending_approvals[0].model_dump() == {
        "tool_use_id": "a",
        "tool": "refund",
        "input": LARGE_REFUNDS[0]["input"],
    }
    wait_until(lambda: deployment.workers[0].get_metric("errands_slots_used") == 0)


def test_approving_a_call_that_is_not_pending_is_a_conflict(deployment, runner):
    run = runner.run_calls(LARGE_REFUNDS[0], call("refund", {"order": "C-3", "amount": 100}, "small"))
    with pytest.raises(Conflict):
        deployment.client.approve(run, "small")


def test_approved_call_runs_and_the_decision_is_recorded(deployment, runner):
    run = runner.run_calls(LARGE_REFUNDS[0], call("refund", {"order": "C-3", "amount": 100}, "small"))
    deployment.client.approve(run, "a", actor="desk-2", note="Checked.")
    assert runner.wait_for_results(run) == {"a": ("refunded A-1", False), "small": ("refunded C-3", False)}
    assert [name for name, _ in runner.call_log.read_entries()] == ["refund C-3", "refund A-1"]
    [decision] = runner.list_event_steps(run, "approval")
    expected_event = {"type": "approval", "approve": True, "by": "operator", "actor": "desk-2", "note": "Checked."}
    assert (decision.tool_use_id, decision.content) == ("a", expected_event)


def test_approval_rule_that_raises_requires_approval(runner):
    assert list_pending_ids(runner.run_calls(call("refund", {"order": "A-1"}, "no_amount"))) == ["no_amount"]
    assert runner.call_log.list_names() == []


def test_approval_does_not_cover_the_same_call_in_a_later_turn(deployment, model, runner):
    run = runner.run_calls(LARGE_REFUNDS[0])
    model.script = [Reply(call("refund", LARGE_REFUNDS[0]["input"], "repeat"))]
    assert list_pending_ids(deployment.wait_until_settled(deployment.client.approve(run, "a"))) == ["repeat"]
    assert runner.call_log.list_names() == ["refund A-1"]


def test_decisions_apply_to_their_own_calls_across_a_restart(deployment, runner, start_worker):
    worker = start_worker("refunds")
    run = runner.run_calls(*LARGE_REFUNDS, agent="refunds")
    run = deployment.client.deny(run, "a", note="Too late.")
    assert (run.state, list_pending_ids(run)) == ("waiting", ["b"])
    worker.kill()
    deployment.client.approve(run, "b")
    start_worker("refunds")
    denial = "A person denied this call, so it was not run. Too late."
    assert runner.wait_for_results(run) == {"a": (denial, True), "b": ("refunded B-2", False)}
    assert runner.call_log.list_names() == ["refund B-2"]


def test_approval_is_required_if_the_old_or_the_new_config_requires_it(deployment, model, runner, start_worker):
    worker = start_worker("redeployed", RELEASE="old")
    run = runner.run_calls(call("removed", {"amount": 1}, "approved"), agent="redeployed")
    worker.kill()
    names = ["approval_removed", "approval_added", "limit_raised", "removed", "added"]
    unchanged = call("refund", {"order": "A-1", "amount": 5}, "unchanged")
    model.script = ["", Reply(*(call(name, {"amount": 500}, name) for name in names), unchanged), "Done."]
    start_worker("redeployed", RELEASE="new")
    run = deployment.wait_until_settled(deployment.client.approve(run, "approved"))
    assert list_pending_ids(run) == ["approval_removed", "approval_added", "limit_raised"]
    results = runner.get_observations(run)
    assert results.pop("unchanged") == ("refunded A-1", False)
    assert results.keys() == {"approved", "removed", "added"}
    assert all(is_error and content.startswith("There is no tool") for content, is_error in results.values())
