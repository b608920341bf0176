"""`read_beton`: sound files, files from FFCV itself, and damaged ones."""

import gzip
import json
import lzma
import os
import pickle
import random
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from beton_samples import PAGE, Parsed, assert_same, by_pillow, encoded, pixels, sample, write
from graphs import run_script
from servers import serve

import spdl_nodes as sn
from spdl_nodes import vision as V
from spdl_nodes.storage import ObjectChanged

FROZEN = Path(__file__).parents[1] / "frozen"
SAMPLES = list(map(sample, range(6)))


@pytest.fixture
def path(tmp_path):
    return Path(write(tmp_path / "a.beton", SAMPLES, page_size=PAGE))


def patch(path, offset, data):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)


def test_a_frozen_file_that_ffcv_wrote_is_read(tmp_path):
    """ffcv 1.0.2 wrote `sample(0)` to `sample(5)` with two workers, so its table is unsorted."""
    packed = FROZEN / "ffcv_v2.beton.xz"
    (plain := tmp_path / "a.beton").write_bytes(lzma.decompress(packed.read_bytes()))
    for node in (sn.read_beton(plain), sn.read_beton(packed)):
        for found, expected in zip(node, SAMPLES, strict=True):
            assert np.abs(by_pillow(found["jpeg"]).astype(int) - expected["raw"]).mean() < 3
            assert_same(found, {**expected, "jpeg": bytes(found["jpeg"])})


def test_the_writer_still_gives_its_frozen_file(tmp_path):
    frozen = FROZEN / "written_v2.beton.xz"
    jpegs = [each["jpeg"] for each in sn.read_beton(frozen)]
    samples = [{**each, "jpeg": jpeg} for each, jpeg in zip(SAMPLES, jpegs, strict=True)]
    written = Parsed(write(tmp_path / "a.beton", samples, page_size=PAGE))
    assert written.data == lzma.decompress(frozen.read_bytes())


@pytest.mark.parametrize("indexed", [True, False])
def test_it_keeps_the_promises_of_a_node(tmp_path, indexed):
    for file in range(2):
        samples = [{"n": 3 * file + n, "data": b"x" * n} for n in range(3)]
        write(tmp_path / f"{file}.beton", samples, page_size=PAGE)
    node = sn.read_beton(tmp_path / "*.beton", indexed=indexed).shuffle().map(dict)
    epochs = sn.testing.check_node(node, workers=[2], backends=["thread"])
    assert sorted(each["n"] for each in epochs[1]) == list(range(6))


def test_a_remote_file_streams_and_resumes(path):
    with serve(path.parent) as server, sn.read_beton(f"{server.url}/a.beton") as node:
        found = [next(node), next(node)]
        with sn.read_beton(f"{server.url}/a.beton") as resumed:
            resumed.load_state_dict(node.state_dict())
            found += resumed
    for each, expected in zip(found, SAMPLES, strict=True):
        assert_same(each, expected)


def test_a_compressed_file_streams(path):
    (packed := path.with_suffix(".gz")).write_bytes(gzip.compress(path.read_bytes(), 1))
    for found, expected in zip(sn.read_beton(packed), SAMPLES, strict=True):
        assert_same(found, expected)


@pytest.mark.parametrize("way", ["mapped", "read", "after a map", "streamed"])
def test_fields_decodes_every_kind_by_default(tmp_path, way):
    arrays = [pixels(n, 16, 24) for n in range(4)]
    stored = [array if n % 2 else encoded(array) for n, array in enumerate(arrays)]
    notes = [{"a": [1]}, {"b": []}, [1, 2], None]
    samples = [{**SAMPLES[n], "image": stored[n], "notes": notes[n]} for n in range(4)]
    path = write(tmp_path / "a.beton", samples)
    node = sn.read_beton(path, mmap=way != "read", indexed=way != "streamed")
    node = node.map(dict) if way == "after a map" else node
    batch = next(node.batch(4).fields(raw=None, jpeg=[V.CenterCrop(8)], workers=2))
    expected = [each if n % 2 else by_pillow(each) for n, each in enumerate(stored)]
    np.testing.assert_array_equal(batch["image"].permute(0, 2, 3, 1), expected)
    assert batch["notes"] == notes and batch["bytes"] == [each["bytes"] for each in samples]
    assert torch.equal(batch["label"], torch.arange(4) - 3) and "raw" not in batch
    assert batch["array"].shape == (4, 2, 3) and batch["jpeg"].shape == (4, 3, 8, 8)


def test_samples_are_ordinary_values_to_other_operations(path, tmp_path):
    node = sn.read_beton(path)
    assert type(next(node)["raw"].max()) is np.uint8
    expected, cached = next(node.batch(1).fields()), node.cache().batch(1).fields()
    on_disk = node.cache(tmp_path / "cache").batch(1).fields()
    for batch, *_ in (cached, cached, on_disk, on_disk):
        assert torch.equal(batch["raw"], expected["raw"]) and batch["notes"] == expected["notes"]
        assert torch.equal(batch["jpeg"], expected["jpeg"])
    assert next(node.batch(1).collate())["raw"].shape == (1, *SAMPLES[0]["raw"].shape)


def test_worker_processes_map_the_file_for_themselves(path):
    def crops(**options):
        with (
            sn.read_beton(path).batch(6).fields(raw=[V.RandomCrop(9)], jpeg=None, **options) as node
        ):
            return next(node)["raw"]

    assert torch.equal(crops(), crops(workers=1, backend="process"))


def test_kept_samples_are_the_users_own(path):
    node = sn.read_beton(path)
    kept = list(node)
    batches = list(node.batch(1).fields(jpeg=None))
    kept[0]["raw"] += 1
    kept[0]["array"] += 1
    assert_same(next(iter(pickle.loads(pickle.dumps(sn.read_beton(path))))), SAMPLES[0])
    os.truncate(path, 0)
    assert_same(kept[1], SAMPLES[1])
    np.testing.assert_array_equal(batches[1]["raw"][0].permute(1, 2, 0), SAMPLES[1]["raw"])


def test_a_mapped_file_that_is_cut_between_batches_is_an_error(path):
    node = sn.read_beton(path).batch(1).fields(raw=[V.CenterCrop(8)], jpeg=None, bytes=None)
    list(node)
    os.truncate(path, 100)
    with pytest.raises(ObjectChanged, match="beton has changed"):
        list(node)


def test_reading_does_not_import_torch_into_workers():
    script = "import spdl_nodes.beton._files; print('torch' in sys.modules)"
    assert run_script(script, fresh=True).strip() == "False"


ROW = struct.calcsize("<13x3xq16x13x3xd16xQQ")
ARRAY_ARGUMENTS = 24 + 1041 * 6 + 17
DAMAGE = {
    "version": (lambda file: (0, b"\3"), "not a .beton of version 2"),
    "page size": (lambda file: (4, b"\1"), "not a .beton"),
    "huge count": (lambda file: (15, b"\x7f"), "samples do not match its size"),
    "lower count": (lambda file: (8, b"\5"), "more than its 5 samples"),
    "higher count": (lambda file: (8, b"\7"), "of sample 6"),
    "unfinished": (lambda file: (16, bytes(8)), "did not finish"),
    "type": (lambda file: (24, b"\x09"), "unknown type 9"),
    "name": (lambda file: (25, b"label\0"), "comes twice"),
    "shape": (lambda file: (ARRAY_ARGUMENTS, b"\3"), "'array' of sample 0"),
    "objects": (lambda file: (ARRAY_ARGUMENTS + 264, b'[["", "|O8"]]'), "plain array"),
    "width": (lambda file: (file.rows_at + 2 * ROW + 1, b"\1"), "'raw' of sample 2"),
    "mode": (lambda file: (file.rows_at, b"\2"), "'raw' of sample 0"),
    "pointer": (lambda file: (file.rows_at + 5, b"\1"), "'raw' of sample 0"),
    "blob size": (lambda file: (file.table_at + 2 * 24 + 23, b"\xff"), "outside the file's pages"),
    "json": (lambda file: (file.data.index(json.dumps("boxes").encode()), b"}"), "not JSON"),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_damage_is_named(path, name):
    change, message = DAMAGE[name]
    patch(path, *change(Parsed(path)))
    for indexed in (True, False):
        with pytest.raises(sn.FormatError, match=f"a.beton: .*{message}"):
            list(sn.read_beton(path, indexed=indexed))


@pytest.mark.parametrize("count, table_at", [(2**25, None), (6, 2 * PAGE)])
def test_a_wrong_header_does_not_get_a_large_file_read(path, count, table_at):
    file, hole = Parsed(path), 24 << 28
    patch(path, file.table_at + hole, file.data[file.table_at :])
    patch(path, 8, struct.pack("<QQ", count, table_at or file.table_at + hole))
    with pytest.raises(sn.FormatError, match="do not match its table"):
        len(sn.read_beton(path))
    path.unlink()


def test_a_file_cut_anywhere_is_refused(path):
    file = Parsed(path)
    for size in (len(file.data) - 1, len(file.data) - 24, file.table_at, PAGE + 9, 2000, 23, 0):
        os.truncate(path, size)
        with pytest.raises(sn.FormatError, match="fetch or write the file again"):
            len(sn.read_beton(path))


@pytest.mark.parametrize("indexed", [True, False])
def test_skipping_gives_what_comes_before_the_damage(path, indexed):
    patch(path, *DAMAGE["width"][0](Parsed(path)))
    node = sn.read_beton(path, on_error="skip", indexed=indexed)
    assert [each["label"] for each in node] == [-3, -2]
    assert len(node.failures()) == 1


def test_seeded_mutations_give_a_format_error_or_samples(path):
    file, rng, refused = Parsed(path), random.Random(0), 0
    blobs_end = max(pointer + size for _, pointer, size in file.table)
    regions = [
        (0, 24),
        (ARRAY_ARGUMENTS, ARRAY_ARGUMENTS + 24),
        (ARRAY_ARGUMENTS + 256, ARRAY_ARGUMENTS + 280),
        *((24 + 1041 * number, 24 + 1041 * number + 2) for number in range(8)),
        *[(file.rows_at, file.rows_at + 6 * ROW)] * 4,
        *[(file.table_at, len(file.data))] * 4,
        (PAGE, blobs_end),
    ]
    rounds = int(os.environ.get("SPDL_NODES_MUTATIONS", 200))
    for number in range(rounds):
        offsets = [rng.randrange(*rng.choice(regions)) for _ in range(rng.choice([1, 1, 3]))]
        for offset in offsets:
            patch(path, offset, bytes([rng.choice([0, 1, 2, 6, 128, 255, rng.randrange(256)])]))
        try:
            # An index waits for the clock to tick, so most rounds stream.
            node = sn.read_beton(path, indexed=number % 6 == 0).batch(1).fields()
            assert len(list(node)) == 6
        except sn.FormatError:
            refused += 1
        for offset in offsets:
            patch(path, offset, file.data[offset : offset + 1])
    assert rounds / 2 < refused < rounds
