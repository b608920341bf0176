"""Every parser takes any buffer, gives a view of it, and keeps it alive."""

import gc
import mmap
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
from format_samples import is_view_of, noise

from fuzz import writers as w
from spdl_nodes import io
from spdl_nodes.io._buffers import map_file

PAYLOAD = noise(4000)
NPY = w.npy(np.frombuffer(PAYLOAD, np.int32))
PARSERS = {
    "wav": (w.riff(w.wav_format(), w.chunk(b"data", PAYLOAD)), io.load_wav),
    "npy": (NPY, io.load_npy),
    "npz": (w.zip_of([("a.npy", NPY)]), lambda file: io.load_npz(file)["a"]),
    "tar": (w.tar([("a", PAYLOAD)]), lambda file: next(io.iter_tar(file))[1]),
    "tfrecord": (w.tfrecord([PAYLOAD]), lambda file: next(io.iter_tfrecord(file))),
}
pytestmark = pytest.mark.parametrize(("file", "parse"), PARSERS.values(), ids=PARSERS)


def anonymous_map(file):
    mapped = mmap.mmap(-1, len(file))
    mapped.write(file)
    return mapped


def test_any_buffer_gives_a_view(file, parse):
    array = np.frombuffer(bytearray(file), np.uint8)
    unaligned = memoryview(b"x" + file)[1:]
    for buffer in file, unaligned, bytearray(file), anonymous_map(file), array, array.view(np.int8):
        result = parse(buffer)
        assert result.tobytes() == PAYLOAD and is_view_of(result, buffer)
        assert memoryview(result).readonly == memoryview(buffer).readonly
    assert is_view_of(parse(array[None]), array)
    assert is_view_of(parse(torch.from_numpy(array)), array)
    assert parse(array.repeat(2)[::2]).tobytes() == PAYLOAD


def test_a_view_outlives_the_callers_reference(file, parse):
    buffer = np.frombuffer(file, np.uint8).copy()
    alive, result = weakref.ref(buffer), parse(buffer)
    from_tensor = parse(torch.tensor(buffer))
    del buffer
    assert alive() is not None
    assert result.tobytes() == from_tensor.tobytes() == PAYLOAD
    del result
    if alive():
        gc.collect()
    assert alive() is None


def test_memory_cannot_be_taken_from_under_a_view(file, parse):
    mapped, growable = anonymous_map(file), bytearray(file)
    results = parse(mapped), parse(growable)
    with pytest.raises(BufferError):
        mapped.close()
    with pytest.raises(BufferError):
        growable.clear()
    del results
    mapped.close()


def test_files_hold_no_descriptor(file, parse, tmp_path):
    path = tmp_path / "file"
    path.write_bytes(file)
    results = [parse(map_file(path)), parse(io.File(path))]
    assert str(path) not in [opened.path for opened in psutil.Process().open_files()]
    path.unlink()
    assert [result.tobytes() for result in results] == [PAYLOAD] * 2


def test_threads_share_a_buffer(file, parse):
    with ThreadPoolExecutor(4) as pool:
        assert all(result.tobytes() == PAYLOAD for result in pool.map(parse, [file] * 200))


def test_what_is_no_buffer_is_refused(file, parse):
    with pytest.raises(TypeError, match=r"got str; for a path, pass sn\.File"):
        parse("data.bin")
    with pytest.raises(TypeError, match="Python objects"):
        parse(np.array([file], object))
