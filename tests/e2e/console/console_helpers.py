"""Using the console over HTTP and in a browser."""

import re

import httpx2

from errands.api.console.routing import routes

AUTHENTICATED_ROUTES = [
    (min(route.methods), route.path)
    for route in routes
    if not route.path.startswith(("/console/login", "/console/static"))
]


def sign_in(deployment, key=None, **form):
    """Return an HTTP client that has submitted the sign-in form. Its `login_response` is the result."""
    client = httpx2.Client(base_url=deployment.url, trust_env=False, verify=False, timeout=60)
    client.login_response = post_form(client, "/console/login", key=key or deployment.env["ERRANDS_API_KEY"], **form)
    return client


def extract_csrf_token(html):
    return re.search(r'name="csrf" value="(\w+)"', html)[1]


def post_form(client, path, headers=None, **form):
    csrf_token = extract_csrf_token(client.get("/console/login").text)
    return client.post(path, data={"csrf": csrf_token, **form}, headers=headers)


def format_route_path(path, run_id):
    return path.format(run_id=run_id, seq=1, tool_use_id="missing", name="missing")


def click_and_wait(container, name, role="button"):
    """Also waits for the next page to load. `click` returns earlier, when Chromium may reject a reload."""
    control = container.get_by_role(role, name=name, exact=True)
    with control.page.expect_event("load"):
        control.click()
