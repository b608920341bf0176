"""`write_webdataset`, against the `webdataset` package, `tarfile` and tar."""

import gzip
import os
import subprocess
import tarfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import webdataset
from graphs import notes
from PIL import Image

import spdl_nodes as sn

write = partial(sn.write_webdataset, progress=False)
PIXELS = np.random.default_rng(0).integers(0, 256, (5, 7, 3), dtype=np.uint8)
pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")


def numbered(count):
    return [{"txt": f"é{n}", "cls": n} for n in range(count)]


def peer(shards):
    return webdataset.WebDataset(shards, shardshuffle=False)


def snapshot(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("name", ["%03d.tar", "{:03d}.tar.gz"])
def test_the_webdataset_package_decodes_every_kind_of_value(tmp_path, name):
    (tmp_path / "note").write_bytes(b"note")
    sample = {
        "__url__": "left out",
        "cls": torch.tensor(3),
        "txt": "é\n",
        "json": {"box": np.arange(2), "é": None},
        "npy": torch.eye(2),
        "npz": {"file": PIXELS},
        "png": PIXELS,
        "chw.png": torch.from_numpy(PIXELS).permute(2, 0, 1),
        "jpg": Image.new("RGBA", (8, 8), (200, 100, 50, 255)),
        "bin": sn.File(tmp_path / "note"),
        "raw": memoryview(np.arange(2, dtype="<u2")),
        "empty": b"",
        "text.json": '{"a":1}',
        "txt.gz": "hi",
        "json.gz": {"a": 1},
        "plain.txt.gz": b"hi",
        "packed.txt.gz": gzip.compress(b"hi"),
    }
    keys = ["a", "v1.0/" + "é" * 100, "c"]
    shards = write(tmp_path / name, [sample | {"__key__": key} for key in keys], max_samples=2)
    assert [Path(shard).name[:4] for shard in shards] == ["000.", "001."]
    for key, found in zip(keys, peer(shards).decode("rgb8"), strict=True):
        assert (found["__key__"], found["cls"], found["txt"]) == (key, 3, "é\n")
        assert found["json"] == {"box": [0, 1], "é": None}
        assert (found["bin"], found["raw"], found["empty"]) == (b"note", b"\0\0\1\0", b"")
        assert found["text.json"] == found["json.gz"] == {"a": 1}
        assert found["txt.gz"] == found["plain.txt.gz"] == found["packed.txt.gz"] == "hi"
        assert np.array_equal(found["npy"], np.eye(2))
        for pixels in (found["png"], found["chw.png"], found["npz"]["file"]):
            assert np.array_equal(pixels, PIXELS)
        assert np.allclose(found["jpg"], (200, 100, 50), atol=2)
    out = tmp_path / "out"
    out.mkdir()
    done = subprocess.run(["tar", "-xf", shards[0], "-C", out], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    assert (out / f"{keys[1]}.bin").read_bytes() == b"note"


def test_a_node_is_written_in_order_within_both_limits_and_read_back(tmp_path):
    sizes = [100, 5000, 100, 100, 100, 100, 30_000, 100]
    node = sn.source(sizes).map(lambda size: {"bin": bytes(size)}, workers=2)
    shards = write(tmp_path / "new", node, max_samples=3, max_bytes=8000)
    counts = []
    for shard in shards:
        with tarfile.open(shard) as archive:
            counts.append(len(archive.getmembers()))
        assert counts[-1] == 1 or os.path.getsize(shard) <= 8000
    assert counts == [2, 3, 1, 1, 1] and shards[0].endswith("new/shard-000000.tar")
    found = [(each["__key__"], len(each["bin"])) for each in sn.read_webdataset(shards)]
    assert found == [(f"{n:09}", size) for n, size in enumerate(sizes)]
    copies = write(tmp_path / "copy", sn.read_webdataset(shards), max_samples=3, max_bytes=8000)
    assert [Path(each).read_bytes() for each in copies] == [Path(s).read_bytes() for s in shards]


def test_a_plain_name_is_one_shard_and_progress_is_shown(tmp_path, capsys):
    assert len(sn.write_webdataset(tmp_path / "all.tar", numbered(5), max_samples=2)) == 1
    assert "5/5" in capsys.readouterr().err
    assert len(list(peer([str(tmp_path / "all.tar")]))) == 5


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_a_failure_leaves_the_old_shards_and_nothing_else(tmp_path, error):
    write(tmp_path, numbered(3), max_samples=1)
    before = snapshot(tmp_path)

    def samples():
        yield from numbered(9)
        assert sorted(path.name for path in tmp_path.glob("[!.]*")) == sorted(before)
        raise error

    with pytest.raises(error):
        write(tmp_path, samples(), max_samples=2, overwrite=True)
    assert snapshot(tmp_path) == before


def test_old_shards_are_kept_or_all_replaced(tmp_path):
    write(tmp_path / "a-%02d.tar", numbered(3), max_samples=1)
    for name in ("a-007.tar", "a-extra.tar", "b-01.tar", "01"):
        (tmp_path / name).touch()
    (tmp_path / "a-00.tar").unlink()
    with pytest.raises(FileExistsError, match=r"a-01\.tar.*overwrite=True"):
        write(tmp_path / "a-%02d.tar", numbered(1))
    write(tmp_path / "a-%02d.tar", numbered(1), overwrite=True)
    assert sorted(os.listdir(tmp_path)) == [
        "01",
        "a-00.tar",
        "a-007.tar",
        "a-extra.tar",
        "b-01.tar",
    ]


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ((b"", 1), "must be a dict"),
        ({"__key__": "cat.1", "cls": 1}, "no dot"),
        ({"__key__": "../a", "cls": 1}, "relative path"),
        ({"__key__": "/a", "cls": 1}, "relative path"),
        ({"__key__": "000000000", "cls": 1}, "could read as one"),
        ({"__key__": "a" * 5000, "cls": 1}, "limit of 4096"),
        ({"__key__": "a"}, "no field"),
        ({"a/b": 1}, "must be an extension"),
        ({"cls": 1, "CLS": 2}, "comes twice"),
        ({"label": None}, "cannot write a NoneType"),
        ({"npy": [object()]}, "nothing is pickled"),
        ({"png": PIXELS / 255}, "must be uint8"),
        *(({name: "a/path"}, r"sn\.File") for name in ("jpg", "WAV", "npy", "json", "nii.gz")),
        ({"txt.xz": "hi"}, "encoded bytes"),
    ],
)
def test_what_would_not_be_read_back_is_refused(tmp_path, sample, message):
    with pytest.raises((TypeError, ValueError), match=message) as caught:
        write(tmp_path, [{"cls": 0}, sample])
    assert "sample 1" in notes(caught) and not os.listdir(tmp_path)


@pytest.mark.parametrize("name", ["%d-%d.tar", "%06d.zip", "a-{000..9}.tar", "%s.tar", "a.tar.xz"])
def test_a_bad_name_is_refused(tmp_path, name):
    with pytest.raises(ValueError, match="train-%06d"):
        write(tmp_path / name, numbered(1))


def test_an_empty_source_is_an_error(tmp_path):
    with pytest.raises(ValueError, match="no samples"):
        write(tmp_path, [])


def test_a_key_may_come_again_only_in_another_shard(tmp_path):
    samples = [{"__key__": "a", "txt": ""}, {"__key__": "b", "txt": ""}, {"__key__": "a", "cls": 1}]
    with pytest.raises(ValueError, match="one shard have the __key__ 'a'"):
        write(tmp_path, samples)
    assert len(sn.read_webdataset(write(tmp_path, samples, max_samples=2))) == 3


def test_an_endless_source_is_refused(tmp_path):
    with pytest.raises(ValueError, match="never ends"):
        sn.write_webdataset(tmp_path, sn.source([{"cls": 1}]).repeat(), progress=False)
