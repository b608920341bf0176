"""`write_beton`, checked by an independent parser and by reading back."""

import io
import os

import numpy as np
import pytest
import torch
from beton_samples import (
    PAGE,
    Parsed,
    Words,
    assert_same,
    by_pillow,
    encoded,
    pixels,
    sample,
    write,
)
from PIL import Image

import spdl_nodes as sn
from spdl_nodes import beton


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.beton"


def images(path):
    return [each["image"] for each in sn.read_beton(path)]


def test_every_kind_of_field_is_inferred_and_comes_back(path):
    samples = list(map(sample, range(9)))
    write(path, samples)
    assert Parsed(path).types == [2, 1, 3, 2, 0, 5, 4, 6]
    for found, expected in zip(sn.read_beton(path), samples, strict=True):
        assert_same(found, expected)


def test_the_layout_is_that_of_ffcv(path):
    write(path, [(pixels(number, 500, 500), number) for number in range(5)], page_size=PAGE)
    file = Parsed(path)
    assert (file.version, file.page, file.count, file.table_at) == (2, PAGE, 5, 4 * PAGE)
    assert file.data[25:41] == b"image".ljust(16, b"\0")
    pointers = [PAGE, PAGE + 750_000, 2 * PAGE, 2 * PAGE + 750_000, 3 * PAGE]
    assert file.rows("<BHHQ3xq") == [(1, 500, 500, at, n) for n, at in enumerate(pointers)]
    assert file.table == [(n, at, 750_000) for n, at in enumerate(pointers)]
    assert file.data[3 * PAGE : 3 * PAGE + 750_000] == pixels(4, 500, 500).tobytes()


def test_a_samples_blobs_share_a_page_and_no_two_share_a_pointer(path):
    sizes = np.random.default_rng(0).choice([0, 0, 1, 400_000, 900_000], (40, 2))
    samples = [{"a": bytes([n]) * a, "b": bytes([n]) * b} for n, (a, b) in enumerate(sizes)]
    file = Parsed(write(path, samples, page_size=PAGE))
    assert {len(pages) for pages in file.pages} == {1}
    assert len({pointer for _, pointer, _ in file.table}) == 80
    assert list(sn.read_beton(path)) == samples


def test_pages_grow_for_a_large_sample_unless_their_size_is_given(path):
    samples = [{"x": bytes([n + 1]) * size} for n, size in enumerate([5, 7 << 20, 9 << 20, 3])]
    file = Parsed(write(path, samples))
    assert file.page == 16 << 20 and {len(pages) for pages in file.pages} == {1}
    assert list(sn.read_beton(path)) == samples
    with pytest.raises(ValueError, match=r"sample 1 has 7340032 bytes.*larger page_size"):
        write(path, samples, page_size=PAGE)


@pytest.mark.parametrize("size", [300, 1_200_000])
def test_a_source_of_unknown_length_may_have_more_rows_than_a_page_holds(path, size):
    # Descriptors fill nearly all of the first page, which spares the test 100,000 rows.
    fields = {"x": beton.BytesField(), **{f"n{n}": beton.IntField() for n in range(2000)}}
    samples = [(bytes([n + 1]) * size, *[n] * 2000) for n in range(4)]
    file = Parsed(write(path, iter(samples), fields, page_size=PAGE))
    assert min(pointer for _, pointer, _ in file.table) >= 2 * PAGE
    assert {len(pages) for pages in file.pages} == {1}
    assert [tuple(each.values()) for each in sn.read_beton(path)] == samples


def test_the_file_does_not_depend_on_workers_or_on_the_kind_of_source(tmp_path):
    samples = list(map(sample, range(12)))
    sources = {
        "list": (samples, 0),
        "threads": (samples, 3),
        "iterator": (iter(samples), 2),
        "stream": (sn.source(iter(samples)).filter(bool), 2),
        "read": (sn.read_beton(write(tmp_path / "first", samples)), 2),
    }
    files = {Parsed(write(tmp_path / n, s, workers=w)).data for n, (s, w) in sources.items()}
    assert len(files) == 1


def test_the_padding_of_rows_is_zeros_however_many_there_are(tmp_path):
    samples = [(pixels(0, 1, 1), number) for number in range(1100)]
    known, unknown = write(tmp_path / "a", samples), write(tmp_path / "b", iter(samples))
    assert (
        Parsed(known).rows("<13x3s8x") == Parsed(unknown).rows("<13x3s8x") == [(bytes(3),)] * 1100
    )


def test_a_node_gives_its_current_epoch(path):
    node = sn.source([{"x": n} for n in range(9)]).shuffle()
    node.set_epoch(3)
    assert list(sn.read_beton(write(path, node))) == list(node)


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"mode": "L"}], ids=str)
def test_a_jpeg_keeps_its_bytes(path, tmp_path, options):
    (file := tmp_path / "a.jpg").write_bytes(data := encoded(pixels(1, 30, 40), **options))
    values = [data, sn.File(file), file, str(file), np.frombuffer(data, np.uint8)]
    for field in (beton.RGBImageField(), beton.RGBImageField("jpg", max_resolution=40)):
        write(path, [(value,) for value in values], {"image": field})
        assert images(path) == [data] * 5
        assert Parsed(path).rows("<BHHQ")[0][:3] == (0, 40, 30)


def test_a_cmyk_jpeg_is_encoded_again_because_ffcv_cannot_decode_it(path):
    (stored,) = images(write(path, [{"image": encoded(pixels(1), mode="CMYK")}]))
    assert Image.open(io.BytesIO(stored)).mode == "RGB"
    assert np.abs(by_pillow(stored).astype(int) - pixels(1)).mean() < 4


def test_raw_pixels_come_from_any_kind_of_image(path):
    array = pixels(2)
    values = [array, Image.fromarray(array), torch.tensor(array).permute(2, 0, 1)]
    values += [encoded(array, "png"), np.asfortranarray(array), jpeg := encoded(array)]
    write(path, [(value,) for value in values], {"image": beton.RGBImageField("raw")})
    np.testing.assert_array_equal(images(path), [array] * 5 + [by_pillow(jpeg)])


def test_max_resolution_shrinks_only_larger_images(path):
    arrays = [pixels(0, 100, 75), pixels(1, 20, 30), pixels(2, 1, 400)]
    write(path, zip(arrays, strict=True), {"image": beton.RGBImageField("raw", 40)})
    found = images(path)
    assert [each.shape[:2] for each in found] == [(40, 30), (20, 30), (1, 40)]
    expected = Image.fromarray(arrays[0]).resize((30, 40), Image.BILINEAR)
    np.testing.assert_array_equal(found[0], expected)


def test_jpeg_mode_encodes_at_the_given_quality(path):
    noisy = pixels(0, 64, 64) + np.random.default_rng(0).integers(0, 30, (64, 64, 1), np.uint8)
    for quality in (30, 95):
        write(path, [(noisy,)], {"image": beton.RGBImageField("jpg", jpeg_quality=quality)})
        expected = by_pillow(encoded(noisy, quality=quality))
        np.testing.assert_array_equal(by_pillow(images(path)[0]), expected)


def test_smart_and_proportion_choose_for_each_image(path):
    samples = [(pixels(0, 10, 10),), (pixels(0, 10, 11),)]
    write(path, samples, {"image": beton.RGBImageField("smart", smart_threshold=300)})
    assert [row[0] for row in Parsed(path).rows("<BHHQ")] == [1, 0]
    field = beton.RGBImageField("proportion", compress_probability=0.25)
    write(path, [(encoded(pixels(0, 8, 8)),)] * 400, {"image": field})
    assert 75 < sum(row[0] == 0 for row in Parsed(path).rows("<BHHQ")) < 125


def test_a_custom_field_needs_its_class(path):
    samples = [{"words": ["", "é" * n, "x" * 700_000][: n % 4], "n": n} for n in range(9)]
    write(path, samples, {"words": Words("utf-16-le"), "n": beton.IntField()}, page_size=PAGE)
    assert Parsed(path).types == [255, 1] and max(map(len, Parsed(path).pages)) == 1
    for indexed in (True, False):
        assert list(sn.read_beton(path, custom_fields={"words": Words}, indexed=indexed)) == samples
    with pytest.raises(sn.FormatError, match=r"custom_fields={'words': MyField}"):
        len(sn.read_beton(path))


def test_values_are_converted_only_where_nothing_is_lost(path):
    fields = {"n": beton.IntField(), "a": beton.NDArrayField(np.uint8, (2,))}
    write(path, [(torch.tensor([3]), [1, 255]), (4.0, np.ones((1, 2))), (b"5", (0, 0))], fields)
    found = [(each["n"], each["a"].tolist()) for each in sn.read_beton(path)]
    assert found == [(3, [1, 255]), (4, [1, 1]), (5, [0, 0])]


BAD_SAMPLES = [
    ("label", 1.5, "not a whole number"),
    ("label", 2**63, "64 bits"),
    ("label", "7", "one number"),
    ("bytes", np.zeros(2, np.float32), "uint8"),
    ("jpeg", encoded(pixels(0))[:-40], "Cannot decode"),
    ("raw", pixels(0).astype(float), "uint8"),
    ("raw", np.zeros((1, 70_000, 3), np.uint8), "max_resolution"),
    ("notes", {1, 2}, "JSON cannot hold"),
    ("array", np.zeros((3, 2), np.float32), r"shape \(2, 3\)"),
    ("array", np.full((2, 3), 1e300), "do not fit"),
    ("sixteen_letters_", [1, 70_000], "do not fit"),
    ("extra", 1, "the first one lacks"),
]


@pytest.mark.parametrize("name, value, message", BAD_SAMPLES, ids=range(len(BAD_SAMPLES)))
def test_a_bad_sample_is_named_and_leaves_the_old_file(path, name, value, message):
    path.write_bytes(b"old")
    with pytest.raises((ValueError, TypeError, KeyError), match=message) as raised:
        write(path, [sample(0), {**sample(1), name: value}], workers=2)
    assert name == "extra" or f"field {name!r} of sample 1" in raised.value.__notes__[0]
    assert os.listdir(path.parent) == ["a.beton"] and path.read_bytes() == b"old"


@pytest.mark.parametrize(
    "arguments, options, message",
    [
        ([[]], {}, "no samples"),
        ([[], {"x": beton.IntField()}], {}, "no samples"),
        ([[1]], {}, "dict or a tuple"),
        ([[{"x": object()}]], {}, "nothing is pickled"),
        ([[{"x": np.array([None])}]], {}, "nothing is pickled"),
        ([[{"x": torch.ones(1, dtype=torch.bfloat16)}]], {}, "only NumPy's types"),
        ([[{"seventeen_letters": 1}]], {}, "16 ASCII"),
        ([[{"x": 1}], {"y": beton.IntField()}], {}, "lacks the field 'y'"),
        ([[{"x": 1}], {"x": int}], {}, "must be a field"),
        ([[{"x": 1}]], {"page_size": 4096}, "power of two from 2 MiB"),
        ([sn.source([{"x": 1}]).repeat()], {}, "never ends"),
    ],
)
def test_mistakes_are_refused(path, arguments, options, message):
    with pytest.raises((ValueError, TypeError, KeyError), match=message):
        write(path, *arguments, **options)
    assert not os.listdir(path.parent)


def test_an_old_file_is_replaced_only_on_request_or_as_ffcv_does(path):
    from spdl_nodes.ffcv.writer import DatasetWriter

    path.write_bytes(b"old")
    with pytest.raises(FileExistsError, match=r"a\.beton' exists.*overwrite=True"):
        sn.write_beton(path, samples := iter([{"x": 1}]))
    assert path.read_bytes() == b"old"
    sn.write_beton(path, samples, overwrite=True)
    assert list(sn.read_beton(path)) == [{"x": 1}]
    DatasetWriter(path, {"x": beton.IntField()}, num_workers=1).from_indexed_dataset([(2,)])
    assert list(sn.read_beton(path)) == [{"x": 2}]


def test_it_shows_progress(path, capsys):
    assert sn.write_beton(path, [{"x": 1}] * 3) == 3
    assert "3/3" in capsys.readouterr().err
