"""The client's error parsing, retries and streaming, against a mock HTTP transport."""

import asyncio
import json
import pickle
import time
from functools import partial
from types import SimpleNamespace

import httpx2
import pytest

from errands import AsyncClient, Client
from errands.cli.submit import submit_goals
from errands.errors import ApiError, Conflict, ErrandsError, FieldError, Invalid, Unavailable

URL = "http://127.0.0.1:1"
SSE_HEADERS = {"content-type": "text/event-stream"}


@pytest.fixture
def mock_api(monkeypatch):
    """`mock_api(handler)` routes every client's requests to `handler`, and returns a synchronous client."""

    def install_handler(handler, **options):
        for name in ("Client", "AsyncClient"):
            monkeypatch.setattr(httpx2, name, partial(getattr(httpx2, name), transport=httpx2.MockTransport(handler)))
        return Client(**options)

    monkeypatch.setenv("ERRANDS_URL", URL)
    monkeypatch.setenv("ERRANDS_API_KEY", "key")
    return install_handler


def build_problem(status, code, location=None):
    errors = {"errors": [{"loc": location, "message": "is invalid"}]} if location else {}
    return httpx2.Response(status, json={"detail": "opaque text", "code": code, **errors})


def format_event(seq, text="text"):
    step = {"seq": seq, "turn": 1, "kind": "thought", "content": text, "at": "2027-01-05T09:00:00Z", "hash": ""}
    step |= dict.fromkeys(["tool_use_id", "tool", "is_error"])
    return f"id: {seq}\ndata: {json.dumps(step)}\n\n".encode()


def test_error_has_code_and_field_errors_after_pickling(mock_api):
    client = mock_api(lambda request: build_problem(422, "specific_code", ["limits", "max_turns"]))

    with pytest.raises(Invalid, match="opaque text") as raised:
        client.submit("goal")

    error = pickle.loads(pickle.dumps(raised.value))
    assert (error.code, error.errors) == ("specific_code", [FieldError(("limits", "max_turns"), "is invalid")])


@pytest.mark.parametrize("body", [b"<html>", b"[]", b'{"detail": "text", "errors": [1]}'])
def test_malformed_problem_gets_default_code_of_its_status(mock_api, body):
    with pytest.raises(Conflict, match="not an Errands problem response") as raised:
        mock_api(lambda request: httpx2.Response(409, content=body)).status()

    assert raised.value.code == "conflict"


def test_batch_error_index_is_relative_to_whole_list(mock_api):
    responses = [httpx2.Response(202, json={"runs": []}), build_problem(422, "invalid_request", ["runs", 3, "goal"])]

    with pytest.raises(Invalid, match=r"^runs\.1003\.goal: is invalid$") as raised:
        mock_api(lambda request: responses.pop(0)).submit_many(["goal"] * 1005, dry_run=True)

    assert raised.value.errors[0].loc == ("runs", 1003, "goal")


def test_retry_period_starts_at_first_failure(mock_api):
    requests = []

    def fail_slowly_once(request):
        requests.append(request)
        if len(requests) > 1:
            return httpx2.Response(200, json={"deliveries": []})
        time.sleep(0.2)
        return build_problem(503, "unavailable")

    assert mock_api(fail_slowly_once, retry_seconds=0.1).failing_webhooks() == []


@pytest.mark.parametrize(("error_type", "is_retried"), [(httpx2.ConnectError, True), (httpx2.ReadError, False)])
def test_non_idempotent_request_is_retried_only_if_unsent(mock_api, error_type, is_retried):
    requests = []

    def raise_transport_error(request):
        requests.append(request)
        raise error_type("failed")

    with pytest.raises(Unavailable):
        mock_api(raise_transport_error, retry_seconds=0.1).redrive("run")

    assert (len(requests) > 1) == is_retried


def test_stream_accepts_event_larger_than_default_size_limit(mock_api):
    text = "x" * 2**22
    content = b": ping\n\n" + format_event(1, text)
    client = mock_api(lambda request: httpx2.Response(200, headers=SSE_HEADERS, content=content))

    async def read_first_step():
        async with AsyncClient() as async_client:
            return await anext(async_client.stream("run"))

    assert next(client.stream("run")).content == asyncio.run(read_first_step()).content == text


def test_stream_resumes_after_last_complete_event(mock_api, monkeypatch):
    def generate_event_then_disconnect(seq):
        yield format_event(seq) + format_event(seq + 1)[:20]
        raise httpx2.ReadError("connection reset")

    def serve_next_event(request):
        content = generate_event_then_disconnect(int(request.url.params["after"]) + 1)
        return httpx2.Response(200, headers=SSE_HEADERS, content=content)

    async def get_finished_run(client, run):
        return SimpleNamespace(state="succeeded", seq=3)

    monkeypatch.setattr(AsyncClient, "get", get_finished_run)

    assert [step.seq for step in mock_api(serve_next_event).stream("run")] == [1, 2, 3]


def test_stream_rejects_other_content_types(mock_api):
    with pytest.raises(ApiError, match="not an Errands API"):
        next(mock_api(lambda request: httpx2.Response(200, text="<html>")).stream("run"))


def test_submit_file_maps_error_location_to_line_number(mock_api, tmp_path):
    def reject_second_sample(request):
        if request.method == "GET":
            return httpx2.Response(200, json={"runs": [], "next_cursor": None})
        return build_problem(422, "invalid_request", ["runs", 1, "agent"])

    mock_api(reject_second_sample)
    (tmp_path / "goals.jsonl").write_text('"a"\n"b"\n{"goal": "c", "agent": "unknown"}')

    with pytest.raises(ErrandsError, match=r"line 3: agent: is invalid$"):
        submit_goals(file=tmp_path / "goals.jsonl")


def test_submit_file_skips_line_rejected_as_run_redacted(mock_api, tmp_path, capsys):
    accepted_goals = []

    def reject_redacted_goal(request):
        if request.method == "POST" and not (body := json.loads(request.content))["dry_run"]:
            if "redacted" in (goals := [run["goal"] for run in body["runs"]]):
                return build_problem(409, "run_redacted")
            accepted_goals.extend(goals)
        return httpx2.Response(200, json={"runs": [], "next_cursor": None})

    mock_api(reject_redacted_goal)
    (tmp_path / "goals.jsonl").write_text('"a"\n"redacted"\n"c"')

    submit_goals(file=tmp_path / "goals.jsonl")

    assert accepted_goals == ["a", "c"]
    assert "Line 2 is skipped" in capsys.readouterr().err
