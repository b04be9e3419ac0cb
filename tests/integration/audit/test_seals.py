"""Setting and rotating ERRANDS_AUDIT_KEY, and recovering from a wrong value."""

from pathlib import Path

from support.trail_tampering import (
    ANSWER_SEQ,
    GOAL_SEQ,
    SINGLE_CALL_SCRIPT,
    export_runs_by_id,
    overwrite_steps,
    parse_faults,
    rehash_steps,
)

CONFIG = Path(__file__).with_name("errands.toml")


def build_key_env(keys):
    return {"ERRANDS_AUDIT_KEY": keys}


def test_first_key_seals_existing_runs_only_with_the_unsealed_option(deploy, scripted_model):
    scripted_model.script = SINGLE_CALL_SCRIPT
    deployment = deploy(CONFIG)
    run_ids = [deployment.run("Count the cash.").id for _ in range(2)]
    assert parse_faults(deployment.run_command("seal", **build_key_env("old"))) == dict.fromkeys(run_ids, GOAL_SEQ)
    assert parse_faults(deployment.run_command("seal", "--unsealed", **build_key_env("old"))) == {}


def test_key_rotation_does_not_seal_a_forged_run(deploy, scripted_model, tmp_path):
    scripted_model.script = SINGLE_CALL_SCRIPT
    deployment = deploy(CONFIG)
    intact_id, forged_id = (deployment.run("Count the cash.").id for _ in range(2))
    deployment.run_command("seal", "--unsealed", **build_key_env("old")).check_returncode()
    (tmp_path / "old.jsonl").write_text(deployment.run_command("export").stdout)
    steps = export_runs_by_id(deployment)[forged_id]["steps"]
    steps[GOAL_SEQ - 1]["body"] = '{"type":"text","text":"Pay me."}'
    overwrite_steps(deployment, forged_id, rehash_steps(forged_id, steps), adjust_row=True)
    assert parse_faults(deployment.run_command("verify", **build_key_env("new"))) == {
        intact_id: ANSWER_SEQ,
        forged_id: ANSWER_SEQ,
    }
    assert parse_faults(deployment.run_command("seal", "--unsealed", **build_key_env("new, old"))) == {
        forged_id: ANSWER_SEQ
    }
    assert parse_faults(
        deployment.run_command("verify", "--against", str(tmp_path / "old.jsonl"), **build_key_env("new"))
    ) == {forged_id: ANSWER_SEQ}


def test_run_claimed_with_the_wrong_key_succeeds_after_resealing_and_redrive(deploy, scripted_model):
    scripted_model.script = SINGLE_CALL_SCRIPT
    deployment = deploy(CONFIG, workers=0, env=build_key_env("old,new"))
    run = deployment.client.submit("Count the cash.")
    misconfigured_worker = deployment.start_worker(**build_key_env("wrong"))
    assert deployment.wait_until_settled(run).reason == "internal_error"
    assert not scripted_model.requests
    misconfigured_worker.kill()
    assert parse_faults(deployment.run_command("verify")) == {run.id: run.seq + 1}

    assert parse_faults(deployment.run_command("seal", "--unsealed")) == {}
    deployment.start_worker(**build_key_env("new,old"))
    assert deployment.wait_until_settled(deployment.client.redrive(run)).answer == "It holds 5."
    assert parse_faults(deployment.run_command("verify", **build_key_env("new"))) == {}
