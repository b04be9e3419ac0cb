"""Run pages that stay open while their run changes."""

import re
from pathlib import Path

from console_helpers import click_and_wait, post_form, sign_in
from playwright.sync_api import expect

from errands.testing import Error, Reply, call
from support.trail_queries import list_events

CONFIG = Path(__file__).with_name("errands.toml")


def test_run_page_updates_without_losing_form_input(deployment, model, open_page, tmp_path):
    release_file = tmp_path / "release"
    calls = call("wait_for_file", {"path": str(release_file)}), call("echo_text", {"text": "fast"})
    replies = [Reply("Both at once.", *calls), Reply(call("refund_order", {"order": "7"})), "Paid"]
    model.script = lambda request: replies[request.turn] if request.turn or request.attempt else Error(500)
    page = open_page(f"/console/runs/{deployment.client.submit('Live run').id}")
    expect(page.locator(".call", has_text="echo_text").locator(".observation")).to_contain_text("fast")
    expect(page.locator("#turn-0")).to_contain_text("Attempt failed (server)")
    page.get_by_text("Cancel…").click()
    page.get_by_label("Reason").fill("draft note")
    release_file.touch()
    expect(page.locator("h1")).to_contain_text("waiting")
    expect(page.get_by_label("Reason")).to_have_value("draft note")
    expect(page.get_by_label("Reason")).to_be_focused()
    slow_width, fast_width = (float(bar.get_attribute("width")[:-1]) for bar in page.locator("#turn-1 rect").all())
    assert slow_width > fast_width
    page.get_by_text("Cancel…").click()
    click_and_wait(page, "Approve")
    expect(page.locator(".answer")).to_contain_text("Paid")
    expect(page.locator("#turn-2")).to_contain_text("refund_order was approved by on-call (key operator)")


def test_decision_in_another_tab_preserves_button_positions_and_drafts(deployment, model, open_page):
    refunds = [call("refund_order", {"order": order}) for order in "123"]
    model.script = [Reply(*refunds[:2]), Reply(refunds[2])]
    run = deployment.run("Two refunds")
    first_tab, second_tab = (open_page(f"/console/runs/{run.id}") for _ in range(2))

    def get_button_positions():
        return [button.bounding_box() for button in second_tab.get_by_role("button", name="Approve").all()]

    second_tab.get_by_label("Note").nth(1).fill("draft note")
    initial_positions = get_button_positions()
    click_and_wait(first_tab.locator(".decision").first, "Approve")
    decided_call = second_tab.locator(".decision").first
    expect(decided_call).to_contain_text("approved by on-call (key operator)")
    expect(decided_call.get_by_role("button", name="Approve")).to_be_disabled()
    assert get_button_positions() == initial_positions
    second_tab.reload()
    expect(second_tab.get_by_label("Note").nth(1)).to_have_value("draft note")

    click_and_wait(first_tab.locator(".decision").nth(1), "Deny")
    expect(second_tab.locator(".decision")).to_have_count(3)  # The next turn's call is added below.
    assert get_button_positions()[:2] == initial_positions


def test_resolution_with_a_stale_seq_is_rejected_and_names_the_earlier_actor(deployment, model):
    model.script = [Reply(call("send_message", {"text": "hi"}, "message"))]
    run, client = deployment.run("Send once more"), sign_in(deployment, name="first shift")
    path, rerun_fields = f"/console/runs/{run.id}", {"outcome.message": "rerun"}
    expected_seq = re.search(r'name="expected_seq" value="(\d+)"', client.get(path).text)[1]
    assert post_form(client, f"{path}/redrive", expected_seq=expected_seq, **rerun_fields).status_code == 303
    current_run = deployment.wait_until_settled(run)
    for fields in (rerun_fields, {"outcome.message": "succeeded", "result.message": "sent"}):
        response = post_form(client, f"{path}/redrive", expected_seq=expected_seq, **fields)
        assert response.status_code == 409 and " checked" not in response.text
        assert re.search(r"was not recorded.*first shift \(key operator\) ordered one more attempt", response.text)
    assert deployment.client.get(run) == current_run


def test_cancel_form_opened_before_a_call_became_unknown_leaves_it_resolvable(deployment, model, open_page, tmp_path):
    release_file = tmp_path / "release"
    calls = call("wait_for_file", {"path": str(release_file)}), call("send_message", {"text": "hi"})
    model.script = list(map(Reply, calls))
    run = deployment.client.submit("Cancelled too late")
    page = open_page(f"/console/runs/{run.id}")
    page.get_by_text("Cancel…").click()
    release_file.touch()
    expect(page.locator("h1")).to_contain_text("dead")
    click_and_wait(page, "Cancel this run")
    assert deployment.client.get(run).unknown_calls
    click_and_wait(page, "Overview", "link")
    page.get_by_role("link", name="with an unknown outcome").click()
    card = page.locator("section", has_text="Cancelled too late")
    card.get_by_label("It took effect").check()
    card.get_by_label("Result").fill("sent once")
    click_and_wait(card, "Record the outcome")
    assert not deployment.client.get(run).unknown_calls
    assert list_events(deployment, run, "resolve")[0]["actor"] == "on-call"
