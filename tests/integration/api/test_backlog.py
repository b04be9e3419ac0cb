"""A backlog of runs, as a back-end service submits it."""

from concurrent.futures import ThreadPoolExecutor

from errands import Client
from errands.testing import Error
from errands.testing.process import wait_until


def test_api_restart_during_1000_submissions_loses_and_duplicates_no_run(isolated_deployment, receiver):
    deployment, goals = isolated_deployment, [f"Goal {n}" for n in range(1000)]
    deployment.start_worker()
    with Client(deployment.url, deployment.create_key("service", "shop")) as client, ThreadPoolExecutor(8) as executor:
        submissions = [executor.submit(client.submit, goal, webhook="billing") for goal in goals]
        submissions[100].result()
        deployment.api.kill()
        assert not all(submission.done() for submission in submissions)
        deployment.start_api()
        runs = [submission.result() for submission in submissions]
        wait_until(lambda: all(receiver.received[run.id] for run in runs), 120)
        assert [(group.state, group.count) for group in client.summary()] == [("succeeded", 1000)]
    results = {(body["id"], body["type"], body["run"]["answer"]) for run in runs for body in receiver.received[run.id]}
    assert sorted(result[1:] for result in results) == sorted(("run.succeeded", f"Did: {goal}") for goal in goals)


def test_rate_limited_runs_release_their_slots_and_keep_their_priority(isolated_deployment, scripted_model):
    scripted_model.script = lambda request: Error(429, retry_after=0) if request.goal == "low" else "Done."
    isolated_deployment.client.submit_many(["low"] * 3, priority="low")
    isolated_deployment.start_worker("--concurrency", "1")
    wait_until(lambda: scripted_model.requests)

    assert isolated_deployment.run("high", priority="high").answer == "Done."
    assert {
        row.rank for row in isolated_deployment.execute_sql("SELECT rank FROM errands.runs WHERE priority = 'low'")
    } == {9}


def test_backlog_is_served_by_priority(isolated_deployment, scripted_model):
    for priority, count in {"low": 2, "normal": 30, "high": 2}.items():
        isolated_deployment.client.submit_many([priority] * count, priority=priority)
    isolated_deployment.start_worker("--concurrency", "1")
    wait_until(lambda: len(scripted_model.requests) == 34)
    assert [request.goal for request in scripted_model.requests] == ["high"] * 2 + ["normal"] * 30 + ["low"] * 2
