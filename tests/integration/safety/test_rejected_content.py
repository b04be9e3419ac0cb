"""Nothing that a tool returns, and no content that the API rejects, makes a run impossible to finish."""

import json
from pathlib import Path

import pytest

from errands import Attachment
from errands.errors import Invalid
from errands.testing import Error, Reply, call, thinking
from support.sample_media import build_noise_png, build_pdf, build_png, decode_image
from support.trail_queries import list_events, list_observations

CONFIG = Path(__file__).with_name("errands.toml")
SCREENSHOT = call("get_screenshot", {"width": 10, "height": 10})
URL_IMAGE = {"type": "image", "source": {"type": "url", "url": "https://files.example/signed"}}


def count_blocks(request, type):
    return json.dumps(request.body["messages"]).count(f'"type": "{type}"')


def test_tall_images_are_scaled_so_that_any_number_fit_in_a_request(deployment, model):
    model.script = [Reply(*[call("get_screenshot", {"width": 1280, "height": 9000})] * 21), "Done."]
    assert deployment.run("Look.").answer == "Done."
    assert {decode_image(result["content"][0]).size for result in model.requests[-1].results} == {(284, 2000)}


@pytest.mark.parametrize(
    ("input", "cause"),
    [
        ({"length": 200}, "cannot be decoded"),
        ({"password": "secret"}, "is encrypted"),
        ({"page_count": 601}, "1 to 600 pages"),
        ({"megabytes": 13}, "12,000,000 bytes at most"),
        ({"megabytes": 9, "count": 3}, "past 30 MB"),
        ({"count": 601}, "600 images and PDF pages"),
        ({"count": 2, "page_count": 400}, "600 images and PDF pages"),
    ],
)
def test_file_over_a_limit_is_an_error_observation_that_keeps_the_text(deployment, model, input, cause):
    model.script = [Reply(call("get_pdfs", input)), "Done."]
    assert deployment.run("Read.").answer == "Done."
    [result] = model.requests[-1].results
    assert result["is_error"] and cause in result["content"] and result["content"].endswith("The documents:")


@pytest.mark.parametrize("call_counts", [[3], [1, 1, 1]], ids=["parallel", "successive"])
def test_only_the_file_that_exceeds_the_request_size_is_an_error(deployment, model, call_counts):
    model.script = [*(Reply(*[call("get_pdfs", {"megabytes": 9})] * count) for count in call_counts), "Done."]
    run = deployment.run("Read.", limits={"max_cost_usd": 100})
    assert run.answer == "Done." and [step.is_error for step in list_observations(deployment, run)] == [
        False,
        False,
        True,
    ]


def test_submitted_image_is_scaled(deployment, model):
    assert deployment.run("Look.", attachments=[Attachment(build_png(9000, 900))]).answer == "Done."
    assert decode_image(model.requests[0].body["messages"][0]["content"][0]).size == (2000, 200)


def test_unusable_attachment_is_rejected_at_submission(deployment):
    for files, cause in (
        ([build_pdf(), build_noise_png(50, 50)[:500]], "attachments.1: .* cannot be decoded"),
        ([build_png(10_000, 10_000)], "attachments.0: .* 10000x10000"),
        ([build_pdf(400), build_pdf(400)], "attachments.1: .* 600"),
    ):
        with pytest.raises(Invalid, match=cause):
            deployment.client.submit("Look.", attachments=list(map(Attachment, files)))


@pytest.mark.parametrize(
    ("error", "expected_paths"),
    [
        (Error(400, code="media_processing_failed", paths=["messages.2.content.0.content.0"]), [(2, 0, 0)]),
        (Error(400, message="messages.4.content.0.tool_result.content.0.image.source: bad"), [(4, 0, 0)]),
        (Error(400, message="Could not process image"), [(4, 0, 0)]),
        (Error(400, message="Unable to download the file. Please verify the URL"), [(0, 0)]),
        (Error(403, code="organization_media_urls_disabled"), [(0, 0)]),
        (Error(413), [(0, 0), (2, 0, 0)]),
        (Error(400, message="prompt is too long: 1000001 tokens"), [(0, 0), (2, 0, 0)]),
    ],
)
def test_rejected_media_is_omitted_with_all_earlier_thinking(deployment, model, error, expected_paths):
    replies = [Reply(thinking(f"Step {turn}."), SCREENSHOT) for turn in range(3)] + ["Done."]
    model.script = lambda request: error if (request.turn, request.attempt) == (2, 0) else replies[request.turn]
    # The run is claimed again after the omission, so the last request is rebuilt from the trail.
    run = deployment.run(str(error), attachments=[URL_IMAGE], limits={"max_turns": 3})
    assert deployment.wait_until_settled(deployment.client.redrive(run)).answer == "Done."

    [omission] = list_events(deployment, run, "omission")
    assert omission["paths"] == ["messages." + ".content.".join(map(str, path)) for path in expected_paths]
    retried_request, last_request = model.requests[-2:]
    assert (count_blocks(retried_request, "image"), count_blocks(retried_request, "thinking")) == (
        3 - len(expected_paths),
        0,
    )
    assert json.dumps(retried_request.body).count("image was omitted") == len(expected_paths)
    assert count_blocks(last_request, "thinking") == 1
    assert all(step.content[0]["type"] == "image" for step in list_observations(deployment, run))


def test_provider_request_size_limit_omits_the_oldest_media(deployment, model):
    model.script = [*[Reply(thinking("Next."), call("get_pdfs", {"megabytes": 1}))] * 3, "Done."]
    default_limit, model.max_request_bytes = model.max_request_bytes, 3_000_000
    try:
        run = deployment.run("Read.", limits={"max_cost_usd": 100})
    finally:
        model.max_request_bytes = default_limit
    assert run.answer == "Done." and count_blocks(model.requests[-1], "document") == 1
    assert len(model.refused) == 1
    model.refused.clear()


def test_thinking_that_is_bound_to_another_conversation_is_omitted(deployment, model):
    model.script = [
        Reply(thinking("Hm.") | {"signature": "foreign"}, SCREENSHOT),
        Reply(thinking("So."), SCREENSHOT),
        "Done.",
    ]
    run = deployment.run("Look.")
    assert run.answer == "Done." and [event["cause"] for event in list_events(deployment, run, "omission")] == [
        "thinking"
    ]
    assert (count_blocks(model.requests[-1], "thinking"), count_blocks(model.requests[-1], "image")) == (1, 2)
    assert "bound to a different conversation" in model.refused.pop()


@pytest.mark.parametrize("status", [400, 404])
def test_model_is_notified_when_the_api_rejects_its_container(deployment, model, status):
    def script(request):
        if "container" in request.body:
            return Error(status, message="Container box has expired")
        return request.text if request.turn else Reply(SCREENSHOT, delta={"container": {"id": "box"}})

    model.script = script
    assert "container has expired" in deployment.run("Compute.").answer


def test_error_without_a_path_omits_only_media_of_the_type_that_it_names(deployment, model):
    def script(request):
        if request.turn and count_blocks(request, "document"):
            return Error(400, message="Could not process PDF")
        return "Done." if request.turn else Reply(call("get_pdfs"), SCREENSHOT)

    model.script = script
    assert deployment.run("Read.").answer == "Done." and count_blocks(model.requests[-1], "image") == 1


def test_redrive_restores_omitted_media_when_omission_did_not_help(deployment, model):
    model.script = [Error(400, message="prompt is too long")]
    run = deployment.run("Read.", attachments=[Attachment(build_pdf())])
    assert (run.reason, count_blocks(model.requests[-1], "document")) == ("context_full", 0)
    model.script = ["Done."]
    assert deployment.wait_until_settled(deployment.client.redrive(run)).answer == "Done."
    assert count_blocks(model.requests[-1], "document") == 1


def test_download_timeout_is_retried_before_anything_is_omitted(deployment, model):
    error = Error(400, message="The request timed out while trying to download the file.")
    model.script = lambda request: "Done." if request.attempt else error
    assert deployment.run("Look at the slow URL.", attachments=[URL_IMAGE]).answer == "Done."
    assert count_blocks(model.requests[-1], "image") == 1


def test_rejected_document_in_a_web_fetch_result_becomes_a_fetch_error(deployment, model):
    fetch = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_fetch", "input": {}}
    content = {"type": "web_fetch_result", "content": Attachment(build_pdf()).to_block()}
    result = {"type": "web_fetch_tool_result", "tool_use_id": "srvtoolu_1", "content": content}

    def script(request):
        if count_blocks(request, "document"):
            return Error(400, code="media_processing_failed", paths=["messages.1.content.1.content.content"])
        return "Done." if request.turn else Reply(fetch, result, SCREENSHOT)

    model.script = script
    assert deployment.run("Fetch.").answer == "Done."
    assert count_blocks(model.requests[-1], "web_fetch_tool_result_error") == 1


def test_model_is_notified_when_scaling_makes_an_image_unreadable(deployment, model):
    model.script = [Reply(call("get_screenshot", {"width": 1280, "height": 30_000})), "Done."]
    deployment.run("Look.")
    assert "from 1280x30000 px" in model.requests[-1].results[0]["content"][1]["text"]


def test_unrelated_rejection_omits_nothing(deployment, model):
    model.script = [Reply(thinking("Hm."), SCREENSHOT), Error(400, message="max_tokens: see the documentation")]
    run = deployment.run("Look.")
    assert (run.reason, list_events(deployment, run, "omission")) == ("model_rejected", [])


def test_dataframe_reaches_the_model_untruncated(deployment, model):
    model.script = [Reply(call("get_table")), "Done."]
    deployment.run("Count.")
    expected = [{"id": id, "note": "x" * 80, "ratio": 1 / 3} for id in range(100)]
    assert json.loads(model.requests[-1].results[0]["content"]) == expected


def test_tool_and_approval_rule_receive_the_original_property_names(deployment, model):
    def script(request):
        [name] = next(tool for tool in request.body["tools"] if tool["name"] == "list_orders")["input_schema"][
            "properties"
        ]
        return request.results[0]["content"] if request.turn else Reply(call("list_orders", {name: request.goal}))

    model.script = script
    assert deployment.run("open").answer == '{"filter[status]":"open"}'
    assert deployment.run("deleted").state == "waiting"
