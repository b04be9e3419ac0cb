"""Valid images and PDFs of any size."""

import base64
import io
import random

from PIL import Image
from pypdf import PdfWriter


def encode_image(image, format="PNG", **options):
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def build_png(width=1, height=1):
    return encode_image(Image.new("L", (width, height)))


def build_noise_png(width, height):
    """Incompressible: three bytes for each pixel."""
    return encode_image(Image.frombytes("RGB", (width, height), random.Random(0).randbytes(3 * width * height)))


def build_pdf(page_count=1, padding_bytes=0, password=None):
    writer = PdfWriter()
    for _ in range(page_count):
        writer.add_blank_page(72, 72)
    if padding_bytes:
        writer.add_attachment("padding", random.Random(0).randbytes(padding_bytes))
    if password:
        writer.encrypt(password)
    writer.write(buffer := io.BytesIO())
    return buffer.getvalue()


def decode_image(block):
    return Image.open(io.BytesIO(base64.b64decode(block["source"]["data"])))
