"""Making images and PDFs acceptable to the Messages API. These functions are CPU-bound, so call them in a thread."""

import base64
import io
from collections.abc import Sequence
from typing import Any, NamedTuple

lazy import pypdf
lazy from PIL import Image, ImageOps

from errands.toolkit.attachment import Attachment

# The API accepts 8000 px in a request with up to 20 images, but an image stays in the history as more are added.
MAX_IMAGE_SIDE_PIXELS = 2000
MAX_SOURCE_IMAGE_PIXELS = 80_000_000
MAX_IMAGE_BYTES = 3_750_000  # 5 MB in base64
_MIN_LEGIBLE_SCALE = 0.2
MAX_PDF_BYTES = 12_000_000
MAX_MEDIA_COUNT = 600
"""Images and PDF pages in one request."""


class MediaError(ValueError):
    """An image or PDF that the Messages API would reject."""

    def __init__(self, message: str, *location: int) -> None:
        super().__init__(message)
        self.location = location


class FittedAttachment(NamedTuple):
    attachment: Attachment
    page_count: int = 1
    note: str = ""
    """For the model, if scaling has removed so much that it should ask for a part instead."""


def fit_attachment(attachment: Attachment) -> FittedAttachment:
    """Scale an image down if necessary. Raises MediaError."""
    try:
        if attachment.type == "image":
            return _fit_image(attachment)
        return FittedAttachment(attachment, _count_pdf_pages(attachment.data))
    except MediaError:
        raise
    except Exception as error:  # Both libraries raise many types for a corrupt file.
        raise MediaError(f"the {attachment.media_type} file cannot be decoded ({type(error).__name__})") from None


def fit_blocks(blocks: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """A submission's content blocks, with each inline file fitted. A MediaError's `location` is the block's index."""
    fitted_blocks, total_page_count = [], 0
    for index, block in enumerate(blocks):
        if block["source"]["type"] == "base64":
            try:
                attachment, page_count, _ = fit_attachment(Attachment(base64.b64decode(block["source"]["data"])))
            except MediaError as error:
                raise MediaError(str(error), index) from None
            if (total_page_count := total_page_count + page_count) > MAX_MEDIA_COUNT:
                raise MediaError(f"a request may have {MAX_MEDIA_COUNT} images and PDF pages in total", index)
            block = block | attachment.to_block()
        fitted_blocks.append(block)
    return fitted_blocks


def _fit_image(attachment: Attachment) -> FittedAttachment:
    with Image.open(io.BytesIO(attachment.data), formats=[attachment.media_type.removeprefix("image/")]) as source:
        if source.width * source.height > MAX_SOURCE_IMAGE_PIXELS:
            size = f"{source.width}x{source.height}"
            raise MediaError(f"an image may have {MAX_SOURCE_IMAGE_PIXELS:,} pixels at most, but this one is {size}")
        source.load()
        if max(source.size) <= MAX_IMAGE_SIDE_PIXELS and len(attachment.data) <= MAX_IMAGE_BYTES:
            return FittedAttachment(attachment)
        image = ImageOps.exif_transpose(source)
    if image.mode == "I;16":  # A direct conversion would clip every value above 255 to white.
        image = image.point(lambda value: value / 256)
    image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    scale = min(MAX_IMAGE_SIDE_PIXELS / max(image.size), 1)
    width, height = (max(round(side * scale), 1) for side in image.size)
    image = image.resize((width, height))
    data = _encode_image(image, "JPEG" if attachment.media_type == "image/jpeg" else "PNG", quality=90)
    while len(data) > MAX_IMAGE_BYTES:
        data = _encode_image(image, "WEBP", quality=80, method=0)
        image = image.reduce(2)  # For the next iteration, if even lossy compression was not enough.
    note = f"[The image was scaled down from {source.width}x{source.height} px, so small text may be unreadable.]"
    return FittedAttachment(Attachment(data), note=note if scale < _MIN_LEGIBLE_SCALE else "")


def _encode_image(image: Image.Image, format: str, **options: int) -> bytes:
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def _count_pdf_pages(data: bytes) -> int:
    if len(data) > MAX_PDF_BYTES:
        raise MediaError(f"a PDF may have {MAX_PDF_BYTES:,} bytes at most, but this one has {len(data):,}")
    reader = pypdf.PdfReader(io.BytesIO(data))
    if reader.is_encrypted:
        raise MediaError("the PDF is encrypted")
    if not 0 < (page_count := len(reader.pages)) <= MAX_MEDIA_COUNT:
        raise MediaError(f"a PDF must have 1 to {MAX_MEDIA_COUNT} pages, but this one has {page_count:,}")
    return page_count
