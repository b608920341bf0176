"""The ImageNet, segmentation and multi-crop examples, small and on generated data."""

import math
import re
import runpy
from pathlib import Path

import imagenet_job
import numpy as np
import pytest
import torch
from imagenet_job import EXAMPLES, SIZES, small_model
from launching import run_once
from PIL import Image
from torch import nn
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

pytestmark = pytest.mark.usefixtures("own_torch_state")


@pytest.fixture
def own_torch_state(set_torch_threads):
    set_torch_threads(1)
    with torch.random.fork_rng():
        yield


def example(name):
    # The function's own globals: run_path returns a copy, in which a patch would have no effect.
    script = runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"].__globals__
    script["get_model"] = small_model
    return script


def scores(output):
    found = re.findall(r"(\d+) images, loss ([\d.]+), top-1 ([\d.]+)%", output)
    assert found, output
    return tuple(map(float, found[-1]))


@pytest.mark.timeout(300)
def test_imagenet_validates_exactly_on_two_ranks_and_resumes_on_one(tmp_path_factory, capsys):
    folder = run_once(Path(imagenet_job.__file__), tmp_path_factory, seconds=250)
    on_two_ranks = scores((folder / "output.txt").read_text())
    model = small_model("", num_classes=3).eval()
    model.load_state_dict(torch.load(folder / "imagenet.pt")["model"])
    normalize = T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    centre = T.Compose([T.Resize(58), T.CenterCrop(56), T.ToTensor(), normalize])
    images, labels = torch.utils.data.default_collate(list(ImageFolder(folder / "val", centre)))
    logits = model(images).detach()
    top1 = round((logits.argmax(1) == labels).double().mean().item() * 100, 2)
    wanted = pytest.approx((9, nn.functional.cross_entropy(logits, labels).item(), top1), abs=2e-5)
    assert len(logits.unique(dim=0)) == 9
    assert on_two_ranks == wanted

    main = example("imagenet")["main"]
    arguments = [str(folder), *SIZES, f"--checkpoint={folder / 'imagenet.pt'}"]
    main([*arguments, "--evaluate"])
    assert scores(capsys.readouterr().out) == wanted
    main([*arguments, "--epochs=2"])
    resumed, *epochs = capsys.readouterr().out.splitlines()
    assert resumed.endswith("after step 2")
    assert epochs[-1].startswith("epoch 2: 9 images")
    assert torch.load(folder / "imagenet.pt")["schedule"]["last_epoch"] == 4


class PixelClassifier(nn.Conv2d):
    """It sees one pixel, so it can learn only if the masks stay on their images."""

    def __init__(self, num_classes, weights_backbone):
        super().__init__(3, num_classes, 1)

    def forward(self, images):
        return {"out": super().forward(images)}


def test_segmentation_learns_each_pixels_class(tmp_path, capsys):
    rng = np.random.default_rng(0)
    for name in ("images", "masks"):
        (tmp_path / name).mkdir()
    for number in range(20):
        classes = np.kron(rng.integers(0, 3, (3, 3 + number % 2)), np.ones((16, 16), int))
        pixels = np.eye(3, dtype=np.uint8)[classes] * 200
        Image.fromarray(pixels).save(tmp_path / "images" / f"{number}.jpg", subsampling=0)
        classes[:2] = 255
        Image.fromarray(classes.astype(np.uint8)).save(tmp_path / "masks" / f"{number}.png")
    script = example("segmentation")
    arguments = [str(tmp_path), "--classes=3", "--size=32", "--workers=2"]
    script["main"]([*arguments, "--epochs=1", "--batch-size=18"])
    assert "epoch 1: mean IoU 0." in capsys.readouterr().out
    script["lraspp_mobilenet_v3_large"] = PixelClassifier
    script["main"]([*arguments, "--epochs=3", "--batch-size=3", "--learning-rate=0.1"])
    assert float(capsys.readouterr().out.split()[-1]) > 0.98


def test_multi_crop_trains_on_ten_views_and_leaves_a_damaged_file_out(tmp_path, capsys):
    imagenet_job.write_images(tmp_path)
    script = example("multi_crop")
    arguments = [str(tmp_path / "train"), "--workers=2", "--batch-size=3", "--epochs=1"]
    arguments += ["--global-size=32", "--local-size=16"]
    views = next(script["make_loader"](script["parse_arguments"](arguments), "cpu"))["image"]
    assert [view.shape for view in views] == [(3, 3, 32, 32)] * 2 + [(3, 3, 16, 16)] * 8
    assert len(torch.stack(views[2:]).unique(dim=0)) == 8
    script["main"](arguments)
    report, loss = capsys.readouterr().out.rsplit(maxsplit=1)
    assert report == "epoch 1: 3 steps, loss"
    assert 0 < float(loss) < 2 * math.log(script["OUTPUTS"])
