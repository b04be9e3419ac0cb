"""Account-wide errors pause an agent, a stalled upload times out, and a programming error is not retried."""

import socket
import uuid
from pathlib import Path
from threading import Event

import pytest

from errands import Attachment
from errands.testing import Error, Reply, call
from errands.testing.process import wait_until
from support.sample_media import build_pdf
from support.trail_queries import count_states, get_pause_causes, list_events

CONFIG = Path(__file__).with_name("errands.toml")


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (Error(400, message="Suspended", code="organization_on_hold"), "refused_key"),
        (Error(400, message="The key is revoked", code="cmek_key_disabled"), "refused_key"),
        (Error(403, message="Request not allowed"), "refused_key"),
        (Error(403, "gateway_error", '<div class="container">'), "refused_key"),
        (Error(404, message="model: claude-sonnet-5-6"), "model_not_found"),
    ],
)
def test_account_wide_error_pauses_the_agent_without_failing_runs(deployment, model, error, cause):
    is_repaired, tenant = Event(), uuid.uuid4().hex
    model.script = lambda _: "Done." if is_repaired.is_set() else error
    runs = deployment.client.submit_many(["Answer."] * 300, agent="other", tenant=tenant)
    wait_until(
        lambda: (
            get_pause_causes(deployment) == {"other": [cause]}
            and count_states(deployment, tenant=tenant) == {"queued": 300}
        )
    )
    assert deployment.api.get_metric("errands_paused", agent="other", cause=cause) == 1
    assert error.message in deployment.client.get(runs[-1]).detail
    request_count = len(model.requests)
    wait_until(lambda: len(model.requests) > request_count)  # A probe.
    is_repaired.set()
    wait_until(lambda: count_states(deployment, tenant=tenant) == {"succeeded": 300})


def test_403_for_one_run_does_not_pause_its_agent_indefinitely(deployment, model):
    model.script = lambda request: Error(403, message="Blocked") if request.goal == "Blocked" else "Done."
    blocked_run = deployment.client.submit("Blocked", agent="other")

    def is_dead_after_another_success():
        assert deployment.run("Answer.", agent="other").answer == "Done."
        return deployment.client.get(blocked_run).reason == "model_rejected"

    wait_until(is_dead_after_another_success)
    assert deployment.run("Answer.", agent="other").answer == "Done." and get_pause_causes(deployment) == {}


def test_404_for_a_model_that_one_run_uses_fails_only_that_run(deployment, model):
    model.script = [Reply(call("get_table")), Error(404, message="model: gateway-model")]
    run = deployment.wait_until_settled(
        deployment.client.redrive(deployment.run("Count.", limits={"max_turns": 1}), model="gateway-model")
    )
    assert (run.reason, get_pause_causes(deployment)) == ("model_rejected", {})


def test_account_hold_also_pauses_a_run_on_another_model(deployment, model):
    model.script = [Reply(call("get_table")), Error(403, code="organization_on_hold")]
    run = deployment.client.redrive(deployment.run("Count.", limits={"max_turns": 1}), model="gateway-model")
    wait_until(lambda: get_pause_causes(deployment) == {"default": ["refused_key"]})
    model.script = ["Done."]
    assert deployment.wait_until_settled(run).answer == "Done."


def test_stall_seconds_applies_while_the_provider_does_not_read_the_request(deploy):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        env = {"ANTHROPIC_BASE_URL": f"http://127.0.0.1:{listener.getsockname()[1]}", "STALL_SECONDS": "1"}
        deployment = deploy(CONFIG, env=env)
        run = deployment.client.submit("Read.", attachments=[Attachment(build_pdf(padding_bytes=11_500_000))])
        assert wait_until(lambda: list_events(deployment, run, "retry"))[0]["cause"] == "connection"


@pytest.mark.parametrize("target", ["errands.providers.messages_client._read_stream", "aiohttp.ClientSession._request"])
def test_type_error_in_request_code_is_an_internal_error_with_a_stack(deploy, tmp_path, target):
    owner, _, name = target.rpartition(".")
    patch = f"import pkgutil\ndef broken(): ...\nsetattr(pkgutil.resolve_name({owner!r}), {name!r}, broken)"
    (tmp_path / "fault_injection.py").write_text(patch)
    (tmp_path / "errands.toml").write_text('agents.default.tools = ["fault_injection:broken"]')
    deployment = deploy(tmp_path / "errands.toml")
    run = deployment.run("Answer.")
    assert run.reason == "internal_error" and run.detail.startswith("TypeError")
    assert any(" in stream_reply\n" in line.get("exception", "") for line in deployment.workers[0].read_logs())


def test_the_workspace_header_can_be_configured(deploy, scripted_model):
    deploy(CONFIG, env={"ANTHROPIC_WORKSPACE_ID": "wrkspc_1"}).run("Answer.")
    assert scripted_model.requests[0].headers["anthropic-workspace-id"] == "wrkspc_1"
