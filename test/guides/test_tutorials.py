"""Each tutorial runs as it is, in an empty folder, and shows what its text says."""

import re
import runpy
from itertools import accumulate
from pathlib import Path
from types import SimpleNamespace

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.ops import masks_to_boxes

TUTORIALS = Path(__file__).parents[2] / "tutorials"


@pytest.fixture
def tutorial(request, tmp_path, monkeypatch, capsys):
    """The variables of the tutorial that the test is named after, with its output as `printed`."""
    name = request.node.name.removeprefix("test_")
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    request.addfinalizer(lambda: plt.close("all"))
    variables = runpy.run_path(str(TUTORIALS / f"{name}.py"), run_name="__main__")
    with Image.open(f"{name}.png") as picture:
        assert np.asarray(picture.convert("L")).std() > 10
    assert {path.suffix for path in tmp_path.iterdir()} == {".png"}
    return SimpleNamespace(**variables, printed=capsys.readouterr().out)


def test_every_tutorial_has_a_test_and_a_picture_in_the_readme():
    readme = (TUTORIALS / "README.md").read_text()
    pictures = [TUTORIALS / path for path in re.findall(r"\((pictures/.+?)\)", readme)]
    assert sorted(pictures) == sorted(TUTORIALS.glob("pictures/*"))
    assert {path.stem for path in pictures} == {path.stem for path in TUTORIALS.glob("*.py")}
    for picture in pictures:
        assert f"test_{picture.stem}" in globals()
        assert f"]({picture.stem}.py)" in readme


def test_first_graph(tutorial):
    assert "squares: [[0, 1, 4, 9], [16, 25, 36, 49], [64, 81]]" in tutorial.printed
    assert tutorial.orders["epoch 0"] == tutorial.orders["epoch 0 again"]
    assert tutorial.orders["epoch 0"] != tutorial.orders["epoch 1"]
    assert tutorial.before + tutorial.after == list(tutorial.make_loader())
    assert "at position 2, on 'three'" in tutorial.printed
    assert "kept: [1, 2, 4]\nskipped: 'three'" in tutorial.printed


def test_images(tutorial):
    assert "batch: torch.uint8 (4, 3, 96, 96)" in tutorial.printed
    for name, repeats in ("validation", True), ("crop, flip", False):
        assert torch.equal(*tutorial.batches[name]["image"].chunk(2)) == repeats
    assert (tutorial.batches["MixUp"]["label"] > 0).sum(1).tolist() == [2] * 8
    marked = tutorial.marked
    torch.testing.assert_close(
        torch.cat(marked["boxes"]), masks_to_boxes(marked["mask"]), rtol=0, atol=2
    )


def test_resume(tutorial):
    assert tutorial.printed.count(": True\n") == 3
    assert sorted(tutorial.together.flatten().int().tolist()) == list(range(48))
    assert [len(batches) for batches in tutorial.steps] == [2, 2, 3, 3]


def test_text_packing(tutorial):
    padding = tutorial.padding
    assert padding["batch"] > 0.5 > 0.1 > padding["bucket"] > padding["pack"]
    text_bytes = {
        sum(int((batch["tokens"] < 256).sum()) for batch in batches)
        for batches in tutorial.epochs.values()
    }
    assert len(text_bytes) == 1
    assert tutorial.row["positions"].tolist() == [0, 1, 2, 0, 1, 2, 0, 1]


def test_custom_node(tutorial):
    assert re.search("Forgetful fails: .*resumed after", tutorial.printed)
    tutorial.clips.set_epoch(0)
    starts = [0, *accumulate(clip["seconds"] + 1 for clip in tutorial.clips)][:-1]
    assert tutorial.starts["Timeline"] == starts != tutorial.starts["Forgetful"]


def test_bottleneck(tutorial):
    assert "same batches: True" in tutorial.printed
    alone, threads, processes = (stats for stats, _ in tutorial.runs.values())
    assert alone["map(download)"].mean >= 0.04
    assert threads.bottleneck == "map(parse)"
    assert (processes["map(parse)"].backend, processes["map(parse)"].items) == ("process", 64)
