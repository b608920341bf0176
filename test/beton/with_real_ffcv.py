"""Compares with FFCV itself, which the suite does not install.

pytest test/beton/with_real_ffcv.py
"""

from importlib import import_module
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from beton_samples import PAGE, assert_same, by_pillow, encoded, pixels, sample, write
from numba_cases import CASES
from test_ffcv_as_numba import Run

import spdl_nodes as sn

pytestmark = pytest.mark.timeout(600)


def package(name):
    parts = {"F": "fields", "D": "fields.decoders", "T": "transforms", "L": "loader", "W": "writer"}
    return SimpleNamespace(**{key: import_module(f"{name}.{part}") for key, part in parts.items()})


THEIRS, OURS = package("ffcv"), package("spdl_nodes.ffcv")
# Several pages, and blobs of no bytes.
SAMPLES = [{**sample(n), "raw": pixels(n, 300, 320), "jpeg": pixels(n, 40, 48)} for n in range(21)]
ROWS = [tuple({**s, "bytes": np.frombuffer(s["bytes"], "u1")}.values()) for s in SAMPLES]


def written(by, path):
    F = by.F
    kinds = [
        F.RGBImageField(),
        F.IntField(),
        F.BytesField(),
        F.RGBImageField("jpg"),
        F.FloatField(),
    ]
    kinds += [F.JSONField(), F.NDArrayField(np.dtype("f4"), (2, 3))]
    kinds.append(F.TorchTensorField(torch.int16, (2,)))
    writer = by.W.DatasetWriter(str(path), dict(zip(SAMPLES[0], kinds, strict=True)), PAGE, 2)
    writer.from_indexed_dataset(ROWS, chunksize=2)
    return str(path)


def epoch(by, path, **options):
    loader = by.L.Loader(path, 4, 2, drop_last=False, **options)
    batches = [
        [each.numpy().copy() for each in batch] for batch in loader
    ]  # FFCV reuses their memory.
    return [np.concatenate(column) for column in zip(*batches, strict=True)]


@pytest.mark.parametrize(
    "writer, reader, os_cache", [(OURS, THEIRS, True), (OURS, THEIRS, False), (THEIRS, OURS, True)]
)
def test_files_pass_both_ways(tmp_path, writer, reader, os_cache):
    path = written(writer, tmp_path / "a.beton")
    raw, label, data, jpeg, score, notes, array, tensor = epoch(reader, path, os_cache=os_cache)
    # The two decode JPEGs differently, so each is held to what it makes of its own file.
    own = reader.W.DatasetWriter(str(tmp_path / "own"), {"jpeg": reader.F.RGBImageField("jpg")})
    own.from_indexed_dataset([(each["jpeg"],) for each in SAMPLES])
    np.testing.assert_array_equal(jpeg, *epoch(reader, own.fname))
    assert reader.F.JSONField.unpack(notes) == [each["notes"] for each in SAMPLES]
    for n, (expected, found) in enumerate(zip(SAMPLES, sn.read_beton(path), strict=True)):
        assert_same(found, {**expected, "jpeg": bytes(found["jpeg"])})
        assert (raw[n] == expected["raw"]).all() and (array[n] == expected["array"]).all()
        assert (label[n, 0], score[n, 0]) == (expected["label"], expected["score"])
        assert bytes(data[n]).startswith(expected["bytes"]) and tensor[n].tolist() == [n, -n]
        assert np.abs(jpeg[n].astype(int) - expected["jpeg"]).mean() < 2


def test_ffcv_reads_kept_jpegs_grown_pages_and_moved_pages(tmp_path):
    options = [{}, {"progressive": True}, {"mode": "L"}, {"mode": "CMYK"}, {"subsampling": 0}]
    jpegs = [encoded(pixels(n, 40, 48), **each) for n, each in enumerate(options)]
    samples = [{"image": data, "x": bytes([n + 1]) * (n * 3 << 20)} for n, data in enumerate(jpegs)]
    images, data = epoch(THEIRS, write(tmp_path / "a", samples), os_cache=False)
    for image, jpeg, row, each in zip(images, jpegs, data, samples, strict=True):
        assert np.abs(image.astype(int) - by_pillow(jpeg)).mean() < 2
        assert bytes(row).startswith(each["x"])
    path = write(tmp_path / "b", ({"x": b"%9d" % n} for n in range(140_000)), page_size=PAGE)
    (data,) = epoch(THEIRS, path, indices=[0, 70_000, 139_999])
    assert list(map(int, map(bytes, data))) == [0, 70_000, 139_999]


def test_the_same_pipelines_give_the_same_batches(tmp_path):
    path = write(tmp_path / "a", [(pixels(n, 90 + n, 120 - n), n % 4) for n in range(10)])

    def run(by):
        T, D = by.T, by.D
        poison = T.Poison(np.full((32, 32, 3), 255), np.full((32, 32), 0.3), [2, 5])
        image = [D.CenterCropRGBImageDecoder((32, 32), 0.875), T.RandomHorizontalFlip(1), poison]
        image += [T.NormalizeImage(*np.full((2, 3), 100), np.float16)]
        label = [D.IntDecoder(), T.ReplaceLabel([1], 9), T.LabelMixup(0.4, False), T.ToTensor()]
        pipelines = {"image": [*image, T.ToTensor(), T.ToTorchImage()], "label": label}
        images, labels = epoch(by, path, pipelines=pipelines)
        return images, labels[:, :2]  # The weights are random.

    for ours, theirs, tolerance in zip(run(OURS), run(THEIRS), (0.021, 0), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_allclose(ours, theirs, atol=tolerance)  # Two levels of 255.


@pytest.mark.parametrize("function, values, dtype", CASES)
def test_the_expected_arithmetic_is_numbas(function, values, dtype):
    result = import_module("numba").njit(function)(np.array([220, 3], np.uint8))
    assert (result.tolist(), result.dtype) == (values, dtype)


def test_the_seed_sets_the_draws_of_compiled_code(tmp_path):
    path = write(tmp_path / "a", [{"x": n} for n in range(4)])

    @import_module("numba").njit(nogil=True)
    def draw(batch, _):
        return batch + np.random.randint(10**9)

    def draws(code, seed):
        return [
            x.item() for (x,) in OURS.L.Loader(path, 1, seed=seed, pipelines={"x": [Run(code)]})
        ]

    for code in (draw, lambda batch, out: draw(batch, out)):
        assert draws(code, 0) == draws(code, 0) != draws(code, 1)
        assert len(set(np.diff(draws(code, 0)))) == 3
