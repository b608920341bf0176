"""`V.MixUp`, `V.CutMix`, `V.RandomChoice`, and the steps after `V.ToDevice`."""

from unittest import mock

import numpy as np
import pytest
import torch
from field_samples import Noise, as_tensor, column, picture, pictures
from graphs import check, indexed
from torchvision.transforms import v2

from spdl_nodes import vision as V

WHOLE = V.CenterCrop((12, 16))
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
NORMALIZE = V.Normalize(MEAN, STD)
MIXUP, CUTMIX = V.MixUp(num_classes=5), V.CutMix(num_classes=5)


def batches(*steps, count=5, size=5, passes=1, **lists):
    return (
        indexed(pictures(count)).repeat(passes).batch(size).fields(image=[WHOLE, *steps], **lists)
    )


def with_parameters(transform, parameters, batch):
    with mock.patch.object(transform, "make_params", return_value=parameters):
        return transform(batch["image"], batch["label"])


def box_of(mixed, plain):
    rows, columns = (mixed != plain).any(0).any(0).nonzero(as_tuple=True)
    if not len(rows):
        return 0, 0, 0, 0
    return int(columns.min()), int(rows.min()), int(columns.max()) + 1, int(rows.max()) + 1


def test_mixup_equals_torchvisions_given_its_share():
    plain = next(batches(NORMALIZE))
    for batch in batches(NORMALIZE, MIXUP, passes=4):
        share = {"lam": batch["label"][0, 0].item()}
        wanted = with_parameters(v2.MixUp(num_classes=5), share, plain)
        torch.testing.assert_close((batch["image"], batch["label"]), wanted, rtol=0, atol=1e-6)
        assert batch["image"].is_contiguous(memory_format=torch.channels_last)


def test_mixup_rounds_bytes_to_the_nearest():
    steps = [V.Resize((300, 300))]  # More than are mixed at a time.
    plain, batch = next(batches(*steps))["image"].double(), next(batches(*steps, MIXUP))
    share = batch["label"][0, 0].item()
    assert batch["image"].dtype == torch.uint8
    assert (batch["image"] - (share * plain + (1 - share) * plain.roll(1, 0))).abs().max() < 0.501


@pytest.mark.parametrize("steps", [[], [NORMALIZE]])
def test_cutmix_equals_torchvisions_given_its_box(steps):
    plain = next(batches(*steps))
    for batch in batches(*steps, CUTMIX, passes=8):
        left, top, right, bottom = box = box_of(batch["image"], plain["image"])
        parameters = {"box": box, "lam_adjusted": 1 - (right - left) * (bottom - top) / (12 * 16)}
        wanted = with_parameters(v2.CutMix(num_classes=5), parameters, plain)
        torch.testing.assert_close((batch["image"], batch["label"]), wanted)


def distance(ours, theirs):
    """Kolmogorov and Smirnov's. Two samples of 600 from one source pass 0.113 once in 1000."""
    both = np.concatenate([ours, theirs])
    steps = [np.searchsorted(np.sort(each), both, "right") / len(each) for each in (ours, theirs)]
    return np.abs(steps[0] - steps[1]).max()


@pytest.mark.parametrize(("name", "alpha"), [("MixUp", 0.3), ("CutMix", 3.0)])
def test_the_draws_follow_torchvisions_distribution(name, alpha):
    samples = [{"image": torch.full((1, 12, 30), float(n)), "label": n} for n in range(2)]
    plain = torch.utils.data.default_collate(samples)
    arguments = {"alpha": alpha, "num_classes": 2}
    ours = indexed(samples).repeat(600).batch(2).fields(image=[getattr(V, name)(**arguments)])
    transform = getattr(v2, name)(**arguments)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        theirs = [transform(plain["image"], plain["label"]) for _ in range(600)]

    def measured(pairs):
        return np.array(
            [(round(y[0, 0].item(), 4), *box_of(x, plain["image"])) for x, y in pairs]
        ).T

    measures = measured(batch.values() for batch in ours), measured(theirs)
    assert max(map(distance, *measures)) < 0.113


def test_a_choice_follows_its_weights_and_resumes_exactly():
    choice = V.RandomChoice([MIXUP, CUTMIX], p=[3, 1])
    first, second = check(batches(choice, count=5, size=2))
    assert not torch.equal(column(first, "label"), column(second, "label"))
    assert first[-1]["label"].tolist() == [[0, 0, 0, 0, 1]]
    assert torch.equal(first[-1]["image"][0], as_tensor(picture(4)))
    samples = [{"image": torch.full((1, 4, 4), float(n)), "label": n} for n in range(2)]
    node = indexed(samples).repeat(400).batch(2).fields(image=[choice])
    blended = []
    for batch in node:
        torch.testing.assert_close(batch["image"].mean((1, 2, 3)), batch["label"][:, 1])
        blended.append(bool(batch["image"].frac().any()))
    assert np.mean(blended) == pytest.approx(0.75, abs=0.07)


def test_soft_labels_in_another_field_are_mixed_after_their_own_list():
    samples = [{"x": torch.tensor([float(n)]), "target": np.array([n, 1.0])} for n in range(3)]
    lists = {"x": [V.MixUp(labels_getter="target")], "target": [torch.neg]}
    (batch,) = indexed(samples).batch(3).fields(**lists)
    assert not torch.equal(batch["x"].flatten(), torch.arange(3.0))
    torch.testing.assert_close(
        batch["target"].float(), -torch.cat([batch["x"], torch.ones(3, 1)], 1)
    )


@pytest.mark.parametrize(
    ("build", "error", "text"),
    [
        (lambda: V.MixUp(alpha=0), ValueError, "above 0"),
        (lambda: V.CutMix(labels_getter=len), TypeError, "name of the labels' field"),
        (lambda: V.RandomChoice([WHOLE]), TypeError, "once a batch"),
        (lambda: V.RandomChoice([MIXUP, CUTMIX], p=[1]), ValueError, "2 numbers"),
        (lambda: V.RandomChoice([MIXUP], p=[0]), ValueError, "all zero"),
        (lambda: batches(V.RandomChoice([MIXUP, Noise()])), ValueError, "give the same"),
        (lambda: batches(v2.MixUp(num_classes=5)), TypeError, "use V.MixUp"),
        (lambda: batches(MIXUP, label=None), ValueError, "dropped"),
        (lambda: next(batches(V.MixUp())), ValueError, "num_classes="),
        (lambda: next(batches(V.MixUp(num_classes=4))), ValueError, "the label 4"),
        (lambda: next(batches(MIXUP, label=[torch.neg])), ValueError, "the label -1"),
        (lambda: next(batches(MIXUP, label=[lambda y: y[:, None]])), ValueError, "1 columns"),
        (lambda: next(batches(MIXUP, label=[torch.unbind])), ValueError, r"to be \(N,\)"),
        (lambda: next(batches(MIXUP, stack=False)), TypeError, "one tensor"),
        (lambda: next(batches(V.CutMix(labels_getter="cls"))), KeyError, "field 'cls'"),
        (lambda: batches(V.ToDevice("meta"), V.Normalize([0] * 4, 1)), ValueError, "each channel"),
        (lambda: batches(V.ToDevice("meta")).prefetch(backend="process"), ValueError, "be lost"),
        (lambda: next(batches().map(NORMALIZE)), TypeError, "key='image'"),
    ],
)
def test_mistakes_are_explained(build, error, text):
    with pytest.raises(error, match=text):
        build()


def test_two_fields_may_not_mix_one_label():
    samples = [{"a": torch.zeros(1), "b": torch.zeros(1), "label": 0}] * 2
    with pytest.raises(ValueError, match="two lists or views"):
        next(indexed(samples).batch(2).fields(a=[MIXUP], b=[MIXUP]))


def test_normalize_after_the_transfer_equals_the_native_one():
    wanted = next(batches(NORMALIZE))["image"]
    mapped = batches().to_device("cpu").map(NORMALIZE, key="image")
    floats = batches(V.ToDevice("cpu"), V.ToDtype(torch.float32, scale=True), NORMALIZE)
    for node in (batches(V.ToDevice("cpu"), NORMALIZE), mapped, floats):
        images = next(node)["image"]
        torch.testing.assert_close(images, wanted, rtol=0, atol=1e-6)
        assert images.is_contiguous(memory_format=torch.channels_last)
    images = next(batches(stack=False).map(NORMALIZE, key="image"))["image"]
    torch.testing.assert_close(images, list(wanted), rtol=0, atol=1e-6)
    half = next(batches(V.ToDevice("cpu"), NORMALIZE, V.ToDtype(torch.bfloat16)))["image"]
    torch.testing.assert_close(half, wanted.bfloat16())


@pytest.mark.parametrize("mixing", [MIXUP, CUTMIX])
def test_bytes_cross_to_the_device_and_the_rest_runs_there(mixing):
    seen = []

    def note(batch):
        seen.append((batch.device.type, batch.dtype, tuple(batch.shape)))
        return batch

    there = V.ToDevice("meta")
    steps = [note, there, note, mixing, NORMALIZE, mixing, note]
    *_, last = batches(*steps, size=4, label=[there]).prefetch()
    assert seen[3:6] == [
        ("cpu", torch.uint8, (1, 3, 12, 16)),
        ("meta", torch.uint8, (1, 3, 12, 16)),
        ("meta", torch.float32, (1, 3, 12, 16)),
    ]
    assert (last["label"].is_meta, last["label"].shape) == (True, (1, 5))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_a_missing_device_is_explained():
    with pytest.raises(RuntimeError, match="cannot find here"):
        next(batches(V.ToDevice("cuda")))
