"""Client and AsyncClient."""

import asyncio
import pickle
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from datetime import datetime

import pytest
from pydantic import BaseModel

from errands import AsyncClient, Attachment, Client, NoAnswer, Run, Step, errors
from support.api_helpers import create_dead_letters
from support.sample_media import build_pdf
from support.trail_queries import list_events


@contextmanager
def drop_responses(deployment, count):
    """Yield a client whose first `count` requests reach the API, but whose responses are dropped."""

    def relay_requests():
        for index in range(count + 1):
            with (
                listener.accept()[0] as downstream,
                socket.create_connection(("127.0.0.1", deployment.port)) as upstream,
            ):
                request = downstream.recv(2**16)
                while not request.endswith(b"}"):
                    request += downstream.recv(2**16)
                upstream.sendall(request.replace(b"keep-alive", b"close"))
                response = upstream.makefile("rb").read()
                downstream.sendall(response if index == count else b"")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=relay_requests, daemon=True).start()
        with Client(f"http://127.0.0.1:{listener.getsockname()[1]}", deployment.env["ERRANDS_API_KEY"]) as client:
            yield client


def test_client_import_loads_no_server_library():
    code = "import sys; from errands import AsyncClient, Client; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-Pc", code], capture_output=True, text=True, check=True).stdout.split()
    assert "errands.client" in modules
    assert not {"celery", "kombu", "sqlalchemy", "anthropic", "fastapi"} & set(modules)


def test_sync_and_async_clients_return_the_same_typed_results(deployment, tenant):
    async def use_async_client():
        async with AsyncClient(deployment.url, deployment.env["ERRANDS_API_KEY"]) as client:
            run = await client.wait(await client.submit("count 1", tenant=tenant))
            assert deployment.client.get(run.id) == run  # The sync client also works inside an event loop.
            return run, [step async for step in client.stream(run)], [run async for run in client.runs(tenant=tenant)]

    run, steps, runs = asyncio.run(use_async_client())
    assert (type(run), type(steps[0]), type(run.finished_at)) == (Run, Step, datetime)
    assert (run.answer, runs, steps) == ("Did: count 1", [run], deployment.client.steps(run))


def test_submit_accepts_a_pydantic_output_schema(deployment):
    class Total(BaseModel):
        usd: float

    run = deployment.client.submit("x", agent="unassigned", output_schema=Total)
    assert list_events(deployment, run, "submit")[0]["output_schema"] == Total.model_json_schema()


def test_submit_accepts_an_attachment(deployment):
    run = deployment.client.submit("x", agent="unassigned", attachments=[Attachment(build_pdf())])
    assert list_events(deployment, run, "attachment")[0]["block"]["source"]["media_type"] == "application/pdf"


@pytest.mark.parametrize(
    ("create_run", "timeout", "expected_message"),
    [
        (lambda client: client.submit("wire"), None, "is dead (unknown_outcome: "),
        (lambda client: client.submit("refund"), None, "is waiting (for an approval of refund_order)"),
        (lambda client: client.cancel(client.submit("x", agent="unassigned")), None, "is cancelled"),
        (lambda client: client.submit("x", agent="unassigned"), 0.05, "is queued"),
    ],
    ids=["dead", "waiting", "cancelled", "timeout"],
)
def test_wait_raises_when_there_is_no_answer(deployment, create_run, timeout, expected_message):
    run = create_run(deployment.client)
    with pytest.raises(NoAnswer) as raised:
        deployment.client.wait(run, timeout)
    assert expected_message in str(raised.value)
    assert pickle.loads(pickle.dumps(raised.value)).run == deployment.client.get(run)


@pytest.mark.parametrize(
    ("call_client", "error", "expected_message"),
    [
        *((lambda client, id=id: client.get(id), errors.NotFound, "no run") for id in ("", "..", "a?b#c", "\0")),
        (lambda client: client.pause("defualt"), errors.NotFound, "did you mean default"),
        (lambda client: client.submit("x", output_schema=dict), errors.Invalid, "output_schema: give a Pydantic"),
        (lambda client: client.submit("x", attachments=["a.pdf"]), errors.Invalid, "as Attachment"),
        (lambda client: client.submit("x", priorty="high"), errors.Invalid, "did you mean priority"),
        (lambda client: client.submit("x", not_before=datetime(2030, 1, 5)), errors.Invalid, "not_before"),
        (lambda client: client.submit("caf\udce9"), errors.Invalid, "goal"),
        (lambda client: client.page(stat="dead"), errors.Invalid, "did you mean state"),
        (lambda client: client.submit("x" * 17 * 2**20), errors.TooLarge, "16 MB"),
        (lambda client: client.submit_many("one goal"), TypeError, "a list of goals"),
        (lambda client: client.submit_many(["x"] * 1001 + [" "], dry_run=True), errors.Invalid, r"^runs\.1001\.goal"),
    ],
)
def test_errors_are_typed_and_name_the_cause(deployment, call_client, error, expected_message):
    with pytest.raises(error, match=expected_message):
        call_client(deployment.client)


def test_client_normalizes_the_environment_url_and_the_key(deployment, monkeypatch):
    monkeypatch.setenv("ERRANDS_URL", f"{deployment.url}/")
    with Client(api_key=deployment.env["ERRANDS_API_KEY"] + "\n") as client:
        assert client.status().agents[0].name == "default"


@pytest.mark.parametrize("is_batch", [False, True], ids=["submit", "submit_many"])
def test_submission_is_retried_and_deduplicated_after_a_lost_response(deployment, tenant, is_batch):
    with drop_responses(deployment, 2) as client:
        options = {"agent": "unassigned", "tenant": tenant}
        runs = client.submit_many(["x", "x"], **options) if is_batch else [client.submit("x", **options)]
    assert list(deployment.client.runs(tenant=tenant)) == runs[::-1]


def test_redrive_is_not_retried_after_a_lost_response(deployment):
    [run] = create_dead_letters(deployment, 1)
    with drop_responses(deployment, 1) as client, pytest.raises(errors.Unavailable):
        client.redrive(run)
    assert len(list_events(deployment, run, "redrive")) == 1


def test_submit_many_is_idempotent_with_a_key(deployment, tenant):
    def submit_batch():
        return deployment.client.submit_many(
            ["a", "a", "b"], agent="unassigned", tenant=tenant, idempotency_key="tonight"
        )

    assert submit_batch() == submit_batch() == list(deployment.client.runs(tenant=tenant))[::-1]


@pytest.mark.parametrize("key", ["order-7", "k" * 255])
def test_submit_many_key_collides_with_no_other_key(deployment, tenant, key):
    options = {"agent": "unassigned", "tenant": tenant}
    deployment.client.submit("a", idempotency_key="order-7:0", **options)
    for batch_key in (key, key[:-1] + "8"):
        deployment.client.submit_many(["a"], idempotency_key=batch_key, **options)
    assert len(list(deployment.client.runs(tenant=tenant))) == 3


def test_partial_submit_many_failure_reports_accepted_runs(deployment, tenant):
    with pytest.raises(errors.Invalid, match="The 1,000 runs before") as raised:
        deployment.client.submit_many(["x"] * 1000 + [" "], agent="unassigned", tenant=tenant)
    assert {run.id for run in raised.value.accepted} == {run.id for run in deployment.client.runs(tenant=tenant)}


def test_per_goal_options_override_common_options_by_key(deployment):
    submission = {"goal": "x", "priority": "high", "metadata": {"row": 1}, "limits": {"max_turns": 3}}
    common_options = {"agent": "unassigned", "priority": "low", "metadata": {"file": "a"}, "limits": {"max_seconds": 9}}
    [run] = deployment.client.submit_many([submission], **common_options)
    assert (run.priority, run.metadata) == ("high", {"file": "a", "row": 1})
    assert (run.limits.max_turns, run.limits.max_seconds) == (3, 9)


def test_submit_many_splits_batches_above_the_request_size_limit(deployment):
    goals = [f"{n:02}" * 500_000 for n in range(18)]
    assert [run.goal for run in deployment.client.submit_many(goals, agent="other")] == goals
