"""sn.DataLoader on a stock ImageFolder gives the batches of torch's DataLoader."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Subset
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import spdl_nodes as sn

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
COUNT = 14

TRANSFORMS = {
    "classic": lambda: v1.Compose(
        [
            v1.RandomResizedCrop(96),
            v1.RandomHorizontalFlip(),
            v1.ToTensor(),
            v1.Normalize(MEAN, STD),
        ]
    ),
    "v2": lambda: v2.Compose(
        [v2.ToImage(), v2.RandomResizedCrop(96), v2.ToDtype(torch.bfloat16, scale=True)]
    ),
    "with a rest": lambda: v1.Compose(
        [v1.RandomCrop(32, padding=4), v1.RandomPerspective(), v1.ToTensor(), v1.RandomErasing()]
    ),
}


@pytest.fixture
def root(tmp_path):
    rng = np.random.default_rng(0)
    for index in range(COUNT):
        pixels = rng.integers(0, 256, (*rng.integers(40, 120, 2), 3), dtype=np.uint8)
        path = tmp_path / f"class{index % 3}" / f"{index:02}.{'jpg' if index % 5 else 'png'}"
        path.parent.mkdir(exist_ok=True)
        Image.fromarray(pixels).save(path)
    return tmp_path


def noisy(label):
    return label + torch.rand(())


def two_epochs(loader, between=lambda: None):
    torch.manual_seed(0)
    batches = list(loader)
    between()
    return [*batches, *loader, torch.get_rng_state()]


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(theirs, list):
        for our_part, their_part in zip(ours, theirs, strict=True):
            assert_same(our_part, their_part)
    else:
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, check_stride=True)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_batches_equal_torchs(root, name, workers):
    dataset = Subset(ImageFolder(root, TRANSFORMS[name](), noisy), range(1, COUNT))
    options = {"batch_size": 4, "shuffle": True, "num_workers": workers}
    ours = sn.DataLoader(dataset, **options)
    assert "fused decoding" in repr(ours)
    assert_same(two_epochs(ours), two_epochs(DataLoader(dataset, **options)))


@pytest.mark.parametrize("method", ["process", "thread"])
def test_workers_write_straight_into_the_batch(root, monkeypatch, method):
    dataset = ImageFolder(root, TRANSFORMS["classic"]())
    stack = torch.stack

    def stack_no_images(tensors, *args, **kwargs):
        assert tensors[0].ndim < 3
        return stack(tensors, *args, **kwargs)

    monkeypatch.setattr(torch, "stack", stack_no_images)
    loader = sn.DataLoader(dataset, 7, num_workers=1, worker_method=method)
    assert [len(images) for images, _ in loader] == [7, 7]


def test_on_error_skips_a_bad_file(root):
    dataset = ImageFolder(root, v1.Compose([v1.Resize((8, 8)), v1.ToTensor()]))
    expected = [dataset[index][0].tolist() for index in range(1, COUNT)]
    Path(dataset.samples[0][0]).write_bytes(b"")
    loader = sn.DataLoader(dataset, 4, on_error="skip")
    assert sorted(torch.cat([images for images, _ in loader]).tolist()) == sorted(expected)


def test_without_batching(root):
    dataset = ImageFolder(root, TRANSFORMS["classic"]())
    assert_same(*(two_epochs(kind(dataset, None)) for kind in (sn.DataLoader, DataLoader)))


@pytest.mark.parametrize("name", TRANSFORMS)
def test_threads_give_what_they_give_unfused(root, name):
    dataset = ImageFolder(root, TRANSFORMS[name](), noisy)
    options = {"batch_size": 4, "shuffle": True, "num_workers": 2, "worker_method": "thread"}
    fused, unfused = (sn.DataLoader(dataset, native=flag, **options) for flag in (True, False))
    assert "fused decoding" not in repr(unfused)
    assert_same(two_epochs(fused), two_epochs(unfused))


def test_threads_give_torchs_batches_where_nothing_is_random(root):
    dataset = ImageFolder(root, v1.Compose([v1.Resize(36), v1.CenterCrop(32), v1.ToTensor()]))
    ours = sn.DataLoader(dataset, 4, num_workers=2, worker_method="thread")
    assert_same(list(ours), list(DataLoader(dataset, 4)))


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_a_change_between_epochs_acts_as_in_torch(root, workers, persistent):
    def run(kind):
        dataset = ImageFolder(root, TRANSFORMS["classic"]())
        loader = kind(dataset, 4, num_workers=workers, persistent_workers=persistent)
        return two_epochs(loader, lambda: setattr(dataset.transform.transforms[0], "size", (8, 8)))

    assert_same(run(sn.DataLoader), run(DataLoader))


def shrink_in_worker(worker_id):
    dataset = torch.utils.data.get_worker_info().dataset
    dataset.transform = v1.Compose([v1.Resize((8 + worker_id, 8)), v1.ToTensor()])


def test_worker_init_fn_may_change_the_transform(root):
    dataset = ImageFolder(root, TRANSFORMS["classic"]())
    options = {"batch_size": 4, "num_workers": 2, "worker_init_fn": shrink_in_worker}
    assert_same(list(sn.DataLoader(dataset, **options)), list(DataLoader(dataset, **options)))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_cut_off_file_raises_pillows_error_with_its_name(root, workers):
    dataset = ImageFolder(root, TRANSFORMS["classic"]())
    path = root / "class1" / "04.jpg"
    path.write_bytes(path.read_bytes()[:900])
    with pytest.raises(OSError, match=r"(?s)image file is truncated.*04\.jpg"):
        list(sn.DataLoader(dataset, 4, num_workers=workers))
