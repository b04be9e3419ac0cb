"""The scripted Messages API's rules for tool schemas, media, request size, effort and call ids."""

import io
from base64 import b64encode

import anthropic
import pytest
from PIL import Image
from pypdf import PdfWriter

from errands.testing import Error, call


@pytest.fixture
def send_request(model):
    with anthropic.Anthropic(api_key="test", base_url=model.url, max_retries=0, timeout=60) as client:

        def send_request(*blocks, **fields):
            messages = [{"role": "user", "content": list(blocks) or "Go"}]
            body = {"model": "claude-sonnet-5-6", "max_tokens": 100, "messages": messages} | fields
            return client.post("/v1/messages", body=body, cast_to=object)

        yield send_request


def make_block(data, media_type):
    encoded = data if isinstance(data, str) else b64encode(data).decode()
    block_type = "image" if media_type.startswith("image/") else "document"
    return {"type": block_type, "source": {"type": "base64", "media_type": media_type, "data": encoded}}


def encode_image(width=1, height=1, format="PNG"):
    Image.new("L", (width, height)).save(file := io.BytesIO(), format)
    return file.getvalue()


def make_image(width=1, height=1):
    return make_block(encode_image(width, height), "image/png")


def make_pdf(page_count=1, password=None):
    writer = PdfWriter()
    for _ in range(page_count):
        writer.add_blank_page(72, 72)
    if password is not None:
        writer.encrypt(password, "owner")
    writer.write(file := io.BytesIO())
    return make_block(file.getvalue(), "application/pdf")


def make_history(*result_blocks, call_id="call_1"):
    result = {"type": "tool_result", "tool_use_id": call_id, "content": list(result_blocks) or "Done"}
    return [
        {"role": "user", "content": "Go"},
        {"role": "user", "content": "on"},
        {"role": "assistant", "content": [call("lookup", id="unused") | {"id": call_id}]},
        {"role": "user", "content": [result]},
    ]


def make_tools(**schema):
    return [{"name": "lookup", "input_schema": {"type": "object", **schema}}]


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        *[({keyword: [{"required": ["a"]}]}, "top level") for keyword in ("oneOf", "anyOf", "allOf")],
        ({"properties": {"a": {"type": "int"}}}, "draft 2020-12"),
        ({"properties": {"a": {"required": True}}}, "draft 2020-12"),
        ({"$schema": "http://json-schema.org/draft-07/schema#", "properties": {"a": {"items": [{}]}}}, "draft 2020-12"),
        ({"properties": {"filter[status]": {}}}, "Property keys"),
        ({"properties": {"a" * 65: {}}}, "Property keys"),
        ({"properties": {"a": {"items": {"anyOf": [{"properties": {"$top": {}}}]}}}}, "Property keys"),
        ({"$defs": {"Row": {"properties": {"": {}}}}}, "Property keys"),
    ],
)
def test_invalid_input_schema_is_rejected(model, send_request, schema, expected):
    with pytest.raises(anthropic.BadRequestError, match=expected):
        send_request(tools=make_tools(**schema))
    assert model.refused[0].startswith("tools.0.input_schema")


def test_nested_combinators_and_literal_values_are_accepted(send_request):
    properties = {"a.b-c": {"anyOf": [True, {"default": {"properties": {"$top": 1}}}]}, "properties": {"$id": "x"}}
    assert send_request(tools=make_tools(properties=properties))["stop_reason"] == "end_turn"


INVALID_MEDIA = {
    "invalid base64": make_block("not base64!", "image/png"),
    "empty image": make_block(b"", "image/png"),
    "truncated image": make_block(encode_image(900, 900)[:200], "image/png"),
    "wrong media_type": make_block(encode_image(format="JPEG"), "image/png"),
    "unsupported media_type": make_block(encode_image(format="BMP"), "image/bmp"),
    "corrupt PDF": make_block(b"%PDF-1.7 and nothing else", "application/pdf"),
    "PDF without pages": make_pdf(0),
    "encrypted PDF": make_pdf(password="secret"),
    "PDF with only an owner password": make_pdf(password=""),
}


@pytest.mark.parametrize("name", INVALID_MEDIA)
def test_invalid_media_is_rejected_with_every_path(send_request, name):
    messages = make_history(make_image(), INVALID_MEDIA[name])
    messages[1]["content"] = [INVALID_MEDIA[name], make_pdf()]
    with pytest.raises(anthropic.types.MediaProcessingFailedError) as exc_info:
        send_request(messages=messages)
    assert exc_info.value.details.paths == ["messages.1.content.0", "messages.3.content.0.content.1"]


@pytest.mark.parametrize(("image_count", "max_side"), [(2, 8000), (20, 8000), (21, 2000)])
def test_dimension_limit_depends_on_image_count(send_request, image_count, max_side):
    small_images = [make_image()] * (image_count - 1)
    send_request(messages=make_history(make_image(1, max_side), *small_images))
    with pytest.raises(anthropic.types.ImageDimensionsTooLargeError) as exc_info:
        send_request(messages=make_history(make_image(1, max_side + 1), *small_images))
    details = exc_info.value.details
    assert (details.paths, details.max_side_length_pixels) == (["messages.3.content.0.content.0"], max_side)


def test_image_size_is_measured_in_base64(send_request):
    send_request(make_block(encode_image().ljust(7_500_000), "image/png"))
    with pytest.raises(anthropic.BadRequestError, match="exceeds 10 MB"):
        send_request(make_block(encode_image().ljust(7_500_001), "image/png"))


@pytest.mark.parametrize(("model_id", "limit"), [("claude-sonnet-5-6", 600), ("claude-haiku-4-5-20251001", 100)])
def test_images_and_pdf_pages_share_one_limit(send_request, model_id, limit):
    blocks = [make_pdf(limit - 1), make_image()]
    send_request(*blocks, model=model_id)
    with pytest.raises(anthropic.BadRequestError, match=f"maximum of {limit} images and PDF pages"):
        send_request(*blocks, make_image(), model=model_id)


def test_max_request_bytes_is_reassignable(model, send_request):
    block = {"type": "text", "text": "a" * 2_000_000}
    send_request(block)
    model.max_request_bytes = 2_000_000
    with pytest.raises(anthropic.APIStatusError) as exc_info:
        send_request(block)
    assert (exc_info.value.status_code, exc_info.value.type) == (413, "request_too_large")


def test_scripted_error_has_paths(model, send_request):
    model.script = [Error(400, code="media_processing_failed", paths=["messages.0.content.0"])]
    with pytest.raises(anthropic.types.MediaProcessingFailedError) as exc_info:
        send_request()
    assert exc_info.value.details.paths == ["messages.0.content.0"]


@pytest.mark.parametrize(
    ("model_id", "effort"),
    [("claude-haiku-4-5", "low"), ("claude-haiku-4-5-20251001", "max"), ("claude-sonnet-4-6", "xhigh")],
)
def test_unsupported_effort_is_rejected(send_request, model_id, effort):
    send_request(model="claude-haiku-5-5", output_config={"effort": effort})
    with pytest.raises(anthropic.BadRequestError, match="does not support effort"):
        send_request(model=model_id, output_config={"effort": effort})


def test_call_id_pattern_applies_only_to_claude_models(send_request):
    send_request(model="kimi", messages=make_history(call_id="functions.lookup:0"))
    for model_id, call_id in [("claude-sonnet-5-6", "functions.lookup:0"), ("kimi", "")]:
        with pytest.raises(anthropic.BadRequestError, match="the id must match"):
            send_request(model=model_id, messages=make_history(call_id=call_id))
