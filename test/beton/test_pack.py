"""`spdl-nodes pack`."""

import numpy as np
import pytest
from beton_samples import by_pillow, encoded, pixels

import spdl_nodes as sn
from spdl_nodes.cli import main

JPEGS = [encoded(pixels(number)) for number in range(6)]


@pytest.fixture
def folder(tmp_path):
    for number, data in enumerate(JPEGS):
        (path := tmp_path / "images" / "ab"[number // 3] / f"{number}.jpg").parent.mkdir(
            parents=True, exist_ok=True
        )
        path.write_bytes(data)
    return tmp_path / "images"


def pack(source, *options):
    output = source.parent / "out.beton"
    assert main(["pack", str(source), str(output), "--overwrite", *options]) == 0
    return list(sn.read_beton(output))


def test_a_folder_of_classes_keeps_its_jpegs(folder, capsys):
    expected = [{"image": data, "label": number // 3} for number, data in enumerate(JPEGS)]
    assert pack(folder) == expected
    assert "Wrote 6 samples" in capsys.readouterr().out
    shuffled = pack(folder, "--shuffle")
    assert shuffled != expected and sorted(shuffled, key=expected.index) == expected


def test_a_flat_folder_has_no_labels(folder):
    samples = pack(folder / "a", "--mode", "raw")
    assert [list(each) for each in samples] == [["image"]] * 3
    np.testing.assert_array_equal(samples[2]["image"], by_pillow(JPEGS[2]))


def test_images_can_be_shrunk(folder):
    samples = pack(folder, "--max-resolution", "16", "--quality", "80")
    assert {max(by_pillow(each["image"]).shape) for each in samples} == {16}


@pytest.mark.parametrize("name", ["%d.tar", "%d.tar.gz"])
def test_shards_keep_every_member(tmp_path, name):
    mask = encoded(pixels(0), "png", "P")
    rest = [{"json": {"n": n}, "seg.png": mask, "txt": b"a"} for n in range(4)]
    samples = [
        {"jpeg" if n % 2 else "jpg": JPEGS[n], "cls": n, **each} for n, each in enumerate(rest)
    ]
    sn.write_webdataset(tmp_path / "shards" / name, samples, max_samples=3, progress=False)
    expected = [{"image": JPEGS[n], "label": n, **each} for n, each in enumerate(rest)]
    assert pack(tmp_path / "shards") == pack(tmp_path / "shards" / "*.tar*") == expected


def test_a_bad_image_is_named_or_skipped(folder, capsys):
    (folder / "b" / "4.jpg").write_bytes(JPEGS[4][:-30])
    assert main(["pack", str(folder), str(folder.parent / "out.beton")]) == 1
    assert "4.jpg" in capsys.readouterr().err and not (folder.parent / "out.beton").exists()
    assert [each["image"] for each in pack(folder, "--skip-bad")] == JPEGS[:4] + JPEGS[5:]


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["missing", "out.beton"], "missing"),
        (["images", "images/a/0.jpg"], "--overwrite"),
        (["0.tar", "1.tar", "--overwrite"], "named like a shard"),
        (["images", "out.beton", "--quality", "0"], "from 1 to 100"),
        (["images", "out.beton", "--mode", "smart"], "--smart-threshold"),
        (["images/a/0.jpg", "out.beton"], "0.jpg"),
        (["images.zip", "out.beton"], "unpack it"),
    ],
)
def test_a_mistake_is_one_message(folder, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(folder.parent)
    assert main(["pack", *arguments]) == 1
    assert message in capsys.readouterr().err
