"""Images and PDFs in submissions and tool results."""

import base64
import re
from dataclasses import dataclass, field
from typing import Any

_SIGNATURES = {
    "application/pdf": rb"%PDF-",
    "image/gif": rb"GIF8[79]a",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/png": rb"\x89PNG",
    "image/webp": rb"(?s)RIFF....WEBP",
}


@dataclass
class Attachment:
    """The bytes of a PNG, JPEG, GIF, WebP or PDF file.

    Any other format is a ValueError. The content is checked, and an image is scaled, before it enters a trail.
    """

    data: bytes = field(repr=False)
    media_type: str = field(init=False)

    def __post_init__(self) -> None:
        self.media_type = next((name for name, signature in _SIGNATURES.items() if re.match(signature, self.data)), "")
        if not self.media_type:
            raise ValueError("an attachment must be a PNG, JPEG, GIF, WebP or PDF file")

    @property
    def type(self) -> str:
        return "image" if self.media_type.startswith("image/") else "document"

    def to_block(self) -> dict[str, Any]:
        """Return a content block of the Messages API."""
        source = {"type": "base64", "media_type": self.media_type, "data": base64.b64encode(self.data).decode()}
        return {"type": self.type, "source": source}
