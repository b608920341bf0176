"""`fields`, and the main job from a folder to a batch."""

import numpy as np
import pytest
import torch
from graphs import check, indexed, notes, pull
from PIL import Image
from torchvision import transforms
from torchvision.transforms import v2

import spdl_nodes as sn
from spdl_nodes import vision as V

AUGMENT = [V.RandomResizedCrop(96), V.RandomHorizontalFlip()]


@pytest.fixture
def folder(tmp_path):
    rng = np.random.default_rng(0)
    for number in range(22):
        (tmp_path / f"class {number % 3}").mkdir(exist_ok=True)
        small = Image.fromarray(rng.integers(0, 256, (6, 8, 3), np.uint8))
        name = f"class {number % 3}/{number}.{'png' if number == 7 else 'jpg'}"
        small.resize((120 + number, 100)).save(tmp_path / name)
    return tmp_path


def training(folder, size=8, rank=0, world_size=1, **options):
    samples = sn.image_folder(folder).shuffle().shard(rank, world_size)
    return samples.batch(size).fields(image=AUGMENT, **options)


def test_the_main_job_is_the_same_on_any_workers_and_resumes_anywhere(folder):
    node = training(folder, workers=2).prefetch(2).to_device("cpu")
    first, second = sn.testing.check_node(node, workers=(0, 1, 5), backends=["thread"])
    assert [tuple(batch["image"].shape) for batch in first] == [(n, 3, 96, 96) for n in (8, 8, 6)]
    assert (first[0]["image"].dtype, first[0]["label"].dtype) == (torch.uint8, torch.int64)
    assert first[0]["image"].is_contiguous(memory_format=torch.channels_last)
    assert not torch.equal(first[0]["image"], second[0]["image"])
    with training(folder, workers=1, backend="process") as remote:
        torch.testing.assert_close(list(remote), first, rtol=0, atol=0)


def test_batches_equal_torchvisions(folder):
    from torchvision.datasets import ImageFolder

    steps = [V.Resize(64), V.CenterCrop(60)]
    theirs = ImageFolder(folder, v2.Compose([v2.Resize(64), v2.CenterCrop(60), v2.PILToTensor()]))
    ours = sn.image_folder(folder).batch(5).fields(image=steps, workers=3)
    for batch, (images, labels) in zip(ours, torch.utils.data.DataLoader(theirs, 5), strict=True):
        assert torch.equal(batch["label"], labels)
        assert (batch["image"].int() - images).abs().max() <= 1


def test_a_samples_augmentation_does_not_depend_on_batch_size_or_world_size(folder):
    whole = torch.cat([batch["image"] for batch in training(folder)])
    for rank in (0, 1):
        part = torch.cat([batch["image"] for batch in training(folder, 3, rank, 2)])
        assert torch.equal(part, whole[rank::2])


def test_memory_is_reused_but_never_under_a_kept_view(folder):
    node = sn.image_folder(folder).repeat(40).batch(8).fields(image=AUGMENT, workers=2).prefetch()
    addresses, kept = set(), []
    for step, batch in enumerate(node):
        addresses.add(batch["image"].data_ptr())
        if step % 25 == 0:
            kept.append((batch["image"][3].numpy()[1:], batch["image"][3, 1:].clone()))
    assert len(addresses) < 55
    assert all(np.array_equal(view, copy) for view, copy in kept)


@pytest.mark.parametrize("workers", [0, 3])
def test_damaged_files_are_named_skipped_or_replaced(folder, workers):
    good = torch.cat(
        [batch["image"] for batch in sn.image_folder(folder).batch(8).fields(image=AUGMENT)]
    )
    paths = [sample["image"].path for sample in sn.image_folder(folder)]
    for place, content in ((2, b""), (9, b"garbage")):
        with open(paths[place], "wb") as file:
            file.write(content)

    def build(on_error):
        node = sn.image_folder(folder).batch(8)
        return node.fields(image=AUGMENT, workers=workers, on_error=on_error)

    with pytest.raises(sn.FormatError) as caught:
        list(build("raise"))
    assert paths[2] in str(caught.value)
    assert "stage 'fields(image)', at position 2" in notes(caught)
    rows = [row for row in range(22) if row not in (2, 9)]
    skipped = check(build("skip"))[0]
    assert [len(batch["label"]) for batch in skipped] == [7, 7, 6]
    assert torch.equal(torch.cat([batch["image"] for batch in skipped]), good[rows])
    node = build("replace")
    replaced = torch.cat([batch["image"] for batch in node])
    assert len(replaced) == 22
    assert torch.equal(replaced[rows], good[rows])
    assert [paths[f.position] in f.item for f in node.failures()] == [True, True]
    assert len(check(node)[0]) == 3


def test_defaults_and_dropped_fields(tmp_path):
    picture = Image.new("RGB", (4, 3), (9, 8, 7))
    picture.save(tmp_path / "a.png")
    (tmp_path / "a.txt").write_bytes(b"text")
    sample = {
        "file": sn.File(tmp_path / "a.png"), "pil": picture, "other": sn.File(tmp_path / "a.txt"),
        "gone": sn.File(tmp_path / "missing.jpg"), "name": "n", "none": None, "array": np.ones(2),
    }  # fmt: skip
    batch = next(indexed([sample | {"x": 1}, sample | {"x": 0.5}]).batch(2).fields(gone=None))
    assert batch["file"].shape == batch["pil"].shape == (2, 3, 3, 4)
    assert batch["file"][1, :, 0, 0].tolist() == [9, 8, 7]
    assert (batch["other"], batch["name"], batch["none"]) == ([b"text"] * 2, ["n"] * 2, [None] * 2)
    assert (batch["array"].shape, batch["x"].tolist()) == ((2, 2), [1, 0.5])
    assert "gone" not in batch


def test_callables_get_the_whole_batch(folder):
    steps = [V.Resize((8, 8)), V.Normalize([0.5] * 3, [0.5] * 3), torch.nn.Conv2d(3, 2, 1)]
    node = sn.image_folder(folder).batch(4).fields(image=steps, label=[lambda y: y + 10])
    (batch,) = pull(node, 1)
    assert (batch["image"].shape, batch["image"].requires_grad) == ((4, 2, 8, 8), False)
    assert batch["label"].tolist() == [10] * 4


def test_two_image_fields_draw_apart(folder):
    twice = sn.image_folder(folder).map(lambda sample: {"a": sample["image"], "b": sample["image"]})
    batch = next(twice.batch(4).fields(a=AUGMENT, b=AUGMENT))
    assert not torch.equal(batch["a"], batch["b"])


@pytest.mark.parametrize(
    ("build", "error", "text"),
    [
        (lambda n: n.fields(image=AUGMENT), TypeError, r"put .batch\(size\) before"),
        (lambda n: n.batch(2).fields(), ValueError, "V.CenterCrop"),
        (lambda n: n.batch(2).fields(img=AUGMENT), KeyError, "has only"),
        (lambda n: n.batch(2).fields(image=AUGMENT[0]), TypeError, "takes a list"),
        (lambda n: n.batch(2).fields(num_workers=2), TypeError, "options are .*workers"),
        (lambda n: n.batch(2).fields(image=[V.RandomHorizontalFlip]), TypeError, "brackets"),
        (lambda n: n.batch(2).fields(image=[abs, V.Resize(3)]), TypeError, "move it before"),
        (lambda n: n.batch(2).fields(image=[v2.Compose([v2.ColorJitter(1)])]), TypeError, "once"),
        (lambda n: n.batch(2).fields(image=[transforms.ToTensor()]), TypeError, "V.Normalize"),
        (lambda n: n.map(V.Resize(3), key="image"), TypeError, r"\.fields\("),
        (lambda n: n.map(len).batch(2).fields(), TypeError, "samples that are dicts"),
        (lambda n: n.batch(2).fields(image=AUGMENT).cache(), ValueError, "changes with the epoch"),
    ],
)
def test_mistakes_are_explained(folder, build, error, text):
    with pytest.raises(error, match=text):
        list(build(sn.image_folder(folder)))
