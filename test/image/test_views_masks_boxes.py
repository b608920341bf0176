"""Views share a decode, and masks and boxes stay on the pixels that they mark."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch
from image_samples import assert_same, coordinates, encode, fuse, noise, pillow
from PIL import Image, ImageOps
from torchvision import tv_tensors
from torchvision.transforms import v2

import spdl_nodes as sn
from spdl_nodes import vision as V

MOVES = {
    "resized crop": [V.RandomResizedCrop((30, 40), interpolation="nearest")],
    "padded crop": [V.RandomCrop(60, 9, True), V.RandomHorizontalFlip(), V.RandomVerticalFlip()],
    "centre": [V.Resize(31, "nearest"), V.CenterCrop(36), V.Pad((1, 2))],
    "affine": [V.RandomAffine(30, (0.2, 0.2), (0.7, 1.4), 10)],
    "rotation": [V.RandomApply([V.RandomRotation(180, expand=True)], 0.8)],
    "quarter turn": [V.RandomRotation((90, 90), expand=True)],
}


def load(samples, **fields):
    return next(iter(sn.source(samples).batch(len(samples)).fields(**fields)))


def follow(operation, value, image, *operations, seed=0):
    return operation._follow(fuse(*operations)).decode((value, image), seed)


@pytest.mark.parametrize("moves", MOVES)
def test_a_mask_stays_on_its_pixels(moves):
    image = coordinates(64, 48) + 1
    ids = image[:, :, 1].astype(np.uint16) * 256 + image[:, :, 0]
    sample = {
        "image": encode(Image.fromarray(image), "PNG"),
        "mask": encode(Image.fromarray(ids), "PNG"),
    }
    batch = load([sample] * 20, image=MOVES[moves], mask=[V.Mask(fill=-100)], stack=False)
    for moved, mask in zip(batch["image"], batch["mask"], strict=True):
        expected = moved[1].long() * 256 + moved[0]
        assert torch.equal(mask, torch.where(expected == 0, -100, expected))


@pytest.mark.parametrize("policy", [V.RandAugment(3, 15), V.TrivialAugmentWide()], ids=repr)
def test_masks_and_boxes_follow_a_policys_geometry_and_not_its_colors(policy):
    image = np.zeros((90, 120), np.uint8)
    image[35:55, 50:80] = 200
    samples = [{"image": image, "mask": image // 200 * 7, "boxes": [[50, 35, 80, 55]]}] * 100
    batch = load(samples, image=[policy], mask=[V.Mask()], boxes=[V.Boxes()])
    assert set(batch["mask"].unique().tolist()) == {0, 7}
    assert len({tuple(box[0].tolist()) for box in batch["boxes"]}) > 10
    overlaps = []
    for moved, mask, boxes in zip(batch["image"], batch["mask"], batch["boxes"], strict=True):
        if mask.any():
            y, x = mask.nonzero().T
            left, top, right, bottom = boxes[0].tolist()
            assert left - 1.5 < x.min() and x.max() < right + 0.5
            assert top - 1.5 < y.min() and y.max() < bottom + 0.5
        if len(levels := moved.unique()) == 2:  # Neither blurred nor given a third level by a fill.
            overlaps.append(((moved[0] == levels[1]) == (mask == 7)).float().mean().item())
    assert len(overlaps) > 50 and set(overlaps) <= {0.0, 1.0}  # Solarizing may swap the two.


def test_a_mask_is_never_blended_recolored_or_erased():
    ids = np.asarray(noise(50, 40, "L")) // 128 * 20
    turn = {"degrees": (25, 25), "fill": 255}
    operations = [
        V.Resize((33, 70), "bicubic"),
        V.RandomInvert(1),
        V.GaussianBlur(5),
        V.Grayscale(),
        V.RandomRotation(interpolation="bilinear", degrees=(25, 25), fill=3),
        V.Normalize(0.5, 0.5),
        V.RandomErasing(1),
    ]
    expected = v2.RandomRotation(**turn)(Image.fromarray(ids).resize((70, 33), Image.NEAREST))
    assert_same(follow(V.Mask(fill=255), ids, encode(noise(50, 40)), *operations), expected)


def test_masks_keep_their_ids_in_every_form(tmp_path):
    ids = np.asarray(noise(9, 7, "L")) % 5
    paletted = Image.fromarray(ids).convert("P")
    paletted.putpalette([9, 9, 9, 200, 0, 0, 0, 90, 0, 200, 0, 0, 1, 2, 3])
    paletted.save(tmp_path / "mask.png", transparency=0)
    wide = ids.astype(np.uint16) * 16_000
    forms = [
        (ids, [tmp_path / "mask.png", sn.File(str(tmp_path / "mask.png")), paletted]),
        (ids, [encode(paletted, format) for format in ("PNG", "BMP", "TIFF")]),
        (ids, [encode(Image.fromarray(ids).convert("RGB"), "PNG"), torch.tensor(ids)[None].long()]),
        (wide, [encode(Image.fromarray(wide), "PNG"), wide.astype(">u2"), wide.tolist()]),
        (ids * np.int64(10**9), [ids * np.int64(10**9)]),
        (ids > 2, [ids > 2, encode(Image.fromarray(ids > 2), "PNG")]),
    ]
    for expected, values in forms:
        for value in values:
            actual = follow(V.Mask(), value, noise(9, 7), V.RandomHorizontalFlip(1))
            assert actual.dtype == np.int64
            assert_same(actual, expected[:, ::-1], type(value))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("exif", [False, True])
def test_followers_describe_the_image_as_it_is_decoded(format, exif, tmp_path):
    turned = Image.Exif()
    turned[0x0112] = 6
    noise(30, 20).save(path := tmp_path / "image", format, exif=turned)
    image = ImageOps.exif_transpose(Image.open(path)) if exif else Image.open(path)
    operations = V.Decode(exif=exif), V.RandomHorizontalFlip(1)
    mask = noise(*image.size, "L")
    assert_same(follow(V.Mask(), mask, path, *operations), ImageOps.mirror(mask))
    boxes = follow(V.Boxes(), [0, 0, 5, 6], path, *operations)
    assert boxes.tolist() == [[image.width - 5, 0, image.width, 6]]


def box_call(rng):
    size, angle = rng.integers(40, 90, 2).tolist(), float(rng.integers(-50, 50))
    calls = [
        ("Resize", {"size": size}),
        ("CenterCrop", {"size": (39, 36)}),  # Where it pads, torchvision's boxes miss its pixels.
        ("Pad", {"padding": rng.integers(0, 9, 4).tolist()}),
        ("RandomHorizontalFlip", {"p": 1}),
        ("RandomVerticalFlip", {"p": 1}),
        ("RandomRotation", {"degrees": (angle, angle)}),
        ("RandomAffine", {"degrees": (angle, angle), "scale": (1.25, 1.25), "shear": (9, 9)}),
    ]
    return calls[rng.integers(len(calls))]


@pytest.mark.parametrize("format", ["XYXY", "XYWH", "CXCYWH"])
def test_boxes_equal_torchvisions(format):
    rng, compared = np.random.default_rng(0), 0
    for _ in range(50):
        corners = np.sort(rng.uniform(0, (80, 60), (6, 2, 2)), axis=1).reshape(6, 4)
        boxes = tv_tensors.BoundingBoxes(corners, format="XYXY", canvas_size=(60, 80))
        boxes = expected = v2.ConvertBoundingBoxFormat(format)(boxes)
        calls, is_left = [box_call(rng) for _ in range(3)], np.ones(6, bool)
        for name, given in calls:
            expected = getattr(v2, name)(**given)(expected)
            corners = v2.ConvertBoundingBoxFormat("XYXY")(expected).numpy()
            is_left &= (corners[:, 2:] - corners[:, :2] > 1e-9).all(1)
        operations = (getattr(V, name)(**given) for name, given in calls)
        actual = follow(V.Boxes(format=boxes.format), boxes, noise(80, 60), *operations)
        np.testing.assert_allclose(actual, expected.numpy() * is_left[:, None], atol=1e-3)
        compared += is_left.sum()
    assert 200 < compared < 300


@pytest.mark.parametrize("moves", MOVES)
def test_a_box_bounds_its_object(moves):
    image = np.zeros((48, 64), np.uint8)
    image[16:32, 22:42] = 1
    samples = [{"image": image, "boxes": np.array([[22, 16, 42, 32]])}] * 20
    batch = load(samples, image=MOVES[moves], boxes=[V.Boxes()], stack=False)
    for moved, boxes in zip(batch["image"], batch["boxes"], strict=True):
        if moved.any():
            y, x = moved[0].nonzero().T
            expected = [x.min(), y.min(), x.max() + 1, y.max() + 1]
            np.testing.assert_allclose(boxes[0], expected, atol=1.5)


def test_labels_stay_with_their_boxes():
    rows = [[0, 0, 4, 4, 11], [8, 8, 13, 30, 22], [3, 10, 6, 12, 33], [7, 7, 7, 7, 44]]
    samples = [{"image": noise(20, 20), "boxes": each} for each in (rows, [])]
    every, none = load(samples, image=[V.CenterCrop(10)], boxes=[V.Boxes()])["boxes"]
    assert every.dtype == torch.float32 and none.shape == (0, 4)
    assert every.tolist() == [
        [0, 0, 0, 0, 11],
        [3, 3, 8, 10, 22],
        [0, 5, 1, 7, 33],
        [2, 2, 2, 2, 44],
    ]
    large, _ = load(samples, image=[V.CenterCrop(10)], boxes=[V.Boxes(min_size=2)])["boxes"]
    assert large.tolist() == [[3, 3, 8, 10, 22]]


def test_views_share_what_comes_before_and_draw_apart():
    data = encode(Image.fromarray(coordinates(60, 50)), "PNG")
    before = V.RandomCrop(30)
    views = V.Views([], [V.RandomCrop(8)], [V.RandomCrop(8)], [V.Grayscale()])
    whole, first, second, grey = load(
        [{"image": data}] * 12, image=[before, views, V.ToDtype(torch.half)]
    )["image"]
    assert torch.equal(whole.byte(), load([{"image": data}] * 12, image=[before])["image"])
    assert grey.shape == (12, 1, 30, 30) and first.dtype == torch.half
    assert not torch.equal(first, second)
    for crops in (first, second):
        for crop, image in zip(crops, whole, strict=True):
            x, y = (crop[:2, 0, 0] - image[:2, 0, 0]).int().tolist()
            assert torch.equal(crop, image[:, y : y + 8, x : x + 8])


def test_views_decode_once(monkeypatch):
    opened = Mock(wraps=Image.open)
    monkeypatch.setattr(Image, "open", opened)
    data = encode(noise(20, 20), "BMP")
    views = load([{"image": data}], image=[V.Views(*[[V.CenterCrop(20)]] * 5)])["image"]
    assert len(views) == 5 and opened.call_count == 1
    assert_same(views[4][0].permute(1, 2, 0), pillow(data))


def test_masks_and_boxes_follow_each_view():
    image = np.zeros((40, 50), np.uint8)
    image[10:25, 20:32] = 1
    samples = [{"image": image, "mask": image, "boxes": [[20, 10, 32, 25]]}] * 8
    views = V.Views([V.RandomCrop(36)], [V.RandomCrop(30), V.RandomVerticalFlip()])
    batch = load(
        samples, image=[V.RandomHorizontalFlip(), views], mask=[V.Mask()], boxes=[V.Boxes()]
    )
    for images, masks, boxes in zip(*batch.values(), strict=True):
        assert torch.equal(masks, images[:, 0].long())
        for mask, box in zip(masks, boxes, strict=True):
            y, x = mask.nonzero().T
            assert box.tolist() == [[x.min(), y.min(), x.max() + 1, y.max() + 1]]


IMAGE = noise(9, 7)
ON_ANOTHER_CANVAS = tv_tensors.BoundingBoxes([[0, 0, 1, 1]], format="XYXY", canvas_size=(9, 7))


@pytest.mark.parametrize(
    ("operation", "value", "error", "message"),
    [
        (V.Mask(), noise(7, 9, "L"), sn.FormatError, r"\(9, 7\), but the image's .* \(7, 9\)"),
        (V.Mask(), encode(IMAGE, "PNG"), sn.FormatError, "RGB values, not ids"),
        (V.Mask(), encode(IMAGE.convert("L")), sn.FormatError, "it is JPEG"),
        (V.Mask(), encode(IMAGE.convert("L"), "PNG")[:70], sn.FormatError, "cut off"),
        (V.Mask(), b"", sn.FormatError, "empty"),
        (V.Mask(), np.zeros((7, 9)), TypeError, "integers or bools"),
        (V.Mask(), np.zeros((3, 7, 9), int), sn.FormatError, "3 planes"),
        (V.Mask(), np.full((7, 9), 2**40), sn.FormatError, "over 32 bits"),
        (V.Mask(dtype=torch.uint8), np.full((7, 9), 256), sn.FormatError, "wider dtype"),
        (V.Boxes(), [[5, 5, 2, 2]], ValueError, "check format="),
        (V.Boxes(), [[0, 0, 1, float("nan")]], ValueError, "must be finite"),
        (V.Boxes(), [[0, 0, 1]], ValueError, r"\(K, 4\)"),
        (V.Boxes(), [[0, 0, 1, 1, 2**24 + 1]], ValueError, "field of its own"),
        (V.Boxes(), b"[[0, 0, 1, 1]]", TypeError, "parse them"),
        (V.Boxes(), ON_ANOTHER_CANVAS, ValueError, "canvas of"),
    ],
)
def test_bad_values_are_refused(operation, value, error, message):
    with pytest.raises(error, match=message):
        follow(operation, value, IMAGE, V.CenterCrop(4))


def test_a_bad_mask_skips_its_whole_sample():
    samples = [{"image": IMAGE, "mask": np.full((7, 9 + (i == 1)), i), "id": i} for i in range(3)]
    batch = load(
        samples, image=[V.CenterCrop(4)], mask=[V.Mask(dtype=torch.uint8)], on_error="skip"
    )
    assert batch["mask"].dtype == torch.uint8 and batch["image"].shape == (2, 3, 4, 4)
    assert batch["mask"][:, 0, 0].tolist() == batch["id"].tolist() == [0, 2]


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: V.Mask(fill=300, dtype=torch.uint8), ValueError, "fill must be from 0 to 255"),
        (lambda: V.Mask(dtype=torch.float32), ValueError, "dtype must be"),
        (lambda: V.Mask(255), TypeError, "like must be"),
        (lambda: V.Boxes(format="XYWHR"), ValueError, "format must be"),
        (lambda: V.Boxes(min_size=0), ValueError, "min_size must be"),
        (lambda: V.Views(V.Resize(8)), TypeError, "a list of operations for each"),
        (lambda: V.Views([[V.Resize(8)]]), TypeError, "unpack"),
        (
            lambda: load([{}], image=[V.Normalize(0, 1), V.Views([V.Resize(8)])]),
            ValueError,
            "move Normalize after",
        ),
    ],
)
def test_mistakes_are_reported_when_built(build, error, message):
    with pytest.raises(error, match=message):
        build()
