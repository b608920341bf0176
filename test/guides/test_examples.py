"""The classifier example, and a list of where each of the others is tested."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

ROOT = Path(__file__).parents[2]

#: Each example runs once, beside the tests of what it shows.
TESTED_BY = {
    "dask_map": "test_the_example",
    "ddp_train": "test_the_example_ends_as_if_it_had_not_been_killed",
    "finetune_lm": "test_both_loaders_fine_tune_on_the_same_tokens",
    "hf_trainer": "test_the_example_goes_on_from_its_checkpoint",
    "imagenet": "test_imagenet_validates_exactly_on_two_ranks_and_resumes_on_one",
    "lightning_resume": "test_the_example_ends_with_the_same_weights_after_a_kill",
    "multi_crop": "test_multi_crop_trains_on_ten_views_and_leaves_a_damaged_file_out",
    "pretrain_mix": "test_an_interrupted_pre_training_prints_the_same_losses",
    "recommender": "test_the_recommender_learns",
    "segmentation": "test_segmentation_learns_each_pixels_class",
    "speech_batches": "test_the_speech_example_learns",
    "train_classifier": "test_the_example_trains_a_resnet",
    "video_classifier": "test_the_example_trains_and_validates",
}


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


def test_ddp_train_without_torchrun_says_how_to_start_it(monkeypatch):
    monkeypatch.setattr("sys.argv", ["ddp_train.py", "run"])
    with pytest.raises(SystemExit, match="torchrun --standalone"):
        runpy.run_path(str(ROOT / "examples" / "ddp_train.py"))["main"]()


def test_every_example_has_a_test_and_a_row_in_the_readme():
    scripts = {path.stem for path in (ROOT / "examples").glob("*.py")}
    assert scripts == set(TESTED_BY), "test each example, and name its test in TESTED_BY"
    readme = (ROOT / "examples" / "README.md").read_text()
    # A test may run its example through a helper in the same folder.
    folders = [
        "".join(path.read_text() for path in folder.glob("*.py"))
        for folder in (ROOT / "test").iterdir()
    ]
    for script, test in TESTED_BY.items():
        assert f"]({script}.py)" in readme
        assert any(f"def {test}(" in code and script in code for code in folders), test
