"""Large trails, lists and request bodies use a bounded amount of the API's memory and time."""

from contextlib import ExitStack

import psutil
import pytest

from support.api_helpers import create_http_client

CONFIG = "[agents.default]"
OPTIONS = {"workers": 0}
MEGABYTE = 2**20
MAX_PAGE_BYTES = 5 * MEGABYTE
ATTACHMENT_COUNT = 80


@pytest.fixture(scope="module")
def api(module_deployment):
    with create_http_client(module_deployment[0]) as api:
        yield api


@pytest.fixture(scope="module")
def large_run(api):
    """A queued run whose trail has 8 MB."""
    source = {"type": "text", "media_type": "text/plain", "data": "x" * (MEGABYTE // 10)}
    attachments = [{"type": "document", "source": source}] * ATTACHMENT_COUNT
    return api.post("/v1/runs", json={"goal": "Read", "attachments": attachments}).raise_for_status().json()


@pytest.fixture(scope="module")
def large_goal_run_ids(api):
    """Newest first."""
    submission = {"goal": "x" * MEGABYTE, "tenant": "large"}
    return [api.post("/v1/runs", json=submission).raise_for_status().json()["id"] for _ in range(10)][::-1]


def test_page_of_large_steps_ends_early_with_more(api, large_run):
    response = api.get(f"/v1/runs/{large_run['id']}/steps")
    assert len(response.content) < MAX_PAGE_BYTES
    assert response.json()["more"] is True


def test_paging_yields_every_large_step_once(deployment, large_run):
    assert [step.seq for step in deployment.client.steps(large_run["id"])] == list(range(1, ATTACHMENT_COUNT + 3))


def test_page_of_large_runs_ends_early_with_next_cursor(api, large_goal_run_ids):
    response = api.get("/v1/runs", params={"tenant": "large"})
    assert len(response.content) < MAX_PAGE_BYTES
    assert response.json()["next_cursor"]


def test_paging_yields_every_large_run_once(deployment, large_goal_run_ids):
    assert [run.id for run in deployment.client.runs(tenant="large")] == large_goal_run_ids


def test_unread_streams_do_not_buffer_the_trail(deployment, api, large_run):
    api_process, client_count = psutil.Process(deployment.api.pid), 40
    initial_bytes = api_process.memory_info().rss

    with ExitStack() as streams:
        for _ in range(client_count):
            streams.enter_context(api.stream("GET", f"/v1/runs/{large_run['id']}/stream")).raise_for_status()
        # The unread streams started earlier, so their buffers are full by the time this one reaches the last step.
        with api.stream("GET", f"/v1/runs/{large_run['id']}/stream") as response:
            assert f"id: {large_run['seq']}" in response.iter_lines()
        growth_bytes = api_process.memory_info().rss - initial_bytes

    assert growth_bytes < client_count * 2 * MEGABYTE


@pytest.mark.parametrize("item", [b"[],", b"{},", b"0,", b'"",'])
def test_body_with_millions_of_values_gets_413(api, item):
    body = b'{"goal":"Go","metadata":{"items":[' + item * (15 * MEGABYTE // len(item)) + b"0]}}"
    response = api.post("/v1/runs", content=body, headers={"content-type": "application/json"})
    assert (response.status_code, response.json()["code"]) == (413, "too_large")
    assert "JSON values" in response.json()["detail"]


@pytest.mark.parametrize("fragment", ["[],{", '",[[[,,,', '\\",[[[,,'])
def test_large_goal_of_commas_and_brackets_is_accepted(api, fragment):
    goal = fragment * (MEGABYTE // len(fragment))
    response = api.post("/v1/runs", json={"goal": goal})
    assert response.status_code == 202, response.text
    assert response.json()["goal"] == goal
