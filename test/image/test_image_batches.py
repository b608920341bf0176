"""The decoder fills batches, from any thread."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from image_samples import assert_same, encode, fuse, noise, photo, run, run_batch

import spdl_nodes as sn
from spdl_nodes import vision as V

TRAIN = [V.RandomResizedCrop((24, 32)), V.RandomHorizontalFlip()]
MIXED = [
    encode(photo(200, 150, grain=20)),
    encode(noise(40, 90, "L")),
    encode(noise(50, 50, "RGBA"), "PNG"),
    noise(33, 44),
    np.asarray(noise(20, 20)),
]


def test_a_batch_equals_its_samples_and_is_channels_last():
    out, errors = run_batch(MIXED, *TRAIN)
    assert not errors
    for seed, value in enumerate(MIXED):
        assert_same(out[seed], run(value, *TRAIN, seed=seed))
    tensor = fuse(*TRAIN).as_tensor(out)
    assert tensor.shape == (5, 3, 24, 32)
    assert tensor.is_contiguous(memory_format=torch.channels_last)
    assert tensor.data_ptr() == out.ctypes.data


def test_the_shape_is_known_once_an_operation_fixes_it():
    assert fuse(V.Decode()).shape is None
    assert fuse(V.Resize(8), V.RandomHorizontalFlip()).shape is None
    assert fuse(V.Decode("L"), V.CenterCrop((4, 6)), V.Resize(8)).shape == (8, 12, 1)


def test_memory_that_does_not_fit_is_left_alone():
    decoder, seeds = fuse(*TRAIN), np.zeros(1, np.uint64)
    for out in (
        np.zeros((0, 24, 32, 3), np.uint8),
        np.zeros((1, 24, 32, 1), np.uint8),
        np.zeros((1, 24, 32, 3), np.float32),
        np.zeros((1, 24, 64, 3), np.uint8)[:, :, ::2],
    ):
        with pytest.raises(ValueError, match=r"does not fit|contiguous"):
            decoder.decode_into(MIXED[:1], seeds, out)
    out = np.zeros((1, 8, 8, 3), np.uint8)
    assert "batch holds 8x8" in str(decoder.decode_into(MIXED[:1], seeds, out)[0])
    assert not out.any()


def test_threads_get_the_same_bytes():
    with ThreadPoolExecutor(5) as pool:
        batches = list(pool.map(lambda _: run_batch(MIXED * 8, *TRAIN)[0].tobytes(), range(20)))
    assert set(batches) == {run_batch(MIXED * 8, *TRAIN)[0].tobytes()}


def test_python_runs_while_a_batch_decodes():
    decoder, values = fuse(V.Resize((8, 8))), [encode(noise(500, 375))] * 200
    out = np.zeros((200, 8, 8, 3), np.uint8)
    thread = threading.Thread(target=decoder.decode_into, args=(values, np.zeros(200, "u8"), out))
    thread.start()
    saw_it_half_done = False
    while thread.is_alive():
        rows_written = np.count_nonzero(list(out[:, 0, 0, 0].tobytes()))
        saw_it_half_done |= 0 < rows_written < 200
    assert saw_it_half_done


def test_fields_runs_the_operations():
    operations = [V.Resize(20), V.CenterCrop(16), V.Normalize(0.5, 0.25)]
    samples = [{"image": value} for value in MIXED]
    (batch,) = sn.source(samples).batch(5).fields(image=operations, workers=2)
    assert batch["image"].dtype == torch.float32
    for image, value in zip(batch["image"], MIXED, strict=True):
        assert_same(image.permute(1, 2, 0).numpy(), run(value, *operations))
