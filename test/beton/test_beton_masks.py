"""Fields that `write_beton` chooses keep a mask's ids."""

import io

import numpy as np
import pytest
from beton_samples import pixels, write
from PIL import Image

import spdl_nodes as sn
from spdl_nodes import vision as V

IMAGE, IDS = pixels(0, 4, 5), np.arange(20, dtype=np.uint8).reshape(4, 5)


def paletted(colours):
    image = Image.fromarray(IDS).convert("P")
    image.putpalette(colours)
    return image


def saved(image, kind="png"):
    image.save(file := io.BytesIO(), kind)
    return file.getvalue()


GREY_PALETTE, COLOURED = paletted(np.repeat(IDS * 9, 3).tolist()), paletted(range(60))
DEEP = Image.fromarray(IDS.astype(np.uint16) * 300)


def masks(path):
    return next(sn.read_beton(path).batch(1).fields(image=[V.Decode()], mask=[V.Mask()]))["mask"]


@pytest.mark.parametrize("form", ["pil", "bytes", "png", "tiff"])
@pytest.mark.parametrize(
    "mask", [GREY_PALETTE, COLOURED, DEEP, Image.fromarray(IDS), Image.fromarray(IDS > 7)]
)
def test_ids_come_back(tmp_path, mask, form):
    value = mask if form == "pil" else saved(mask)
    if form in ("png", "tiff"):
        mask.save(value := tmp_path / f"mask.{form}")
    path = write(tmp_path / "a", [{"mask": value, "image": IMAGE}])
    np.testing.assert_array_equal(masks(path)[0], np.asarray(mask))


def test_a_picture_with_a_palette_is_still_an_image(tmp_path):
    for name in ("image", "png"):
        path = write(tmp_path / name, [{name: saved(COLOURED)}] * 2)
        np.testing.assert_array_equal(next(sn.read_beton(path))[name], COLOURED.convert("RGB"))


@pytest.mark.parametrize("name, later", [("mask", COLOURED), ("image", saved(DEEP))])
def test_a_later_sample_loses_nothing_unless_asked(tmp_path, name, later):
    samples = [{name: IMAGE}, {name: later}]
    with pytest.raises(ValueError, match="BytesField to keep"):
        write(tmp_path / "a", samples)
    assert len(sn.read_beton(write(tmp_path / "a", samples, {name: sn.beton.RGBImageField()}))) == 2


def test_a_mask_stored_as_colours_is_explained(tmp_path):
    fields = dict.fromkeys(("image", "mask"), sn.beton.RGBImageField())
    with pytest.raises(sn.FormatError, match=r"colours, not ids.*BytesField"):
        masks(write(tmp_path / "a", [(IMAGE, COLOURED)], fields))
