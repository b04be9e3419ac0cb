"""Permissions, key scopes, CSRF protection and sessions."""

import re
from pathlib import Path

import pytest
from console_helpers import AUTHENTICATED_ROUTES, extract_csrf_token, format_route_path, post_form, sign_in

from errands.testing import Reply, call
from errands.testing.process import allocate_port, wait_until

CONFIG = Path(__file__).with_name("errands.toml")
REQUIRED_ROLE_BY_PATH_SUBSTRING = {"cancel": "service", "approvals/": "approver"} | dict.fromkeys(
    ["redrive", "redact", "resolve", "agents", "webhooks"], "operator"
)
FORM_PATHS = [
    "/console/login",
    *(format_route_path(path, "x") for method, path in AUTHENTICATED_ROUTES if method == "POST"),
]


def is_allowed(role, path):
    requirements = REQUIRED_ROLE_BY_PATH_SUBSTRING.items()
    return all(role in (required_role, "operator") for substring, required_role in requirements if substring in path)


@pytest.fixture
def waiting_run(deployment, model):
    model.script = [Reply(call("refund_order", {"order": "7"}))]
    return deployment.run("Needs an approval")


@pytest.mark.parametrize("role", ["viewer", "service", "approver", "operator"])
def test_pages_show_only_the_forms_that_the_role_can_submit(deployment, waiting_run, role):
    client = sign_in(deployment, deployment.create_key(role))
    html = "".join(client.get(f"/console{path}").text for path in ("", "/approvals", f"/runs/{waiting_run.id}"))
    form_paths = re.findall(r'action="([^"]+)"', html)
    assert all(is_allowed(role, path) for path in form_paths)
    assert any("/approvals/" in path for path in form_paths) == is_allowed(role, "approvals/")


@pytest.mark.parametrize("role", [None, "viewer", "service", "approver", "operator"])
def test_every_route_requires_its_role(deployment, waiting_run, role):
    client = sign_in(deployment, deployment.create_key(role) if role else "invalid")
    for method, path in sorted(AUTHENTICATED_ROUTES, key=lambda route: "logout" in route[1]):
        url = format_route_path(path, waiting_run.id)
        response = client.get(url) if method == "GET" else post_form(client, url)
        assert response.headers.get("location", "").startswith("/console/login") == (not role or "logout" in path)
        assert (response.status_code == 403) == bool(role and not is_allowed(role, path)), path
        assert response.status_code < 500
        assert "default-src 'none'" in response.headers["content-security-policy"]
        assert response.headers["cache-control"] == "no-store"
    assert client.get("/console").status_code == 303


@pytest.mark.parametrize("scope", [{"tenant": "other"}, {"agents": ["batch"]}])
def test_scoped_key_cannot_access_runs_outside_its_scope(deployment, model, scope):
    model.script = [Reply(call("send_message", {"text": "Out of scope"}))]
    run = deployment.run("Out of scope", tenant="acme")
    client = sign_in(deployment, deployment.create_key("operator", **scope))
    for method, path in AUTHENTICATED_ROUTES:
        url = format_route_path(path, run.id)
        if "run_id" in path:
            response = client.get(url) if method == "GET" else post_form(client, url, approve="true", confirmed="on")
            assert response.status_code == 404, path
        elif method == "GET":
            assert not re.search(f"Out of scope|{run.id}", client.get(url, params={"tenant": "acme"}).text)
    post_form(client, "/console/bulk/cancel?tenant=acme", as_of="2100-01-01T00:00:00Z")
    assert post_form(client, "/console/agents/default/pause").status_code in (403, 404)
    assert deployment.client.get(run).seq == run.seq


def test_every_form_requires_the_csrf_token_of_its_session(deployment):
    client, other_token = sign_in(deployment), extract_csrf_token(sign_in(deployment).get("/console").text)
    for path in FORM_PATHS:
        assert client.post(path).status_code == post_form(client, path, csrf=other_token).status_code == 403


def test_every_form_requires_the_same_origin(deployment):
    client = sign_in(deployment)
    for path in FORM_PATHS:
        for headers in ({"origin": "https://elsewhere.example"}, {"origin": "null"}, {"sec-fetch-site": "same-site"}):
            assert post_form(client, path, headers).status_code == 403
    assert post_form(client, "/console/logout", {"origin": deployment.url}).status_code == 303


def test_oversized_form_is_rejected(deployment):
    assert post_form(sign_in(deployment), "/console/login", key="x" * 2**20).status_code == 413


def test_session_cookie_is_http_only_and_limited_to_the_console(deployment):
    assert re.search("HttpOnly.*Path=/console; SameSite=lax$", sign_in(deployment).login_response.headers["set-cookie"])


@pytest.mark.parametrize("headers", [{"x-forwarded-proto": "https"}, {"forwarded": "for=10.0.0.1;proto=https"}])
def test_session_cookie_is_secure_behind_an_https_proxy(deployment, headers):
    response = post_form(sign_in(deployment, "invalid"), "/console/login", headers, key=deployment.create_key("viewer"))
    assert "Secure" in response.headers["set-cookie"]


@pytest.mark.parametrize(
    "return_url", ["//elsewhere.example", "https://elsewhere.example/console", "/console\\x", "/console/\r\nx: y"]
)
def test_sign_in_never_redirects_outside_the_console(deployment, return_url):
    assert sign_in(deployment, return_url=return_url).login_response.headers["location"] == "/console"


def test_session_cookie_does_not_authenticate_api_requests(deployment):
    client = sign_in(deployment)
    cookie = client.cookies["errands_session"]
    for headers in ({"cookie": f"errands_session={cookie}"}, {"authorization": f"Bearer {cookie}"}):
        assert client.get("/v1/runs", headers=headers).status_code == 401


def test_malformed_session_cookie_is_rejected(deployment):
    client = sign_in(deployment)
    cookie = client.cookies["errands_session"]
    for malformed_cookie in (cookie[:40], "ff" * 9 + cookie[16:], "."):
        assert client.get("/console", headers={"cookie": f"errands_session={malformed_cookie}"}).status_code == 303


def test_key_never_appears_in_cookies_pages_or_logs(deployment):
    client = sign_in(deployment, key := deployment.create_key("viewer"))
    rejections = sign_in(deployment, key + "x").login_response, sign_in(deployment, key, name=key).login_response
    assert [response.status_code for response in rejections] == [401, 422]
    html = "".join(response.text for response in (client.get("/console"), *rejections))
    assert key not in client.cookies["errands_session"] + html + deployment.api.log.read_text()


def test_session_is_valid_in_another_api_process(deployment):
    second_api = deployment.start_process("api", "--port", str(port := allocate_port()))
    client = sign_in(deployment, deployment.create_key("viewer"))
    second_api.wait_until_ready()
    assert client.get(f"http://127.0.0.1:{port}/console").status_code == 200
    second_api.kill()


def test_revoking_a_key_ends_its_session(deployment):
    client = sign_in(deployment, deployment.create_key("viewer", name="temporary"))
    assert client.get("/console").status_code == 200
    deployment.execute_sql("UPDATE errands.keys SET revoked_at = now() WHERE name = 'temporary'")
    wait_until(lambda: client.get("/console").status_code == 303, 5)


def test_openapi_document_omits_the_console(deployment):
    assert "/console" not in sign_in(deployment).get("/openapi.json").text
