"""A decoded video frame, in the form that `csrc/image/parse.cpp` parses."""

from typing import Any, NamedTuple

from numpy.typing import NDArray


class Picture(NamedTuple):
    """A frame's samples as the codec gave them, and how to show them."""

    #: Y, Cb and Cr: uint8, or uint16 above 8 bits. Chroma may have half the width and the height.
    planes: tuple[NDArray[Any], ...]
    bits: int
    #: "bt601", "bt709" or "bt2020".
    matrix: str
    full_range: bool
    #: 1 to 8, as in EXIF.
    orientation: int
    #: The video's upright (height, width). A frame of another size is scaled to it.
    size: tuple[int, int]
