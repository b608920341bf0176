"""Sources, and the device operations at the other end."""

import collections
import dataclasses
import os
import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from graphs import check, indexed
from torchvision.datasets import ImageFolder

import spdl_nodes as sn


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


class Streamed(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(3))

    def __len__(self):
        return 3


async def counting():
    for x in range(3):
        yield x


@pytest.mark.parametrize(
    "data",
    [
        [0, 1, 2],
        (0, 1, 2),
        range(3),
        np.arange(3),
        torch.arange(3),
        {2, 1, 0},
        dict.fromkeys(range(3)).keys(),
        collections.deque(range(3)),
        Streamed(),
        counting,
        lambda: range(3),
        sn.source(range(3)),
    ],
    ids=lambda data: type(data).__name__,
)
def test_source_takes(data):
    assert check(sn.source(data).map(int)) == [[0, 1, 2]] * 2


@pytest.mark.parametrize("workers", [{}, {"workers": 1, "backend": "process"}])
def test_pandas_objects_are_read_by_position(workers):
    import pandas as pd

    frame = pd.DataFrame({"path": list("abcde"), "id": 2**60 + np.arange(5), "x": np.arange(5) / 2})
    for rows in (frame.sample(frac=1, random_state=0), frame[frame.x > 0], frame.set_index("x")):
        assert list(sn.source(rows).map(dict, **workers)) == rows.to_dict("records")
        assert list(sn.source(rows.path)) == rows.path.tolist()
    assert list(sn.source(frame[["id", "x"]]))[1]["id"] == 2**60 + 1
    check(sn.source(frame).shuffle())
    with pytest.raises(ValueError, match=r"columns \['x'\] twice"):
        sn.source(frame[["x", "id", "x"]])


@pytest.mark.filterwarnings("error")
def test_a_path_given_as_a_string_is_warned_of(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    touch(tmp_path, "my train/a.jpg")
    for path in ("my train", "data/*.jpg", "s3://bucket/a.tar"):
        with pytest.warns(UserWarning, match="characters; for files, use sn.list_files"):
            sn.source(path)
    assert "".join(sn.source("text, and/or more")) == "text, and/or more"


def test_ranges_of_any_step_and_size():
    for numbers in (range(9, -9, -4), range(2**70, 2**70 + 3), range(0, 5, 2**70)):
        assert list(sn.source(numbers)) == list(numbers)


def test_a_streams_set_epoch_is_called():
    sampler = torch.utils.data.DistributedSampler(range(20), 1, 0)
    first, second = check(sn.source(sampler))
    assert first != second == list(sampler)


def test_image_folder_equals_torchvisions(tmp_path):
    touch(
        tmp_path, "b/2.JPG", "b/10.jpeg", "b/z/1.png", "b/z y/1.png", "b/z/deep/1.webp", "b/a/1.bmp"
    )
    touch(tmp_path, "B2/é.jpg", "10/a.jpg", "9/a.jpg", "9/notes.txt", "loose.jpg")
    (tmp_path / "linked").symlink_to(tmp_path / "9")
    ours, theirs = sn.image_folder(tmp_path), ImageFolder(tmp_path)
    assert ours.classes == theirs.classes
    assert [(sample["image"].path, sample["label"]) for sample in ours] == theirs.samples


def test_litter_and_link_loops_are_skipped_and_empty_classes_keep_their_number(tmp_path):
    touch(tmp_path, "a/notes.txt", "b/1.jpg", "b/._1.jpg", "b/Thumbs.db", "b/.cache/2.jpg")
    touch(tmp_path, ".ipynb_checkpoints/1.jpg", "__MACOSX/b/1.jpg", "b/@eaDir/1.jpg/thumb.jpg")
    (tmp_path / "b/loop").symlink_to(tmp_path)
    odd = os.fsencode(tmp_path) + b"/b/\xff.jpg"
    open(odd, "wb").close()
    node = pickle.loads(pickle.dumps(sn.image_folder(tmp_path)))
    assert node.classes == ["a", "b"]
    assert [(os.fsencode(s["image"]), s["label"]) for s in node] == [
        (os.fsencode(tmp_path / "b/1.jpg"), 1),
        (odd, 1),
    ]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*", ["a.wav", "b.txt", "x/C.WAV", "x/y/d.wav"]),
        ("*.wav", ["a.wav", "x/C.WAV", "x/y/d.wav"]),
        ("**/*.wav", ["a.wav", "x/C.WAV", "x/y/d.wav"]),
        ("./*.wav", ["a.wav"]),
        ("x/*.wav", ["x/C.WAV"]),
        ("x/**", ["x/C.WAV", "x/y/d.wav"]),
    ],
)
def test_list_files(tmp_path, pattern, expected):
    touch(tmp_path, "x/y/d.wav", "a.wav", "b.txt", "x/C.WAV", ".hidden.wav", "x/desktop.ini")
    assert list(sn.list_files(tmp_path, pattern)) == [sn.File(tmp_path / name) for name in expected]


def test_folder_mistakes_are_explained(tmp_path):
    touch(tmp_path, "1.jpg")
    with pytest.raises(FileNotFoundError, match="one folder for each class"):
        sn.image_folder(tmp_path)
    with pytest.raises(FileNotFoundError, match="no folder"):
        sn.image_folder(tmp_path / "missing")
    with pytest.raises(NotADirectoryError):
        sn.list_files(tmp_path / "1.jpg")
    with pytest.raises(FileNotFoundError, match=r"matches '\*.png'"):
        sn.list_files(tmp_path, "*.png")
    with pytest.raises(TypeError, match=r"sn\.concat"):
        sn.list_files(tmp_path, ["*.jpg", "*.png"])


def test_a_class_whose_link_is_broken_does_not_shift_the_labels(tmp_path):
    touch(tmp_path, "a/1.jpg", "c/1.pbm")
    assert len(sn.image_folder(tmp_path)) == 2
    (tmp_path / "b").symlink_to(tmp_path / "unmounted")
    with pytest.raises(FileNotFoundError, match="unmounted"):
        sn.image_folder(tmp_path)


def test_paths_are_packed(tmp_path):
    touch(tmp_path, "warm/up.jpg", *(f"a/{number:08}.jpg" for number in range(5000)))
    sn.image_folder(tmp_path)
    tracemalloc.start()
    node = sn.image_folder(tmp_path)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held / len(node) < 40


@dataclasses.dataclass(frozen=True)
class Boxed:
    tensor: torch.Tensor


def test_to_device_moves_nested_tensors_and_keeps_the_containers():
    Pair = collections.namedtuple("Pair", "x name")
    one = torch.ones(1)
    item = collections.OrderedDict(a=[one, Pair(one, "n")], b=Boxed(one), c=None)
    moved = next(indexed([item]).to_device("meta"))
    assert type(moved) is collections.OrderedDict
    assert moved["a"][0].is_meta and moved["a"][1].x.is_meta and moved["b"].tensor.is_meta
    assert (moved["a"][1].name, moved["c"]) == ("n", None)
    assert item["a"][0] is item["b"].tensor is one


@pytest.mark.skipif(torch.accelerator.is_available(), reason="there is an accelerator")
def test_without_an_accelerator():
    with pytest.warns(UserWarning, match="no accelerator"):
        assert next(indexed([torch.ones(1)]).pin_memory()) == 1
    with pytest.raises(RuntimeError, match="doctor"):
        next(indexed([torch.ones(1)]).to_device("cuda"))
