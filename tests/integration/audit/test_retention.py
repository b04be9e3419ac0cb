"""Opt-in retention."""

from pathlib import Path

from errands.testing import Error, Reply, call
from errands.testing.process import wait_until
from support.trail_tampering import parse_faults

CONFIG = Path(__file__).with_name("errands.toml")
REPLIES = {"dead": Error(400), "waiting": Reply(call("send_payment", {"account": "cash"}))}
BACKDATE_RUNS = """
    UPDATE errands.runs SET created_at = created_at - interval '9 days', finished_at = finished_at - CASE
        WHEN id = :recent THEN interval '6 days 23 hours' ELSE interval '7 days 1 hour' END"""


def test_retention_deletes_only_old_succeeded_and_cancelled_runs(deploy, scripted_model, tmp_path):
    scripted_model.script = lambda request: REPLIES.get(request.goal, "Done.")
    deployment = deploy(CONFIG)
    retained_runs = {goal: deployment.run(goal) for goal in ("dead", "waiting", "recent", "pending webhook")}
    expired_run = deployment.run("old", idempotency_key="order 7")
    deployment.client.redact(deployment.run("redacted"))
    deployment.client.pause("lost")
    deployment.client.submit_many(["cancelled"] * 250, agent="lost")
    deployment.client.cancel_all({"agent": "lost"})
    retained_runs["queued"] = deployment.client.submit("queued", agent="lost")
    deployment.execute_sql(BACKDATE_RUNS, recent=retained_runs["recent"].id)
    insert_delivery = "INSERT INTO errands.deliveries (run_id, webhook, run) VALUES (:id, 'billing', '{}')"
    deployment.execute_sql(insert_delivery, id=retained_runs["pending webhook"].id)

    (tmp_path / "errands.toml").write_text("[agents.default]\n[worker]\nretention_days = 7")
    deployment.start_worker(ERRANDS_CONFIG=str(tmp_path / "errands.toml"))
    wait_until(lambda: deployment.execute_sql("SELECT count(*) FROM errands.runs")[0][0] <= len(retained_runs))

    assert {run.goal for run in deployment.client.runs()} == retained_runs.keys()
    assert parse_faults(deployment.run_command("verify")) == {}, "retention left orphaned steps"
    assert deployment.client.submit("new", idempotency_key="order 7").id != expired_run.id
