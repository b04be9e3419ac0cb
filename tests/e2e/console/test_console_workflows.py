"""Operators' workflows in Chromium."""

import re
import time
from pathlib import Path

from console_helpers import click_and_wait
from playwright.sync_api import expect

from errands.testing import Reply, call
from errands.testing.process import wait_until
from support.trail_queries import count_states, list_events

CONFIG = Path(__file__).with_name("errands.toml")


def open_mobile_page(open_page, path):
    return open_page(path, java_script_enabled=False, viewport={"width": 360, "height": 700})


def test_bulk_redrive_finishes_the_500_previewed_dead_letters_within_a_minute(deployment, model, open_page):
    model.script = [Reply(*[call("echo_text", {"text": "again"})] * 3), "Done."]
    deployment.client.submit_many(["Loop"] * 500, agent="batch", tenant="redrive")
    wait_until(lambda: count_states(deployment, tenant="redrive") == {"dead": 500})
    started_at = time.monotonic()
    page = open_page("/console/dead-letters?tenant=redrive")
    group = page.locator(".dead-letter-group", has_text="batch")
    expect(group).to_contain_text("called echo_text with the same input 3 times")
    click_and_wait(group, "Redrive…", "link")
    page.get_by_label("Turns").fill("5")
    page.get_by_label("each second").fill("500")
    deployment.run("Dies after the preview", agent="batch", tenant="redrive")
    click_and_wait(page, "Redrive 500 runs")
    expect(page.get_by_role("status")).to_contain_text("Redrove 500 runs")
    wait_until(lambda: count_states(deployment, tenant="redrive") == {"succeeded": 500, "dead": 1})
    assert time.monotonic() - started_at < 60
    (redrive,) = list_events(deployment, deployment.client.page(tenant="redrive", state="succeeded").runs[0], "redrive")
    assert (redrive["by"], redrive["actor"], redrive["limits"]["max_turns"]) == ("operator", "on-call", 5)


def test_bulk_cancel_records_the_actor(deployment, model, open_page):
    model.script = [Reply(call("echo_text", {"text": "again"}))]
    run = deployment.run("Reaches max_turns", agent="batch", tenant="cancel")
    page = open_page("/console/dead-letters?agent=batch&tenant=cancel")
    click_and_wait(page, "Cancel…", "link")
    click_and_wait(page, "Cancel 1 run")
    assert wait_until(lambda: list_events(deployment, run, "cancel"))[0]["actor"] == "on-call"


def test_denial_works_on_mobile_without_javascript(deployment, model, open_page):
    order = "x" * 20_000 + "the end"
    model.script = [Reply(call("refund_order", {"order": order})), "Done."]
    run = deployment.run("Long input")
    page = open_mobile_page(open_page, "/console/approvals")
    card = page.locator("section", has_text="Long input")
    assert order in card.inner_text()
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    card.get_by_label("Note").fill("too much")
    click_and_wait(card, "Deny")
    wait_until(lambda: deployment.client.get(run).answer)
    assert "too much" in model.requests[1].results[0]["content"]


def test_resolution_requires_a_result_on_mobile_without_javascript(deployment, model, open_page):
    model.script = [Reply(call("send_message", {"text": "hi"})), "Done."]
    run = deployment.run("Send a greeting")
    page = open_mobile_page(open_page, "/console/approvals")
    card = page.locator("section", has_text="Send a greeting")
    card.get_by_label("It took effect").check()
    click_and_wait(card, "Resolve and redrive")
    expect(page.get_by_role("alert")).to_contain_text("enter the result")
    expect(page.get_by_label("It took effect")).to_be_checked()
    page.get_by_label("Result for the model").fill("sent once")
    click_and_wait(page, "Resolve and redrive")
    wait_until(lambda: deployment.client.get(run).answer)
    assert model.requests[1].results[0]["content"] == "sent once"


def test_redaction_erases_content_but_keeps_decisions_on_mobile_without_javascript(deployment, model, open_page):
    model.script = [Reply(call("refund_order", {"order": "7"})), Reply(call("send_message", {"text": "hi"})), "Done."]
    run = deployment.run("A private goal")
    page = open_mobile_page(open_page, f"/console/runs/{run.id}")
    page.get_by_label("Note").fill("too much")
    click_and_wait(page, "Deny")
    wait_until(lambda: deployment.client.get(run).unknown_calls)
    page.reload()
    page.get_by_label("It took effect").check()
    page.get_by_label("Result for the model").fill("sent once")
    click_and_wait(page, "Resolve and redrive")
    wait_until(lambda: deployment.client.get(run).answer)
    page.reload()
    page.get_by_text("Redact…").click()
    page.get_by_label("Erase it permanently").check()
    click_and_wait(page, "Redact this run")
    expect(page.locator("#turns")).to_contain_text("refund_order was denied by on-call")
    assert not re.search("private|too much|sent once", page.content())


def test_filter_form_narrows_the_runs_and_updates_the_url(deployment, model, open_page):
    deployment.run("Matching", agent="batch", metadata={"ticket": 7})
    deployment.run("Other", agent="batch", metadata={"ticket": 8})
    page = open_page("/console")
    click_and_wait(page, "Runs", "link")
    page.get_by_label("Agent").select_option("batch")
    page.get_by_label("Metadata").fill("ticket=7")
    page.get_by_label("Since").fill("2020-01-02T03:04")
    click_and_wait(page, "Filter")
    expect(page).to_have_url(re.compile(r"runs\?agent=batch&since=2020-01-02T03%3A04&metadata.ticket=7$"))
    expect(page.locator("tbody tr")).to_contain_text(["Matching"])
    assert page.locator("tbody tr").count() == 1


def test_pause_resume_and_webhook_retry_are_listed_as_interventions(deployment, model, open_page):
    page = open_page("/console")
    agent_row = page.locator("#agents tr", has_text="batch")
    agent_row.get_by_text("Pause…").click()
    click_and_wait(agent_row, "Pause batch")
    expect(agent_row).to_contain_text("An operator has paused the agent.")
    expect(page.locator("#interventions")).to_contain_text("on-call (key operator)")
    deployment.client.submit("Queued during the pause", agent="batch", webhook="billing")
    click_and_wait(agent_row, "Resume")
    wait_until(deployment.client.failing_webhooks)
    page.reload()
    click_and_wait(page, "Retry now")
    expect(page.get_by_role("status")).to_contain_text("Retrying billing: 1 due now")
    expect(page.locator("#interventions tbody tr")).to_contain_text(["Retry billing", "Resume batch", "Pause batch"])
