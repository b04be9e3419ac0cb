"""Idempotency, batches, priorities and not_before."""

import base64
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from errands.errors import Conflict
from support.api_helpers import parse_problem
from support.sample_media import build_png
from support.trail_queries import list_events


@pytest.fixture
def body(tenant):
    return {"goal": "x", "agent": "unassigned", "tenant": tenant}


def list_stored_goals(deployment, tenant):
    return sorted(run.goal for run in deployment.client.runs(tenant=tenant))


def test_submission_returns_the_queued_run(deployment, api, body):
    response = api.post("/v1/runs", json=body | {"metadata": {"order": 7}})
    run, trail = response.json(), deployment.client.steps(response.json()["id"])
    assert response.status_code == 202
    assert run == api.get(f"/v1/runs/{run['id']}").json()
    assert run.items() >= (body | {"state": "queued", "turns": 0, "metadata": {"order": 7}}).items()
    assert [run[name] for name in ("reason", "detail", "answer", "output", "finished_at")] == [None] * 5
    assert run["limits"] == {"max_turns": 30, "max_cost_usd": 5, "max_seconds": 3600, "max_repeats": 10}
    assert (trail[0].content, trail[-1].hash) == ("x", run["head_hash"])


def test_concurrent_identical_submissions_create_one_run(deployment, api, body, tenant):
    with ThreadPoolExecutor(50) as executor:
        responses = list(executor.map(lambda _: api.post("/v1/runs", json=body | {"idempotency_key": "k"}), range(50)))
    assert {response.status_code for response in responses} == {202}
    assert {response.json()["id"] for response in responses} == {
        run.id for run in deployment.client.runs(tenant=tenant)
    }
    assert list_stored_goals(deployment, tenant) == ["x"]


def test_idempotency_header_is_equivalent_to_the_field(api, body):
    first = api.post("/v1/runs", json=body, headers={"Idempotency-Key": "k"})
    assert api.post("/v1/runs", json=body | {"idempotency_key": "k"}).json()["id"] == first.json()["id"]


def test_differing_idempotency_header_and_field_are_rejected(api, body):
    response = api.post("/v1/runs", json=body | {"idempotency_key": "j"}, headers={"Idempotency-Key": "k"})
    assert parse_problem(response) == (422, "idempotency_key: the field and the header differ")


def test_equivalent_submissions_are_deduplicated(deployment, body):
    start_time = datetime(2100, 1, 1, 12, tzinfo=UTC)
    first_options = {"metadata": {"a": 1, "b": 2}, "not_before": start_time, "limits": {"max_seconds": 5}}
    second_options = {
        "metadata": {"b": 2, "a": 1},
        "not_before": "2100-01-01T13:00+01:00",
        "limits": {"max_seconds": 5.0},
    }
    runs = [
        deployment.client.submit(**body, **options, idempotency_key="k")
        for options in (first_options, second_options | {"priority": "normal"})
    ]
    assert runs[0].id == runs[1].id


@pytest.mark.parametrize(
    "change",
    [
        {"goal": "y"},
        {"agent": "other"},
        {"priority": "low"},
        {"metadata": {"a": 1}},
        {"limits": {"max_turns": 1}},
        {"webhook": "billing"},
        {"not_before": "2100-01-01T00:00Z"},
        {"attachments": [{"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "x"}}]},
    ],
    ids=lambda change: next(iter(change)),
)
def test_reused_key_with_another_body_is_a_conflict(deployment, body, tenant, change):
    deployment.client.submit(**body, idempotency_key="k")
    with pytest.raises(Conflict, match="idempotency_key"):
        deployment.client.submit(**body | change, idempotency_key="k")
    assert list_stored_goals(deployment, tenant) == ["x"]


def test_idempotency_keys_are_scoped_by_tenant(deployment, tenant):
    def submit_runs():
        tenants = [tenant, f"{tenant}-2", None]
        return [
            deployment.client.submit(f"{run_tenant}", agent="unassigned", tenant=run_tenant, idempotency_key=tenant)
            for run_tenant in tenants
        ]

    runs = submit_runs()
    assert len({run.id for run in runs}) == 3
    assert submit_runs() == runs


def test_duplicate_submission_returns_the_current_run_state(deployment, tenant):
    finished_run = deployment.run("Say hello", tenant=tenant, idempotency_key="k")
    assert deployment.client.submit("Say hello", tenant=tenant, idempotency_key="k") == finished_run


def test_maximum_batch_returns_runs_in_order(api, body):
    goals = [f"Goal {n}" for n in range(1000)]
    response = api.post("/v1/runs/batch", json={"runs": [body | {"goal": goal} for goal in goals]})
    assert response.status_code == 202
    assert [run["goal"] for run in response.json()["runs"]] == goals


@pytest.mark.parametrize(
    ("last_fields", "expected_status", "expected_field"),
    [
        ({"goal": " "}, 422, "runs.1.goal"),
        ({"agent": "unasigned"}, 422, "runs.1.agent"),
        ({"webhook": "acme"}, 422, "runs.1.webhook"),
        ({"idempotency_key": "earlier"}, 409, "idempotency_key"),
        ({"idempotency_key": "first"}, 409, "idempotency_key"),
    ],
)
def test_batch_is_atomic(deployment, api, body, tenant, last_fields, expected_status, expected_field):
    deployment.client.submit(**body | {"goal": "earlier"}, idempotency_key="earlier")
    runs = [body | {"goal": "first", "idempotency_key": "first"}, body | last_fields]
    status, detail = parse_problem(api.post("/v1/runs/batch", json={"runs": runs}))
    assert (status, detail.split(":")[0]) == (expected_status, expected_field)
    assert list_stored_goals(deployment, tenant) == ["earlier"]


def test_concurrent_overlapping_batches_create_each_run_once(deployment, body, tenant):
    def submit_runs(numbers):
        return deployment.client.submit_many(body | {"goal": f"{n:02}", "idempotency_key": str(n)} for n in numbers)

    with ThreadPoolExecutor(8) as executor:
        batches = list(executor.map(submit_runs, [range(start, start + 20) for start in range(0, 80, 10)]))
    assert list_stored_goals(deployment, tenant) == [f"{n:02}" for n in range(90)]
    assert len({run.id for runs in batches for run in runs}) == 90


def test_batch_idempotency_key_covers_the_whole_batch(deployment, api, body, tenant):
    def post_batch(goals):
        runs = [body | {"goal": goal} for goal in goals]
        return api.post("/v1/runs/batch", json={"runs": runs}, headers={"Idempotency-Key": "k"})

    assert post_batch("aa").json() == post_batch("aa").json()
    assert [post_batch(goals).status_code for goals in ("a", "ab", "aab")] == [409, 409, 409]
    assert api.post("/v1/runs", json=body | {"goal": "b", "idempotency_key": "k:0"}).status_code == 202
    assert list_stored_goals(deployment, tenant) == ["a", "a", "b"]


def test_batch_dry_run_stores_nothing(deployment, body, tenant):
    assert deployment.client.submit_many([body], dry_run=True) == []
    assert list_stored_goals(deployment, tenant) == []


def test_attachments_are_stored_in_the_trail(deployment):
    image = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(build_png()).decode()}
    text = {"type": "text", "media_type": "text/plain", "data": "Terms"}
    blocks = [{"type": "image", "source": image}, {"type": "document", "source": text, "title": "Contract"}]
    run = deployment.run("Read these", attachments=blocks)
    assert run.state == "succeeded"
    assert [event["block"] for event in list_events(deployment, run, "attachment")] == blocks


def test_run_does_not_start_before_not_before(deployment):
    start_time = datetime.now(UTC) + timedelta(seconds=0.5)
    delayed_run = deployment.client.submit("later", not_before=start_time + timedelta(days=1))
    run = deployment.run("soon", not_before=start_time)
    assert run.state == "succeeded"
    assert deployment.client.steps(run, after=delayed_run.seq)[0].at >= start_time
    assert deployment.client.get(delayed_run) == delayed_run
