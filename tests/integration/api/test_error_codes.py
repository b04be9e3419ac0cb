"""The machine-readable fields of an error response: `code`, and each `loc` of `errors`."""

import pytest

from errands.errors import Conflict
from support.api_helpers import create_dead_letters


def get_status_and_code(response):
    return response.status_code, response.json().get("code")


def list_error_locations(response):
    assert get_status_and_code(response) == (422, "invalid_request")
    assert all(error["message"] for error in response.json()["errors"])
    return [error["loc"] for error in response.json()["errors"]]


@pytest.mark.parametrize(
    ("action", "body"), [("redrive", {}), ("redact", {}), ("approvals/toolu_1", {"approve": True})]
)
def test_action_on_a_queued_run_is_invalid_state(deployment, api, tenant, action, body):
    run = deployment.client.submit("Go", agent="unassigned", tenant=tenant)
    assert get_status_and_code(api.post(f"/v1/runs/{run.id}/{action}", json=body)) == (409, "invalid_state")


def test_cancel_of_a_succeeded_run_is_invalid_state(deployment, api, tenant):
    run = deployment.run("Go", tenant=tenant)
    assert get_status_and_code(api.post(f"/v1/runs/{run.id}/cancel", json={})) == (409, "invalid_state")


@pytest.mark.parametrize("action", ["redrive", "cancel"])
def test_outdated_expected_seq_is_stale_seq(deployment, api, tenant, action):
    [run] = create_dead_letters(deployment, 1, tenant=tenant)
    response = api.post(f"/v1/runs/{run.id}/{action}", json={"expected_seq": run.seq - 1})
    assert get_status_and_code(response) == (409, "stale_seq")


def test_second_decision_is_already_decided(deployment, api, tenant):
    run = deployment.run("refund", tenant=tenant)
    deployment.client.approve(run, "toolu_1")
    response = api.post(f"/v1/runs/{run.id}/approvals/toolu_1", json={"approve": False})
    assert get_status_and_code(response) == (409, "already_decided")


def test_same_key_with_another_goal_is_idempotency_key_reused(deployment, api, tenant):
    options = {"agent": "unassigned", "tenant": tenant, "idempotency_key": "key"}
    deployment.client.submit("First", **options)
    response = api.post("/v1/runs", json={"goal": "Second", **options})
    assert get_status_and_code(response) == (409, "idempotency_key_reused")


def test_key_of_a_redacted_run_is_run_redacted(deployment, api, tenant):
    submission = {"goal": "Go", "tenant": tenant, "idempotency_key": "key"}
    deployment.client.redact(deployment.run(**submission))
    assert get_status_and_code(api.post("/v1/runs", json=submission)) == (409, "run_redacted")


def test_client_exception_has_the_code_of_the_response(deployment, tenant):
    run = deployment.client.submit("Go", agent="unassigned", tenant=tenant)
    with pytest.raises(Conflict) as raised:
        deployment.client.redrive(run)
    assert raised.value.code == "invalid_state"


def test_batch_error_lists_every_schema_violation(api):
    runs = [{"goal": " ", "priority": "urgent"}, {"goal": "Go"}, {"goal": "Go", "limits": {"max_turns": 0}}]
    assert list_error_locations(api.post("/v1/runs/batch", json={"runs": runs})) == [
        ["runs", 0, "goal"],
        ["runs", 0, "priority"],
        ["runs", 2, "limits", "max_turns"],
    ]


def test_batch_error_lists_every_unknown_name_and_invalid_output_schema(api):
    runs = [
        {"goal": "Go", "agent": "missing", "webhook": "missing"},
        {"goal": "Go"},
        {"goal": "Go", "output_schema": {"type": "missing"}},
    ]
    assert list_error_locations(api.post("/v1/runs/batch", json={"runs": runs})) == [
        ["runs", 0, "agent"],
        ["runs", 0, "webhook"],
        ["runs", 2, "output_schema"],
    ]


def test_schema_violations_are_reported_before_names_are_looked_up(api):
    runs = [{"goal": " "}, {"goal": "Go", "agent": "missing"}]
    locations = list_error_locations(api.post("/v1/runs/batch", json={"runs": runs}))
    assert locations == [["runs", 0, "goal"]]


@pytest.mark.parametrize(("field", "value"), [("goal", " "), ("agent", "missing")])
def test_batch_error_list_is_not_truncated(api, field, value):
    response = api.post("/v1/runs/batch", json={"runs": [{"goal": "Go", field: value}] * 50})
    assert list_error_locations(response) == [["runs", index, field] for index in range(50)]
