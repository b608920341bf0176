"""An ImageNet-like folder of JPEGs, cut from the real photographs that scikit-image ships."""

import random
from importlib.util import find_spec
from pathlib import Path

COUNT = 2048
# Colour photographs that are inside scikit-image's wheel, so that nothing is downloaded.
SOURCES = (
    "astronaut.png",
    "chelsea.png",
    "coffee.png",
    "hubble_deep_field.jpg",
    "ihc.png",
    "motorcycle_left.png",
    "motorcycle_right.png",
    "rocket.jpg",
)
# Gives files of about 90 KB, as ImageNet's are at this size.
QUALITY = 96


def write_photos(root: Path, count: int | None = None) -> None:
    """Write `count`, or `COUNT`, crops of about 500x375, in one class folder a photograph."""
    from PIL import Image

    package = find_spec("skimage")
    if package is None:
        raise ModuleNotFoundError("the photos come from scikit-image: pip install scikit-image")
    folder = Path(package.origin).parent / "data"
    photos = [Image.open(folder / name).convert("RGB") for name in SOURCES]
    rng = random.Random(0)
    for index in range(count or COUNT):
        label = index % len(photos)
        photo = photos[label]
        size = rng.randint(480, 520), rng.randint(360, 390)
        scale = min(photo.width / size[0], photo.height / size[1]) * rng.uniform(0.8, 0.99)
        width, height = size[0] * scale, size[1] * scale
        left, top = rng.uniform(0, photo.width - width), rng.uniform(0, photo.height - height)
        crop = photo.resize(size, Image.LANCZOS, box=(left, top, left + width, top + height))
        path = root / Path(SOURCES[label]).stem / f"{index:05}.jpg"
        path.parent.mkdir(exist_ok=True)
        crop.save(path, quality=QUALITY)


def list_photos(root: Path) -> list[tuple[str, int]]:
    """Return each file's path and class number."""
    return [
        (str(path), label)
        for label, folder in enumerate(sorted(root.iterdir()))
        for path in sorted(folder.iterdir())
    ]
