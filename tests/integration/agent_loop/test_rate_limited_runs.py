"""Runs that wait in a worker for a model's rate limit."""

from agent_loop_setup import CONFIG

from errands.testing import Error
from errands.testing.process import wait_until
from errands.testing.token_bucket import TokenBucket
from support.trail_queries import count_states


def test_pause_requeues_rate_limited_runs(deploy, scripted_model):
    scripted_model.script, scripted_model.requests_per_second = ["Done."], 20
    deployment = deploy(CONFIG)
    deployment.client.submit_many(["Wait"] * 1000)
    wait_until(lambda: scripted_model.admitted > 100)

    deployment.client.pause("default")
    admitted_before_pause = scripted_model.admitted
    wait_until(lambda: "running" not in count_states(deployment, agent="default"))

    assert scripted_model.admitted - admitted_before_pause <= 20


def test_slots_freed_by_rate_limited_runs_go_to_other_models_first(deploy, scripted_model):
    def script(request):
        if request.goal == "Wait":
            bucket.refill(10)
            if bucket.wait(1):
                return Error(429, retry_after=0)
            bucket.level -= 1
        return "Done."

    bucket, scripted_model.script = TokenBucket("requests"), script
    deployment = deploy(CONFIG, workers=0)
    deployment.start_worker("--concurrency=30")
    deployment.client.submit_many(["Wait"] * 1000)
    wait_until(lambda: count_states(deployment, agent="default").get("succeeded", 0) > 30)

    deployment.client.submit_many(["Go"] * 60, agent="haiku")
    wait_until(lambda: count_states(deployment, agent="haiku") == {"succeeded": 60})

    query = "SELECT agent FROM errands.steps JOIN errands.runs ON id = run_id WHERE steps.seq = 3 ORDER BY at"
    claim_order = "".join(agent[0] for (agent,) in deployment.execute_sql(query))
    assert claim_order.strip("d").count("d") < 20
