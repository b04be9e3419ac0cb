"""Authentication and authorization. The routes come from the OpenAPI document, so every new route is checked."""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from errands import Client
from errands.errors import Forbidden, Unauthorized
from errands.store.keys import hash_secret
from errands.testing.process import wait_until
from support.api_helpers import create_http_client, parse_problem
from support.trail_queries import list_events

ROLES = {"viewer", "service", "approver", "operator"}
PUBLIC_ROUTES = {"GET /healthz", "GET /readyz"}
READ_PATHS = [
    "runs",
    "runs/{run_id}",
    "runs/{run_id}/steps",
    "runs/{run_id}/stream",
    "summary",
    "dead-letters",
    "export",
]
ROLES_BY_ROUTE = {
    **{f"GET /v1/{path}": ROLES for path in [*READ_PATHS, "status", "webhooks/failing"]},
    "POST /v1/runs": {"service", "operator"},
    "POST /v1/runs/batch": {"service", "operator"},
    "POST /v1/runs/{run_id}/cancel": {"service", "operator"},
    "POST /v1/bulk/cancel": {"service", "operator"},
    "POST /v1/runs/{run_id}/approvals/{tool_use_id}": {"approver", "operator"},
    "POST /v1/runs/{run_id}/redrive": {"operator"},
    "POST /v1/runs/{run_id}/redact": {"operator"},
    "POST /v1/runs/{run_id}/resolve": {"operator"},
    "POST /v1/bulk/redrive": {"operator"},
    "POST /v1/agents/{name}/pause": {"operator"},
    "POST /v1/agents/{name}/resume": {"operator"},
    "POST /v1/webhooks/{name}/retry": {"operator"},
}


@pytest.fixture(scope="module")
def routes(deployment):
    with create_http_client(deployment, "none") as api:
        paths = api.get("/openapi.json").json()["paths"]
    return {f"{method.upper()} {path}" for path, methods in paths.items() for method in methods} - PUBLIC_ROUTES


@pytest.fixture(scope="module")
def target_run(deployment, receiver):
    """A dead letter of the tenant acme, with a webhook that is failing."""
    goal = f"wire {uuid.uuid4()}"
    receiver.statuses_by_goal[goal] = 500
    run = deployment.run(goal, tenant="acme", webhook="acme", metadata={"target": goal})
    wait_until(lambda: run.id in [delivery.run_id for delivery in deployment.client.failing_webhooks()])
    yield run
    del receiver.statuses_by_goal[goal]


def send_request(api, route, run):
    """Send a valid request to `route` that targets `run`, its agent or its webhook."""
    method, path = route.split()
    submission, bulk_body = {"goal": "x", "tenant": run.tenant}, {"filter": {"metadata": run.metadata}}
    bodies = {
        "/v1/runs": submission,
        "/v1/runs/batch": {"runs": [submission]},
        "/v1/runs/{run_id}/approvals/{tool_use_id}": {"approve": True},
        "/v1/runs/{run_id}/resolve": {"resolve": {"toolu_1": {"result": "sent"}}},
        "/v1/bulk/cancel": bulk_body,
        "/v1/bulk/redrive": {"filter": bulk_body["filter"] | {"reason": "unknown_outcome"}, "resolve": "rerun"},
    }
    url = path.format(run_id=run.id, tool_use_id="toolu_1", name="acme" if "webhooks" in path else run.agent)
    return api.request(method, url, json=bodies.get(path) if method == "POST" else None)


def test_every_route_has_an_access_rule(routes):
    assert routes == ROLES_BY_ROUTE.keys()


@pytest.fixture(params=[None, "Bearer", "Bearer errands_wrong", "Basic {key}", "{key}"])
def unauthenticated_api(deployment, request):
    with create_http_client(deployment) as api:
        del api.headers["authorization"]
        if request.param:
            api.headers["authorization"] = request.param.format(key=deployment.env["ERRANDS_API_KEY"])
        yield api


def test_health_routes_require_no_key(unauthenticated_api):
    assert [unauthenticated_api.get(route.split()[1]).status_code for route in PUBLIC_ROUTES] == [200, 200]


def test_routes_require_a_valid_key(unauthenticated_api, routes, target_run):
    responses = {route: send_request(unauthenticated_api, route, target_run) for route in routes}

    rejections = {
        route: (parse_problem(response)[0], response.headers["www-authenticate"])
        for route, response in responses.items()
    }
    assert rejections == dict.fromkeys(routes, (401, "Bearer"))


@pytest.mark.parametrize("role", sorted(ROLES))
def test_role_can_access_only_its_routes(deployment, routes, tenant, role):
    run = deployment.client.cancel(deployment.client.submit("x", agent="other", tenant=tenant, metadata={"of": tenant}))
    with create_http_client(deployment, deployment.create_key(role)) as api:
        statuses = {route: send_request(api, route, run).status_code for route in sorted(routes)}
    assert {route for route in routes if statuses[route] != 403} == {
        route for route in routes if role in ROLES_BY_ROUTE[route]
    }
    assert set(statuses.values()) <= {200, 202, 403, 409}


@pytest.mark.parametrize("scope", [{"tenant": "globex"}, {"agents": ["other"]}], ids=["tenant", "agent"])
def test_scoped_operator_cannot_read_or_modify_runs_out_of_scope(deployment, routes, target_run, scope):
    with create_http_client(deployment, deployment.create_key("operator", **scope)) as api:
        responses = {route: send_request(api, route, target_run) for route in routes}
    for route, response in responses.items():
        if "{run_id}" in route:
            assert parse_problem(response) == (404, f"there is no run {target_run.id}"), route
        elif route.startswith("POST"):
            assert response.status_code in (403, 404) or response.json()["count"] == 0, route
        else:
            assert response.status_code == 200, route
            assert target_run.id not in response.text and "acme" not in response.text, route
    assert "dead" not in [group["state"] for group in responses["GET /v1/summary"].json()["groups"]]
    assert not any(agent["dead"] for agent in responses["GET /v1/status"].json()["agents"])
    assert deployment.client.get(target_run) == target_run


def test_scoped_key_reads_only_runs_of_its_tenant_and_agent(deployment, tenant):
    deployment.client.submit("of another agent", agent="other", tenant=tenant)
    with Client(deployment.url, deployment.create_key("service", tenant, ["unassigned"])) as client:
        run = client.submit("mine", agent="unassigned")
        assert run.tenant == tenant
        assert list(client.runs()) == [run]
        assert list(client.runs(tenant="acme")) == []
        assert [(agent.name, agent.queued) for agent in client.status().agents] == [("unassigned", 1)]


def test_service_key_can_lower_limits(deployment):
    with Client(deployment.url, deployment.create_key("service")) as client:
        limits = client.submit("x", agent="unassigned", limits={"max_turns": 2}).limits
        assert (limits.max_turns, limits.max_cost_usd) == (2, 5)


def test_service_key_cannot_raise_limits(deployment):
    with Client(deployment.url, deployment.create_key("service")) as client:
        limits = client.submit("x", agent="unassigned").limits
        for name, value in limits.model_dump().items():
            with pytest.raises(Forbidden, match=rf"limits\.{name}"):
                client.submit("x", limits={name: value + 100})


def test_operator_key_can_raise_limits(deployment):
    assert deployment.client.submit("x", agent="unassigned", limits={"max_turns": 31}).limits.max_turns == 31


def test_trail_records_key_name_and_actor(deployment, tenant):
    with Client(deployment.url, deployment.create_key("service", name=tenant)) as client:
        run = client.cancel(client.submit("x", agent="unassigned", actor="clerk"), actor="manager", note="a duplicate")
    assert [(event["by"], event["actor"]) for event in list_events(deployment, run, "submit")] == [(tenant, "clerk")]
    assert list_events(deployment, run, "cancel") == [
        {"type": "cancel", "by": tenant, "actor": "manager", "note": "a duplicate"}
    ]


def test_key_is_stored_hashed(deployment, tenant):
    key = deployment.run_command("keys", "create", tenant, "--role", "viewer").stdout.strip()
    [row] = deployment.execute_sql(
        "SELECT digest, CAST(keys AS text) AS row_text FROM errands.keys WHERE name = :name", name=tenant
    )
    assert row.digest == hash_secret(key) and key not in row.row_text


def test_revoking_a_key_ends_its_open_waits_and_streams(deployment, tenant):
    key = deployment.run_command("keys", "create", tenant, "--role", "viewer").stdout.strip()
    run = deployment.client.submit("x", agent="unassigned")
    with Client(deployment.url, key) as client, ThreadPoolExecutor() as executor:
        steps = client.stream(run)
        assert next(steps).kind == "goal"
        open_requests = [executor.submit(client.get, run, wait=60), executor.submit(list, steps)]
        assert deployment.run_command("keys", "revoke", tenant).returncode == 0
        for request in open_requests:
            assert isinstance(request.exception(), Unauthorized)
    assert key not in deployment.api.log.read_text()


def test_key_list_shows_revocation_without_the_secret(deployment, tenant):
    key = deployment.run_command("keys", "create", tenant, "--role", "viewer").stdout.strip()
    deployment.run_command("keys", "revoke", tenant)
    listing = deployment.run_command("keys", "list", "--json").stdout
    assert [bool(entry["revoked_at"]) for entry in json.loads(listing)["keys"] if entry["name"] == tenant] == [True]
    assert key not in listing
