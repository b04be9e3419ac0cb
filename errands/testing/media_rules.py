"""The Messages API's limits on images and PDFs."""

import io
from base64 import b64decode
from collections.abc import Iterator
from dataclasses import dataclass
from hashlib import sha256

from PIL import Image
from pypdf import PdfReader

from errands.testing.script import Error, Json, as_blocks

_MAX_IMAGE_BASE64_BYTES = 10_000_000
_IMAGE_FORMATS = {"image/png": "PNG", "image/jpeg": "JPEG", "image/gif": "GIF", "image/webp": "WEBP"}
_MODELS_WITH_200K_CONTEXT = ("claude-haiku-4-5", "claude-sonnet-4-5", "claude-opus-4-5")


@dataclass(frozen=True)
class _Measurement:
    page_count: int = 1
    longest_side: int = 0
    problem: str | None = None


_measurements: dict[tuple[str, str, bytes], _Measurement] = {}


def find_media_error(body: Json) -> Error | None:
    """Return the error with which the API would reject the request's images and documents, if any."""
    blocks = {
        path: block
        for index, message in enumerate(body["messages"])
        for path, block in _iterate_media(message["content"], f"messages.{index}.content")
    }
    image_sources = {path: block["source"] for path, block in blocks.items() if block["type"] == "image"}
    for path, source in image_sources.items():
        if (size := len(source.get("data", ""))) > _MAX_IMAGE_BASE64_BYTES:
            return Error(400, message=f"{path}.image.source.base64: image exceeds 10 MB maximum: {size} bytes")
    measurements = {path: _measure_block(block) for path, block in blocks.items()}
    if paths := [path for path, measurement in measurements.items() if measurement.problem]:
        message = f"{paths[0]}: Could not process {blocks[paths[0]]['type']}: {measurements[paths[0]].problem}"
        return Error(400, message=message, code="media_processing_failed", paths=paths)
    max_side = 2000 if len(image_sources) > 20 else 8000
    if paths := [path for path, measurement in measurements.items() if measurement.longest_side > max_side]:
        message = f"{paths[0]}: At least one of the image dimensions exceeds max allowed size: {max_side} pixels"
        code = "image_dimensions_too_large"
        return Error(400, message=message, code=code, paths=paths, max_side_length_pixels=max_side)
    max_pages = 100 if body["model"].startswith(_MODELS_WITH_200K_CONTEXT) else 600
    if (page_count := sum(measurement.page_count for measurement in measurements.values())) > max_pages:
        return Error(400, message=f"A maximum of {max_pages} images and PDF pages may be provided. Found {page_count}.")
    return None


def _iterate_media(content: str | list[Json], path: str) -> Iterator[tuple[str, Json]]:
    for index, block in enumerate(as_blocks(content)):
        if block["type"] == "tool_result":
            yield from _iterate_media(block.get("content", []), f"{path}.{index}.content")
        elif block["type"] == "image" or (block["type"] == "document" and block["source"]["type"] == "base64"):
            yield f"{path}.{index}", block


def _measure_block(block: Json) -> _Measurement:
    source = block["source"]
    if source["type"] != "base64":
        return _Measurement()
    key = block["type"], source["media_type"], sha256(source["data"].encode()).digest()
    if key not in _measurements:
        measure = _measure_image if block["type"] == "image" else _measure_pdf
        try:
            _measurements[key] = measure(io.BytesIO(b64decode(source["data"], validate=True)), source["media_type"])
        except Exception as error:  # Both parsers raise many unrelated exception types for corrupt input.
            _measurements[key] = _Measurement(problem=f"the data is not valid {source['media_type']}: {error}")
    return _measurements[key]


def _measure_image(file: io.BytesIO, media_type: str) -> _Measurement:
    if media_type not in _IMAGE_FORMATS:
        return _Measurement(problem=f"media_type must be one of {', '.join(_IMAGE_FORMATS)}, not {media_type}")
    with Image.open(file, formats=[_IMAGE_FORMATS[media_type]]) as image:
        image.load()
        return _Measurement(longest_side=max(image.size))


def _measure_pdf(file: io.BytesIO, media_type: str) -> _Measurement:
    if media_type != "application/pdf":
        return _Measurement(problem=f"media_type must be application/pdf, not {media_type}")
    reader = PdfReader(file)
    if reader.is_encrypted:
        return _Measurement(problem="the PDF is encrypted")
    return _Measurement(len(reader.pages), problem=None if reader.pages else "the PDF has no pages")
