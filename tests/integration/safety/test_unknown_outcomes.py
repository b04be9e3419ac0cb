"""A possible side effect stays visible until an operator resolves it, and a stale operator action has no effect."""

import json
import uuid
from pathlib import Path

import pytest

from errands import Client
from errands.errors import Conflict, Forbidden, Invalid
from errands.store.retention import delete_expired_runs
from errands.testing import Reply, call
from errands.testing.deployment import run_with_database
from errands.testing.process import wait_until
from support.trail_queries import list_events, list_observations

CONFIG = Path(__file__).with_name("errands.toml")
RESOLUTION = {"payment": {"result": "It was charged."}}


@pytest.fixture
def submit_charge(deployment, model, runner):
    def submit_charge(failure, **options):
        model.script = [Reply(call("charge", {"failure": failure}, "payment")), "Done."]
        return deployment.client.submit("Pay.", metadata=runner.metadata, tenant=uuid.uuid4().hex, **options)

    return submit_charge


def count_unknown_calls(deployment):
    return deployment.api.get_metric("errands_unknown_calls", agent="default")


def get_unknown_ids(run):
    return [call.tool_use_id for call in run.unknown_calls]


def test_wrapped_socket_timeout_is_an_unknown_outcome(deployment, model, submit_charge, runner):
    run = deployment.wait_until_settled(submit_charge("read timeout"))
    assert (run.reason, get_unknown_ids(run)) == ("unknown_outcome", ["payment"])
    assert len(model.requests) == len(runner.call_log.list_keys()) == 1


@pytest.mark.parametrize(
    ("tool_name", "failure", "keeps_key"),
    [
        ("charge", "bug", True),
        ("charge", "refused", True),
        ("charge", "declined", False),
        ("charge_with_key", "read timeout", True),
        ("charge_with_key", "hang", True),
    ],
)
def test_identical_call_keeps_its_key_until_it_succeeds(deployment, model, runner, tool_name, failure, keeps_key):
    def script(request):
        if request.turn == 2:
            runner.gate.open()
        inputs = [{"failure": failure, "cents": 1}, {"failure": failure, "cents": 2}]
        inputs += [{"cents": 1, "failure": failure}] * 2
        return Reply(call(tool_name, inputs[request.turn])) if request.turn < 4 else "Done."

    model.script = script
    run = deployment.run("Pay.", metadata=runner.metadata, limits={"max_turns": 2})
    assert deployment.wait_until_settled(deployment.client.redrive(run, limits={"max_turns": 9})).state == "succeeded"
    failed_key, other_input_key, repeated_key, key_after_success = runner.call_log.list_keys()
    assert (repeated_key == failed_key) == keeps_key
    assert len({failed_key, other_input_key, key_after_success}) == 3 and key_after_success != repeated_key


def test_only_one_of_two_identical_parallel_calls_inherits_a_key(deployment, model, runner):
    charge = call("charge", {"failure": "bug"})
    model.script = [Reply(charge), Reply(charge, charge), "Done."]
    deployment.run("Pay.", metadata=runner.metadata)
    first_key, *later_keys = runner.call_log.list_keys()
    assert sorted(key == first_key for key in later_keys) == [False, True]


@pytest.mark.parametrize("is_cancelled_before_kill", [True, False])
def test_cancel_after_a_killed_worker_keeps_the_unknown_call_visible(
    deployment, submit_charge, runner, is_cancelled_before_kill
):
    count_before = count_unknown_calls(deployment)
    run = submit_charge("hang")
    wait_until(lambda: runner.call_log.list_keys())
    if is_cancelled_before_kill:
        deployment.client.cancel(run)
    deployment.client.pause("default")  # So that the run stays queued after its takeover.
    deployment.workers[-1].kill()
    deployment.start_worker()
    wait_until(lambda: deployment.client.get(run).state != "running")
    run = deployment.client.cancel(run)
    deployment.client.resume("default")

    assert (run.state, get_unknown_ids(run)) == ("cancelled", ["payment"])
    assert count_unknown_calls(deployment) == count_before + 1
    assert [listed_run.id for listed_run in deployment.client.runs(has_unknown_calls=True, tenant=run.tenant)] == [
        run.id
    ]
    assert list(deployment.client.runs(has_unknown_calls=False, tenant=run.tenant)) == []

    run = deployment.client.resolve_calls(run, RESOLUTION, expected_seq=run.seq, actor="on-call")
    assert (run.state, run.unknown_calls, count_unknown_calls(deployment)) == ("cancelled", [], count_before)
    assert list_events(deployment, run, "resolve")[0]["actor"] == "on-call"
    assert [step.content for step in list_observations(deployment, run)] == ["It was charged."]
    assert deployment.run_command("verify", run.id).returncode == 0


@pytest.mark.parametrize(
    ("role", "is_bulk", "expected_ids"),
    [
        ("service", False, ["payment"]),
        ("service", True, ["payment"]),
        ("operator", True, ["payment"]),
        ("operator", False, []),
    ],
)
def test_only_an_operator_cancel_of_a_single_dead_letter_dismisses_its_calls(
    deployment, submit_charge, role, is_bulk, expected_ids
):
    run = deployment.wait_until_settled(submit_charge("unknown"))
    with Client(deployment.url, deployment.create_key(role)) as client:
        client.cancel_all({"tenant": run.tenant}) if is_bulk else client.cancel(run)
    run = deployment.client.cancel(run)  # A second cancel is not a resolution.
    assert (run.state, get_unknown_ids(run)) == ("cancelled", expected_ids)
    assert list_events(deployment, run, "cancel")[0].get("dismissed_calls") == (None if expected_ids else ["payment"])


def test_redaction_and_retention_wait_until_unknown_calls_are_resolved(deployment, submit_charge):
    run = deployment.wait_until_settled(submit_charge("unknown"))
    deployment.client.cancel_all({"tenant": run.tenant})
    with pytest.raises(Conflict, match="resolve them first"):
        deployment.client.redact(run)
    run_with_database(deployment.database_url, lambda database: delete_expired_runs(database, 1e-9))
    deployment.client.resolve_calls(run, RESOLUTION)
    assert deployment.client.redact(run).redacted
    run_with_database(deployment.database_url, lambda database: delete_expired_runs(database, 1e-9))
    assert list(deployment.client.runs(tenant=run.tenant)) == []


def test_resolve_requires_the_operator_role(deployment, submit_charge):
    run = deployment.wait_until_settled(submit_charge("unknown"))
    with Client(deployment.url, deployment.create_key("service")) as service, pytest.raises(Forbidden):
        service.resolve_calls(run, RESOLUTION)


def test_resolve_requires_a_result_for_an_unknown_call(deployment, submit_charge):
    run = deployment.wait_until_settled(submit_charge("unknown"))
    for resolutions in ({}, {"payment": "rerun"}, {"another": {"result": "x"}}):
        with pytest.raises(Invalid, match="resolve"):
            deployment.client.resolve_calls(run, resolutions)


def test_resolved_run_stays_dead_until_a_later_bulk_redrive(deployment, submit_charge):
    run = deployment.wait_until_settled(submit_charge("unknown"))
    preview = deployment.client.redrive_all({"tenant": run.tenant}, dry_run=True)
    assert deployment.client.resolve_calls(run, RESOLUTION).state == "dead"
    assert preview.count == deployment.client.redrive_all({"tenant": run.tenant}, as_of=preview.as_of).count == 0
    with pytest.raises(Conflict, match="no unknown calls"):
        deployment.client.resolve_calls(run, RESOLUTION)
    assert deployment.client.redrive_all({"tenant": run.tenant}).count == 1
    assert deployment.wait_until_settled(run).answer == "Done."


def test_commands_show_and_resolve_an_unknown_call_of_a_cancelled_run(deployment, submit_charge):
    run = deployment.wait_until_settled(submit_charge("unknown"))
    assert f"--rerun payment --expected-seq {run.seq}" in deployment.run_command("show", run.id).stdout
    deployment.client.cancel_all({"tenant": run.tenant})
    assert "errands list --has-unknown-calls" in deployment.run_command("status").stdout
    assert run.id in deployment.run_command("list", "--has-unknown-calls").stdout
    assert f"errands resolve {run.id} --result payment=TEXT" in deployment.run_command("resolve", run.id).stderr
    assert (
        deployment.run_command("resolve", run.id, "--error", "payment=No", "--expected-seq", str(run.seq)).returncode
        == 1
    )
    assert (
        json.loads(deployment.run_command("resolve", run.id, "--error", "payment=No", "--json").stdout)["unknown_calls"]
        == []
    )
    assert [(step.content, step.is_error) for step in list_observations(deployment, run)] == [("No", True)]


def test_verify_detects_an_unknown_call_removed_from_the_row(deployment, submit_charge):
    run = deployment.wait_until_settled(submit_charge("unknown"))
    deployment.execute_sql("UPDATE errands.runs SET pending = '{}' WHERE id = :id", id=run.id)
    assert "contradicts its trail in pending" in deployment.run_command("verify", run.id).stdout


def test_unknown_call_takes_precedence_over_a_limit(deployment, model, runner):
    model.script = [Reply(call("charge_with_key", {"failure": "hang"}), call("charge", {"failure": "unknown"}, "pay"))]
    run = deployment.run("Pay.", metadata=runner.metadata, limits={"max_seconds": 0.9})
    assert (run.reason, get_unknown_ids(run)) == ("unknown_outcome", ["pay"])


def test_stale_expected_seq_is_a_conflict_that_names_the_actor_and_action(deployment, submit_charge, runner):
    stale_run = deployment.wait_until_settled(submit_charge("unknown"))
    rerun = {"resolve": {"payment": "rerun"}, "expected_seq": stale_run.seq}
    current_run = deployment.wait_until_settled(deployment.client.redrive(stale_run, **rerun, actor="first shift"))
    for send_stale_action in (
        lambda: deployment.client.redrive(stale_run, **rerun),
        lambda: deployment.client.resolve_calls(stale_run, RESOLUTION, expected_seq=stale_run.seq),
        lambda: deployment.client.cancel(stale_run, expected_seq=stale_run.seq),
    ):
        with pytest.raises(Conflict, match=r"not recorded.*first shift \(key operator\) ordered one more attempt"):
            send_stale_action()
    assert deployment.client.get(stale_run) == current_run and len(runner.call_log.list_keys()) == 2


def test_repeated_call_id_does_not_let_a_stale_approval_approve_the_next_call(deployment, model):
    model.script = lambda request: Reply(call("refund", {"order": str(request.turn)}, "call_0"))
    model.strict = False  # Unlike the Claude API, such a server accepts the same id twice.
    try:
        run = deployment.wait_until_settled(
            deployment.client.approve(deployment.run("Refund.", agent="gateway"), "call_0", actor="desk")
        )
        with pytest.raises(Conflict, match="approved by desk"):
            deployment.client.approve(run, "call_0")
        assert [(call.tool_use_id, call.input) for call in run.pending_approvals] == [("call_0-2", {"order": "1"})]
    finally:
        model.strict = True


def test_as_of_skips_runs_that_matched_the_filter_only_after_the_preview(deployment, model):
    model.script, tenant = [Reply(call("refund", {"order": "7"}))], uuid.uuid4().hex
    previewed_run = deployment.run("Refund.", tenant=tenant)
    deployment.client.pause("default")
    later_runs = deployment.client.submit_many(["Refund."] * 5, tenant=tenant)
    filters = {"tenant": tenant, "state": "waiting"}, {"tenant": tenant}
    waiting_preview, tenant_preview = (deployment.client.cancel_all(filter, dry_run=True) for filter in filters)
    deployment.client.resume("default")
    assert {deployment.wait_until_settled(run).state for run in later_runs} == {"waiting"}
    # Simulate an API with a slow clock, which must not make the run appear older than the preview.
    newest_run = deployment.run("Refund.", tenant=tenant)
    deployment.execute_sql(
        "UPDATE errands.runs SET created_at = created_at - interval '1 hour' WHERE id = :id", id=newest_run.id
    )

    assert (waiting_preview.count, tenant_preview.count) == (1, 6)
    assert deployment.client.cancel_all(filters[0], as_of=waiting_preview.as_of).count == 1
    assert deployment.client.get(previewed_run).state == "cancelled"
    assert deployment.client.cancel_all(filters[1], as_of=tenant_preview.as_of).count == 5
    assert deployment.client.get(newest_run).state == "waiting"
