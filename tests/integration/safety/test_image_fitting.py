"""Images are scaled and re-encoded to the API's limits."""

import pytest
from PIL import Image

from errands import Attachment
from errands.toolkit.media import MAX_IMAGE_BYTES, fit_attachment
from support.sample_media import build_noise_png, decode_image, encode_image


def build_rotated_jpeg():
    exif = Image.Exif()
    exif[0x0112] = 6
    return encode_image(Image.new("CMYK", (4000, 3000), "white"), "JPEG", exif=exif)


@pytest.mark.parametrize(
    ("build_data", "expected_size"),
    [
        (lambda: build_noise_png(2000, 2000), (2000, 2000)),
        (build_rotated_jpeg, (1500, 2000)),
        (lambda: encode_image(Image.new("P", (9000, 2)), "GIF", transparency=0), (2000, 1)),
        (lambda: encode_image(Image.new("I;16", (4000, 4), 32768)), (2000, 2)),
    ],
    ids=["too many bytes", "rotated", "transparent palette", "16 bits"],
)
def test_image_is_fitted_to_the_size_and_byte_limits(build_data, expected_size):
    attachment = fit_attachment(Attachment(build_data())).attachment
    assert decode_image(attachment.to_block()).size == expected_size and len(attachment.data) <= MAX_IMAGE_BYTES
