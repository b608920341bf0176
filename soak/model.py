"""What the data holds, as arithmetic on each sample's number. Nothing here uses spdl_nodes.

A sample is described by one line, which starts with its number.
"""

from collections.abc import Iterable

PICTURES = 240
CLASSES = 5
PICTURES_A_SHARD = 40
#: The last shard ends inside this picture.
CUT_AT = 225
DOCUMENTS = 900
ROWS = 6000
RECORDINGS = 48
VIDEOS = 10
FRAMES = 12
NUMBERS = 500
#: The width of a step of colour. A lossy codec keeps a pixel within its step.
SHADE = 16


def is_bad(number: int) -> bool:
    """Whether this sample's file is spoilt, or its function raises."""
    return number % 37 == 5


def good(count: int) -> list[int]:
    return [number for number in range(count) if not is_bad(number)]


def line(*values: object) -> str:
    return " ".join(map(str, values))


def shades(number: int) -> tuple[int, int]:
    """Return a picture's red and green, in steps."""
    return divmod(number, 16)


def pictures(numbers: Iterable[int]) -> list[str]:
    return [line(number, number % CLASSES, *shades(number)) for number in numbers]


def document(number: int) -> str:
    return line(number, "wörd " * (number * 7 % 23), "end")


def row(number: int) -> dict[str, object]:
    return {"number": number, "value": number * 3 % 1009, "name": f"row-{number}"}


def rows() -> list[str]:
    return [line(*row(number).values()) for number in range(ROWS)]


def loudness(number: int) -> int:
    return 100 + 7 * number


def recordings() -> list[str]:
    """The left channel is constant, and the right one rises by 1 a sample."""
    return [line(number, loudness(number), 1) for number in good(RECORDINGS)]


def videos() -> list[str]:
    """A video's red is its number, and its green rises by one step a frame."""
    return [line(number, number, 1) for number in good(VIDEOS)]


def numbers(these: Iterable[int]) -> list[str]:
    """Each number's array is filled with its square."""
    return [line(number, number**2) for number in these]
