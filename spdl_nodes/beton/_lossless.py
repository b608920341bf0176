"""Images whose values RGB would lose, such as masks and depth maps."""

import io
import os
from typing import Any

from spdl_nodes.io import File
from spdl_nodes.io._image_formats import HEADER_BYTES, detect_format
from spdl_nodes.io._image_inputs import is_pil_image

INDICES, DEPTH = "palette indices or single bits", "values of more than 8 bits"


def lost_as_rgb(value: Any) -> str | None:
    """Return `INDICES`, `DEPTH` or None. What is no image is left for the decoder to explain."""
    if is_pil_image(value):
        return _lost_of_mode(value.mode)
    if isinstance(value, str | os.PathLike):
        value = (value if isinstance(value, File) else File(value)).read()
    if not isinstance(value, bytes | bytearray | memoryview):
        return DEPTH if str(getattr(value, "dtype", "")).endswith("uint16") else None
    name = detect_format(bytes(value[:HEADER_BYTES]))
    if name == "PNG" and len(value) > 25:
        bits, has_palette = value[24], value[25] == 3
        return DEPTH if bits > 8 else INDICES if has_palette or bits == 1 else None
    if name not in ("TIFF", "BMP", "GIF", "PPM"):
        return None
    try:
        from PIL import Image

        with Image.open(io.BytesIO(value), formats=[name]) as image:
            return _lost_of_mode(image.mode)
    except Exception:  # Pillow's plugins raise many types.
        return None


def _lost_of_mode(mode: str) -> str | None:
    return INDICES if mode in ("P", "PA", "1") else DEPTH if mode[0] in "IF" else None


def as_file(image: Any) -> bytes:
    """Encode a PIL image so that it decodes to the same values."""
    is_for_png = image.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16", "I;16B")
    image.save(file := io.BytesIO(), "PNG" if is_for_png else "TIFF")
    return file.getvalue()
