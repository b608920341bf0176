"""What users have stored must go on working. Add files to test/frozen; never change one."""

import json
import shutil
from pathlib import Path

import numpy as np
import plain
import pytest
import torch
from graphs import indexed, stream

import spdl_nodes as sn
from spdl_nodes import vision as V
from spdl_nodes.io._marked import EncodedImage, JsonArray, JsonObject, RawImage
from spdl_nodes.nodes import cache_format

FROZEN = Path(__file__).parent / "frozen"
RAMP = {"image": np.arange(256, dtype=np.uint8).reshape(16, 16)}


def first_raw_draw(x, rng):
    return int(rng.bit_generator.random_raw() % 1000)  # NumPy keeps only this stream stable.


def filtered(items):
    return indexed(items).filter(lambda _: True)


def routed():
    branches = {0: lambda n: n.flat_map(plain.copies), 1: lambda n: n.random_map(first_raw_draw)}
    return indexed(range(16)).route(plain.is_odd, branches)


GRAPHS = {
    "small shuffle": lambda: indexed(range(12)).shuffle(seed=3),
    "large shuffle": lambda: sn.source(range(10**10)).shuffle().take(24).shard(1, 2),
    "block shuffle": lambda: stream(range(14)).shuffle(buffer=4).shard(0, 2),
    "repeat": lambda: stream(range(4)).shuffle(buffer=4).repeat(3).repeat_each(2).skip(1).take(12),
    "indexed repeat": lambda: indexed(range(300)).shuffle().repeat(2).skip(294).take(12),
    "epoch_length": lambda: stream(range(7)).shuffle(buffer=3).epoch_length(9).enumerate(),
    "sample": lambda: indexed(range(9)).sample(6, range(9), False).sample(12),
    "split": lambda: sn.concat(*(s(range(12)).split([0.5, 0.5])[0] for s in (indexed, filtered))),
    "merge": lambda: sn.merge(indexed("abcd"), indexed(range(8)), weights=[1, 2], seed=5),
    "draws": lambda: indexed(range(9)).flat_map(plain.copies).random_map(first_raw_draw, seed=2),
    "replace": lambda: indexed(range(12)).map(plain.fail_on_fives, on_error="replace"),
    "route": routed,
    "groups": lambda: (
        indexed(range(30)).batch(2, by=lambda x: x % 3).map(sum).aggregate(plain.Totals(30))
    ),
    "interleave": lambda: indexed(range(12)).interleave(plain.copies, cycle=3),
    "join": lambda: sn.join(indexed(range(9)), indexed(range(9)).shuffle(), key=abs),
    "fork": lambda: sn.zip(*stream(range(9)).cache().fork(2)),
    "fields": lambda: (
        indexed([RAMP] * 16)
        .batch(2)
        .fields(image=[V.RandomCrop(1)])
        .map(lambda b: b["image"][:, 0].flatten().tolist())
    ),
}


def as_json(value):
    return json.loads(json.dumps(value))


@pytest.mark.parametrize("name", GRAPHS)
def test_a_version_1_state_resumes_and_the_order_for_a_seed_stands(name):
    saved = json.loads((FROZEN / "states_v1.json").read_text())[name]
    node = GRAPHS[name]()
    assert as_json([list(node), list(node)]) == saved["epochs"]
    node = GRAPHS[name]()
    node.load_state_dict(saved["state after 5 of epoch 1"])
    assert as_json(list(node)) == saved["epochs"][1][5:]


def cached(folder, function):
    return [source(range(2)).map(function).cache(folder, "v1") for source in (indexed, stream)]


def sample(x):
    return {"n": (x, 0.5, b"b"), "array": np.full(2, x, "<i2"), "tensor": torch.full((1, 2), x)}


def test_a_version_1_cache_is_read(tmp_path):
    shutil.copy(FROZEN / "cache_v1.sqlite", tmp_path / "cache.sqlite")
    for node in cached(tmp_path, pytest.fail):
        assert repr(list(node)) == repr([sample(0), sample(1)])


def test_a_version_1_cache_item_keeps_the_marks_that_choose_decoders():
    encoded, raw, document, array = cache_format.decode(
        (FROZEN / "cache_marks_v1.bin").read_bytes()
    )
    assert [type(each) for each in (encoded, raw, document, array)] == [
        EncodedImage,
        RawImage,
        JsonObject,
        JsonArray,
    ]
    assert (encoded, raw.tolist(), document, array) == (b"jpeg", [[[1, 2, 3]]], {"a": [1]}, [None])


def test_every_frozen_file_is_read_by_a_test():
    tests = "".join(path.read_text() for path in FROZEN.parent.rglob("test_*.py"))
    assert [path.name for path in FROZEN.iterdir() if f'"{path.name}"' not in tests] == []
