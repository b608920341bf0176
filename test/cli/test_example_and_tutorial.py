import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

ROOT = Path(__file__).parents[2]


class Stopped(Exception):
    pass


@pytest.fixture
def example():
    # The function's own globals: run_path returns a copy, in which a patch would have no effect.
    return runpy.run_path(str(ROOT / "examples" / "train_classifier.py"))["train"].__globals__


@pytest.fixture
def data(tmp_path):
    rng = np.random.default_rng(0)
    for split, count in ("train", 7), ("val", 3):
        for name, level in ("dark", 0), ("light", 128):
            (tmp_path / split / name).mkdir(parents=True)
            for index in range(count):
                pixels = rng.integers(level, level + 128, (48, 64, 3), dtype=np.uint8)
                Image.fromarray(pixels).save(tmp_path / split / name / f"{index}.jpg")
    return tmp_path


# An epoch is three steps, and saves after each of them and once more at its end.
@pytest.mark.parametrize("saves", [2, 3, 4], ids=["mid-epoch", "last step", "after the epoch"])
def test_the_example_ends_with_the_same_weights_after_a_stop(example, data, capsys, saves):
    def train(checkpoint):
        options = ["--epochs", "2", "--batch-size", "4", "--size", "32", "--save-every", "1"]
        arguments = [str(data), *options, "--checkpoint", str(data / checkpoint)]
        example["train"](example["parse_arguments"](arguments))
        return torch.load(data / checkpoint)

    # ResNet-18 would write 130 MB a checkpoint.
    example["resnet18"] = lambda num_classes: torch.nn.Sequential(
        torch.nn.Conv2d(3, num_classes, 32), torch.nn.Flatten()
    )
    uninterrupted = train("whole.pt")
    assert "epoch 2: validation accuracy 100.0%" in capsys.readouterr().out

    save, saved = example["save_checkpoint"], []

    def save_then_stop(*arguments):
        saved.append(save(*arguments))
        if len(saved) == saves:
            raise Stopped

    example["save_checkpoint"] = save_then_stop
    with pytest.raises(Stopped):
        train("stopped.pt")
    resumed = train("stopped.pt")
    assert f"after step {min(saves, 3)}" in capsys.readouterr().out
    assert resumed["step"] == uninterrupted["step"] == 6
    torch.testing.assert_close(resumed["model"], uninterrupted["model"], rtol=0, atol=0)


def test_the_example_trains_a_resnet(example, data, capsys):
    options = ["--epochs", "1", "--batch-size", "8", "--size", "32"]
    arguments = [str(data), *options, "--checkpoint", str(data / "last.pt")]
    example["train"](example["parse_arguments"](arguments))
    assert "epoch 1: validation accuracy" in capsys.readouterr().out
    assert torch.load(data / "last.pt")["model"]["fc.weight"].shape == (2, 512)


def test_the_tutorial_prints_what_it_says(capsys):
    runpy.run_path(str(ROOT / "tutorials" / "first_graph.py"))
    printed = dict(line.split(": ") for line in capsys.readouterr().out.splitlines())
    assert printed["squares"] == "[[0, 1, 4, 9], [16, 25, 36, 49], [64, 81]]"
    assert printed["epoch 0"] == printed["epoch 0 again"] != printed["epoch 1"]
    assert printed["batch"].startswith("torch.uint8 (4, 3, 64, 64)")
    assert printed["same after resuming"] == "[True, True, True]"
