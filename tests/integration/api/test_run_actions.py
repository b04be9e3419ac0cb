"""Cancel, approve, redrive and pause, for one run and in bulk."""

import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from errands import Client
from errands.errors import Conflict, Invalid, NotFound
from errands.testing.process import wait_until
from support.api_helpers import create_dead_letters, parse_problem
from support.trail_queries import list_events

ACTION_BODIES = {"cancel": {}, "approvals/toolu_1": {"approve": True}, "redrive": {}, "redact": {}}


def create_run_in_state(deployment, state, **options):
    match state:
        case "queued":
            return deployment.client.submit("x", agent="unassigned", **options)
        case "running":
            run = deployment.client.submit(f"hold {uuid.uuid4()}", **options)
            return wait_until(lambda: (current := deployment.client.get(run)).state == "running" and current)
        case "dead":
            return create_dead_letters(deployment, 1, **options)[0]
        case "cancelled":
            return deployment.client.cancel(create_run_in_state(deployment, "queued", **options))
    return deployment.run({"waiting": "refund", "succeeded": "Say hello"}[state], **options)


@pytest.mark.parametrize(
    ("state", "legal_actions"),
    [
        ("queued", ["cancel"]),
        ("running", ["cancel"]),
        ("waiting", ["cancel", "approvals/toolu_1"]),
        ("dead", ["cancel", "redrive"]),
        ("succeeded", ["redact"]),
        ("cancelled", ["cancel", "redact"]),
    ],
)
def test_action_in_an_illegal_state_is_a_conflict(deployment, api, state, legal_actions):
    for action, body in ACTION_BODIES.items():
        run = create_run_in_state(deployment, state)
        response = api.post(f"/v1/runs/{run.id}/{action}", json=body)
        assert response.status_code == (200 if action in legal_actions else 409), action
        assert action in legal_actions or state in parse_problem(response)[1]
        if state == "running":
            deployment.client.cancel(run, actor="test cleanup")


def test_deciding_an_unknown_call_is_not_found(deployment):
    run = deployment.run("refund")
    assert [(call.tool_use_id, call.tool, call.input) for call in run.pending_approvals] == [
        ("toolu_1", "refund_order", {})
    ]
    with pytest.raises(NotFound, match="toolu_2"):
        deployment.client.approve(run, "toolu_2")


def test_denial_note_reaches_the_model(deployment):
    run = deployment.run("refund")
    deployment.client.wait(deployment.client.deny(run, "toolu_1", note="Too late"))
    [observation] = [step for step in deployment.client.steps(run) if step.kind == "observation"]
    assert observation.is_error and "Too late" in observation.content


def test_redrive_doubles_the_exceeded_limit(deployment):
    [run] = create_dead_letters(deployment, 1)
    assert deployment.client.redrive(run).limits.max_turns == 2
    assert deployment.client.wait(run).answer == "Did: count 1"


def test_redrive_applies_explicit_limits(deployment):
    [run] = create_dead_letters(deployment, 1)
    redriven = deployment.client.redrive(run, limits={"max_turns": 9})
    assert redriven.limits == run.limits.model_copy(update={"max_turns": 9})
    assert deployment.client.wait(run).answer == "Did: count 1"


def test_concurrent_redrives_record_one_redrive(deployment):
    [run] = create_dead_letters(deployment, 1)
    with ThreadPoolExecutor(8) as executor:
        errors = [future.exception() for future in [executor.submit(deployment.client.redrive, run) for _ in range(8)]]
    assert sum(isinstance(error, Conflict) for error in errors) == 7
    assert len(list_events(deployment, run, "redrive")) == 1


def test_redrive_requires_resolving_unknown_calls(deployment):
    run = deployment.run("wire")
    assert [call.tool_use_id for call in run.unknown_calls] == ["toolu_1"]
    for resolve in (None, {"toolu_2": "rerun"}):
        with pytest.raises(Invalid, match=r"resolve.*toolu_1"):
            deployment.client.redrive(run, resolve=resolve)


def test_resolved_result_becomes_the_observation(deployment):
    run = deployment.run("wire")
    deployment.client.wait(deployment.client.redrive(run, resolve={"toolu_1": {"result": "It went through"}}))
    assert [step.content for step in deployment.client.steps(run) if step.kind == "observation"] == ["It went through"]


def test_paused_agent_keeps_runs_queued_until_resumed(deployment):
    assert [pause.cause for pause in deployment.client.pause("default", note="Stocktaking").pauses] == ["operator"]
    try:
        run = deployment.client.get(deployment.client.submit("Say hello"), wait=0.3)
    finally:
        resumed = deployment.client.resume("default", actor="night shift")
    assert run.state == "queued" and run.detail == "An operator has paused the agent."
    assert resumed.pauses == [] and deployment.client.wait(run).answer == "Did: Say hello"


@pytest.fixture
def recorded_interventions(deployment):
    deployment.client.pause("default", note="Stocktaking")
    deployment.client.resume("default", actor="night shift")


def test_status_lists_interventions_newest_first(deployment, recorded_interventions):
    assert [
        (entry.action, entry.subject, entry.by, entry.actor, entry.note)
        for entry in deployment.client.status().interventions[:2]
    ] == [
        ("resume", "default", "operator", "night shift", None),
        ("pause", "default", "operator", None, "Stocktaking"),
    ]


def test_status_hides_interventions_from_scoped_keys(deployment, recorded_interventions):
    for key in deployment.create_key("viewer", tenant="acme"), deployment.create_key("viewer", agents=["nobody"]):
        with Client(deployment.url, key) as scoped_client:
            assert scoped_client.status().interventions == []


def test_bulk_cancel_cancels_every_non_final_run(deployment, tenant):
    states = ["queued", "running", "waiting", "dead", "cancelled", "succeeded"]
    runs = [create_run_in_state(deployment, state, tenant=tenant) for state in states]
    deployment.client.submit_many(["x"] * 600, agent="unassigned", tenant=tenant)
    unmatched_run = create_run_in_state(deployment, "queued")
    assert deployment.client.cancel_all({"tenant": tenant}, note="Wrong file").count == 604
    assert [deployment.wait_until_settled(run).state for run in runs] == ["cancelled"] * 5 + ["succeeded"]
    assert [group.count for group in deployment.client.summary(tenant=tenant, state="cancelled")] == [605]
    assert {list_events(deployment, run, "cancel")[0]["note"] for run in runs[:4]} == {"Wrong file"}
    assert deployment.client.get(unmatched_run) == unmatched_run


def test_bulk_cancel_includes_runs_created_by_an_api_with_clock_skew(deployment, tenant):
    run = create_run_in_state(deployment, "queued", tenant=tenant)
    deployment.execute_sql("UPDATE errands.runs SET created_at = now() + interval '1 hour' WHERE id = :id", id=run.id)
    try:
        assert deployment.client.cancel_all({"tenant": tenant}).count == 1
    finally:
        deployment.execute_sql("UPDATE errands.runs SET created_at = :at WHERE id = :id", id=run.id, at=run.created_at)


@pytest.mark.parametrize("method_name", ["cancel_all", "redrive_all"])
def test_as_of_limits_a_bulk_action_to_the_runs_of_its_dry_run(deployment, tenant, method_name):
    apply_bulk_action, counted_runs = (
        getattr(deployment.client, method_name),
        create_dead_letters(deployment, 2, tenant=tenant),
    )
    preview = apply_bulk_action({"tenant": tenant}, dry_run=True)
    assert preview.count == 2 and [deployment.client.get(run) for run in counted_runs] == counted_runs
    [later_run] = create_dead_letters(deployment, 1, tenant=tenant)
    assert [apply_bulk_action({"tenant": tenant}, as_of=preview.as_of).count for _ in range(2)] == [2, 0]
    assert deployment.client.get(later_run) == later_run


def test_bulk_redrive_skips_unknown_outcomes_without_both_reason_and_resolve(deployment, tenant):
    run, reason_filter = deployment.run("wire", tenant=tenant), {"tenant": tenant, "reason": "unknown_outcome"}
    assert deployment.client.redrive_all({"tenant": tenant}, resolve="rerun").count == 0
    assert deployment.client.redrive_all(reason_filter).count == 0
    assert deployment.client.redrive_all(reason_filter, resolve="rerun").count == 1
    deployment.wait_until_settled(run)
    assert [len(list_events(deployment, run, type)) for type in ("rerun", "start")] == [1, 2]


def test_bulk_redrive_keeps_its_rate_after_an_api_kill(isolated_deployment):
    deployment = isolated_deployment
    deployment.start_worker()
    runs = create_dead_letters(deployment, 6)
    result = deployment.client.redrive_all({"reason": "max_turns"}, per_second=2, limits={"max_turns": 7}, note="Go on")
    deployment.api.kill()
    deployment.start_api()
    assert result.count == 6 and {deployment.client.wait(run).limits.max_turns for run in runs} == {7}
    start_times = sorted(deployment.client.steps(run, after=run.seq + 1)[0].at for run in runs)
    assert all((start - result.as_of).total_seconds() >= index / 2 for index, start in enumerate(start_times))
