"""Escaping, error pages, truncation and pagination."""

import re
from pathlib import Path

import pytest
from console_helpers import post_form, sign_in

from errands.testing import Error, Reply, call

CONFIG = Path(__file__).with_name("errands.toml")
MARKUP = '<img src=x onerror="alert(1)"></textarea>{{7*7}}\0\u202e\x1b'


def extract_turn_numbers(html):
    return [int(number) for number in re.findall(r'id="turn-(\d+)"', html)]


def extract_poll_url(html):
    return re.search(r'data-poll-url="([^"]+)', html)[1].replace("&amp;", "&")


@pytest.fixture(scope="module")
def long_run_path(module_deployment):
    """The page of a dead letter with 60 turns."""
    deployment, model = module_deployment
    model.script = lambda request: Reply(
        *[call("echo_text", {"text": f"{request.turn:4}", "times": 500})] * 3, chunk=999
    )
    return f"/console/runs/{deployment.run('Long', limits={'max_turns': 60, 'max_cost_usd': 99}).id}"


def test_markup_and_invisible_characters_are_escaped(deployment, model):
    name = MARKUP.replace("\0", "").replace("\x1b", "")
    calls = call("echo_text", {"text": MARKUP}), call(name), call("refund_order", {"order": MARKUP})
    model.script = lambda request: Error(400, message=MARKUP) if request.goal == "Fail" else Reply(MARKUP, *calls)
    run, dead_letter = deployment.run(MARKUP, tenant=name, metadata={name: name}), deployment.run("Fail")
    client = sign_in(deployment, name=name)
    run_paths = f"/runs/{run.id}", f"/runs/{run.id}/steps/1", f"/runs/{dead_letter.id}"
    for path in ("/runs", "/approvals", "/dead-letters", *run_paths):
        html = client.get(f"/console{path}").text
        assert "&lt;img src=x" in html and "{{7*7}}" in html and "⟨U+202E⟩" in html
        assert not re.search("<img src=x|[\0\u202e\x1b]| style=|<style|<script>", html)


def test_rejected_form_is_shown_again_with_its_values_escaped(deployment, model):
    model.script = [Error(400, message=MARKUP)]
    dead_letter = deployment.run("Fail")
    response = post_form(sign_in(deployment), f"/console/runs/{dead_letter.id}/redrive", max_turns="0", note=MARKUP)
    assert response.status_code == 422 and 'value="0"' in response.text and "<img src=x" not in response.text


@pytest.mark.parametrize(
    ("path", "expected_status"),
    [("/missing", 404), ("/runs/x", 404), ("/runs?state=x", 422), ("/runs?cursor=x", 422), ("/bulk/cancel", 422)],
)
def test_invalid_request_renders_an_error_page(deployment, path, expected_status):
    response = sign_in(deployment).get(f"/console{path}")
    assert response.status_code == expected_status and 'role="alert"' in response.text


def test_large_steps_are_truncated_and_link_to_the_full_step(deployment, model):
    escaped_calls = [call("echo_text", {"text": "x" * offset + "\0" * 999}) for offset in range(6)]
    large_calls = call("echo_text", {"text": "y", "times": 100_000}), call("get_image")
    model.script = [Reply(*large_calls, *escaped_calls, chunk=9999), "Done"]
    run, client = deployment.run("g" * 2**20), sign_in(deployment)
    html = client.get(f"/console/runs/{run.id}").text
    assert len(html) < 200_000 and "[image/png]" in html
    assert len(client.get("/console/runs").text) < 100_000
    steps_html = "".join(client.get(url).text for url in re.findall(r'href="([^"]+)">Full step', html))
    assert "g" * 2**20 in steps_html and "y" * 100_000 in steps_html and 'src="data:image/png;base64,' in steps_html


def test_long_run_shows_its_last_25_turns_by_default(deployment, long_run_path):
    html = sign_in(deployment).get(long_run_path).text
    assert extract_turn_numbers(html) == list(range(36, 61)) and len(html) < 300_000


def test_page_of_earlier_turns_does_not_poll(deployment, long_run_path):
    html = sign_in(deployment).get(f"{long_run_path}?turn=1").text
    assert extract_turn_numbers(html) == list(range(26)) and "data-poll-url" not in html


def test_poll_of_an_unchanged_run_has_no_body(deployment, long_run_path):
    client = sign_in(deployment)
    assert client.get(extract_poll_url(client.get(long_run_path).text)).text == ""


def test_outdated_page_receives_one_page_of_turns_per_poll(deployment, long_run_path):
    client = sign_in(deployment)
    first_html = client.get(f"{long_run_path}?turn=20&version=1").text
    second_html = client.get(extract_poll_url(first_html)).text
    assert extract_turn_numbers(first_html) + extract_turn_numbers(second_html) == [*range(20, 45), *range(44, 61)]
