"""Waits and streams, across API processes and during outages of Postgres or Redis."""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from errands import Client
from errands.local.servers import Postgres
from errands.testing.process import allocate_port, wait_until
from support.api_helpers import (
    API_CONFIG,
    create_http_client,
    parse_problem,
    released_goals,
)


@pytest.fixture
def held_goal():
    """A goal that the model answers only once it is in `released_goals`."""
    return f"hold {uuid.uuid4()}"


@pytest.fixture
def executor():
    executor = ThreadPoolExecutor()
    yield executor
    executor.shutdown(wait=False)


def parse_sse_events(lines):
    """Yield the id and the data of each server-sent event."""
    fields = (line.split(": ", 1)[1] for line in lines if line.startswith(("id: ", "data: ")))
    return ((int(id), json.loads(data)) for id, data in zip(fields, fields, strict=True))


def test_wait_timeout_returns_the_current_run(deployment):
    run = deployment.client.submit("x", agent="unassigned")
    assert deployment.client.get(run, wait=0.05) == run


@pytest.mark.parametrize(("goal", "state"), [("Say hello", "succeeded"), ("refund", "waiting"), ("wire", "dead")])
def test_wait_blocks_while_the_run_is_queued_or_running(deployment, goal, state):
    assert deployment.client.get(deployment.client.submit(goal), wait=60).state == state


def test_steps_are_paginated(deployment, api):
    run = deployment.run("count 2")
    pages = [api.get(f"/v1/runs/{run.id}/steps?after={after}&limit=3").json() for after in range(0, run.seq, 3)]
    assert [step["seq"] for page in pages for step in page["steps"]] == list(range(1, run.seq + 1))
    assert [page["more"] for page in pages] == [True] * (len(pages) - 1) + [False]


def test_stream_resumes_after_last_event_id(deployment, api):
    run = deployment.run("count 1 with \0, \x85, \u2028 and \r\n\nid: 9")
    steps = [(step["seq"], step) for step in api.get(f"/v1/runs/{run.id}/steps").json()["steps"]]
    for last_event_id in range(run.seq + 2):
        response = api.get(f"/v1/runs/{run.id}/stream", headers={"Last-Event-ID": str(last_event_id)})
        assert response.headers["content-type"].startswith("text/event-stream")
        assert list(parse_sse_events(response.iter_lines())) == steps[last_event_id:]


def test_invalid_last_event_id_is_rejected(deployment, api):
    run = deployment.run("Say hello")
    assert parse_problem(api.get(f"/v1/runs/{run.id}/stream", headers={"Last-Event-ID": "x"}))[0] == 422


def test_stream_of_a_long_run_yields_every_step_once(deployment):
    run = deployment.client.submit("count 70", limits={"max_turns": 71})
    live_steps = list(deployment.client.stream(run))
    assert len(live_steps) > 200 and live_steps[-1].kind == "answer"
    assert live_steps == list(deployment.client.stream(run)) == deployment.client.steps(run)


def test_stream_stays_open_through_an_approval(deployment):
    run = deployment.run("refund")
    steps = deployment.client.stream(run, after=run.seq - 1)
    assert next(steps).seq == run.seq
    deployment.client.approve(run, "toolu_1")
    assert list(steps)[-1].content == "Did: refund"


def test_open_streams_do_not_exhaust_database_connections(deployment, api):
    run = deployment.client.submit("x", agent="unassigned")
    with ExitStack() as stack, create_http_client(deployment) as stream_client:
        responses = [stack.enter_context(stream_client.stream("GET", f"/v1/runs/{run.id}/stream")) for _ in range(100)]
        streams = [parse_sse_events(response.iter_lines()) for response in responses]
        assert {next(stream)[0] for stream in streams} == {1}
        assert deployment.run("Say hello").state == "succeeded"
        deployment.client.cancel(run)
        assert {list(stream)[-1][1]["content"]["type"] for stream in streams} == {"cancel"}


def test_waits_and_streams_work_across_api_processes_with_and_without_redis(isolated_deployment, held_goal, executor):
    deployment, port = isolated_deployment, allocate_port()
    second_process, _ = deployment.start_process("api", "--port", str(port)), deployment.start_worker()
    second_process.wait_until_ready()
    with (
        create_http_client(deployment) as first_api,
        create_http_client(deployment, url=f"http://127.0.0.1:{port}") as second_api,
    ):
        for goal in (f"{held_goal} with Redis", f"{held_goal} without"):
            run = deployment.client.submit(goal)
            waits = [executor.submit(api.get, f"/v1/runs/{run.id}?wait=60") for api in (first_api, second_api)]
            with first_api.stream("GET", f"/v1/runs/{run.id}/stream") as response:
                first_event = next(parse_sse_events(response.iter_lines()))
            with second_api.stream(
                "GET", f"/v1/runs/{run.id}/stream", headers={"Last-Event-ID": str(first_event[0])}
            ) as response:
                remaining_steps = parse_sse_events(response.iter_lines())
                steps = [first_event, next(remaining_steps)]
                released_goals.add(goal)
                steps += remaining_steps
            assert [wait.result().json()["answer"] for wait in waits] == [f"Did: {goal}"] * 2
            assert steps == [(step.seq, step.model_dump(mode="json")) for step in deployment.client.steps(run)]
            deployment.redis.kill()


def test_api_returns_503_while_postgres_is_unavailable(deploy, tmp_path):
    with (
        Postgres(tmp_path / "postgres") as postgres,
        create_http_client(deploy(API_CONFIG, workers=0, postgres=postgres)) as api,
    ):
        api.get("/v1/runs").raise_for_status()
        postgres.stop()
        assert [parse_problem(api.get(path))[0] for path in ("/v1/export", "/v1/runs", "/readyz")] == [503] * 3
        assert api.post("/v1/runs", json={"goal": "x"}).headers["retry-after"] == "1"
        assert api.get("/healthz").status_code == 200


def test_client_waits_and_streams_survive_postgres_and_api_restarts(deploy, tmp_path, executor):
    with Postgres(tmp_path / "postgres") as postgres:
        deployment = deploy(API_CONFIG, workers=0, postgres=postgres)
        run = deployment.client.submit("x")
        with (
            Client(deployment.url, deployment.env["ERRANDS_API_KEY"], retry_seconds=150) as client,
            create_http_client(deployment) as api,
        ):
            steps = client.stream(run)
            first_step, remaining_steps, wait_future = (
                next(steps),
                executor.submit(list, steps),
                executor.submit(client.wait, run),
            )
            postgres.stop()
            wait_until(lambda: api.get("/readyz").status_code == 503)
            postgres.start()
            wait_until(lambda: api.get("/readyz").is_success)
            deployment.api.terminate()
            assert deployment.api.wait() == 0
            deployment.start_api()
            client.cancel(run)
            assert [first_step, *remaining_steps.result()] == client.steps(run)
            assert wait_future.exception().run.state == "cancelled"
