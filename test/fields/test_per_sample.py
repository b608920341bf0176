"""`V.PerSample`, `stack=`, `batch_size=` and errors across fields."""

import random
from fractions import Fraction
from functools import partial

import numpy as np
import pytest
import torch
from field_samples import WriteId, as_tensor, column, fail_on, picture, pictures, png
from graphs import check, indexed, notes, stream
from PIL import Image, ImageOps
from torchvision import transforms as v1
from torchvision.transforms import v2

import spdl_nodes as sn
from spdl_nodes import vision as V

SAME = [{"image": picture(0)}] * 6
WHOLE = V.CenterCrop((12, 16))


def run(samples, steps, size=4, **options):
    return column(indexed(samples).batch(size).fields(image=steps, **options))


@pytest.mark.parametrize(
    "step",
    [
        V.PerSample(v2.Compose([v2.ColorJitter(0.9, 0.9), v2.RandomErasing(1)])),
        V.PerSample(v1.Compose([v1.RandomRotation(180), v1.ToTensor()]), pil=True),
        V.PerSample(v1.Compose([v1.RandomChoice([partial(torch.add, n) for n in range(250)])])),
        V.PerSample(
            v1.RandomOrder([partial(f, n) for n in (3, 5, 7) for f in (torch.add, torch.mul)])
        ),
        V.PerSample(lambda image: image + torch.randn(image.shape)),
    ],
)
def test_each_sample_draws_from_its_own_seed_and_no_global_generator_moves(step):
    states = torch.get_rng_state(), random.getstate()
    node = indexed(SAME).batch(4).fields(image=[WHOLE, step])
    first, second = map(column, sn.testing.check_node(node, workers=[3], backends=["thread"]))
    assert len(torch.cat([first, second]).unique(dim=0)) > 8
    assert torch.equal(run(SAME, [WHOLE, step], size=1), first)
    assert torch.equal(torch.get_rng_state(), states[0])
    assert random.getstate() == states[1]


def test_the_weights_of_a_v1_choice_are_kept():
    choice = v1.RandomChoice([partial(torch.add, n) for n in range(3)], p=[3, 0, 1])
    drawn = run([{"image": torch.tensor(0)}] * 400, [V.PerSample(choice)], size=400)
    assert (drawn.bincount() / 400).tolist() == pytest.approx([0.75, 0, 0.25], abs=0.07)


def test_processes_give_the_same_and_seed_pythons_and_numpys_generators_too():
    samples = [{"image": picture(n), "mask": picture(n)[..., 0], "id": 0, "x": 0} for n in range(7)]
    samples[2]["mask"] = b"garbage"
    lists = {
        "image": [V.Views([V.RandomCrop(4), V.PerSample(lambda x: x * torch.rand(1))], [WHOLE])],
        "mask": [V.Mask()],
        "id": [WriteId()],
        "x": [V.PerSample(lambda _: torch.tensor([random.random(), np.random.rand()]))],
    }
    build = partial(indexed(samples).shuffle().fields, batch_size=4, on_error="skip")
    with build(**lists, workers=1, backend="process") as node:
        first = list(node)
        node.set_epoch(0)
        assert torch.equal(column(node, "x"), column(first, "x"))
    assert len(torch.cat([batch.pop("x") for batch in first]).unique()) == 12
    torch.testing.assert_close(first, list(build(**lists | {"x": None})), rtol=0, atol=0)


def test_it_goes_before_between_and_after_native_operations():
    top, invert, double = (lambda x: x[:, :10]), v2.functional.invert, (lambda x: x * 2)
    ours = [V.PerSample(top), V.Resize((7, 9)), V.PerSample(invert), V.CenterCrop(5)]
    ours += [V.Normalize(0.5, 0.25), V.PerSample(double), torch.neg]
    theirs = [v1.ToPILImage(), v1.Resize((7, 9)), v1.functional.invert, v1.CenterCrop(5)]
    theirs = v1.Compose([top, *theirs, v1.ToTensor(), v1.Normalize(0.5, 0.25), double, torch.neg])
    (batch,) = indexed(pictures(3)).batch(3).fields(image=ours, workers=2)
    assert torch.equal(
        batch["image"], torch.stack([theirs(as_tensor(picture(n))) for n in range(3)])
    )
    assert batch["image"].is_contiguous(memory_format=torch.channels_last)


def test_native_operations_keep_their_draws_and_the_mode_around_it():
    same, crop, flip = V.PerSample(torch.clone), V.RandomCrop(4), V.RandomHorizontalFlip()
    assert torch.equal(run(SAME, [same, crop]), run(SAME, [crop]))
    assert torch.equal(run(SAME, [crop, same]), run(SAME, [crop]))
    assert len(run(SAME * 3, [flip, same, flip]).unique(dim=0)) == 2  # They do not cancel out.
    assert run(SAME, [V.Decode("L"), same, crop]).shape == (6, 1, 4, 4)


def test_it_cannot_change_the_sources_own_data():
    samples = [{"a": torch.zeros(2), "b": np.zeros(2)}]
    add_one = [V.PerSample(lambda value: value.__iadd__(1))]
    node = indexed(samples).repeat(2).batch(2).fields(a=add_one, b=add_one)
    assert [value.tolist() for value in next(node).values()] == [[[1, 1]] * 2] * 2


def test_alone_it_gets_the_default_decoding(tmp_path):
    Image.fromarray(picture(0)).save(tmp_path / "a.png")
    images = [sn.File(tmp_path / "a.png"), png(picture(0)), Image.fromarray(picture(0))]
    batch = run([{"image": each} for each in images], [V.PerSample(v2.functional.invert)])
    assert torch.equal(batch, ~as_tensor(picture(0)).expand(3, -1, -1, -1))
    grey = run([{"image": images[0]}], [V.PerSample(lambda image: image.convert("L"), pil=True)])
    assert np.array_equal(grey[0, 0], images[2].convert("L"))
    lists = {"json": [V.PerSample(len)], "raw": [V.PerSample(bytes.upper)]}
    (batch,) = indexed([{"json": b"[1, 2]", "raw": b"abc"}]).batch(1).fields(**lists)
    assert (batch["json"].tolist(), batch["raw"]) == ([2], [b"ABC"])


@pytest.mark.parametrize(
    "transform",
    [v1.RandomHorizontalFlip(), v2.RandAugment(), torch.nn.Sequential(v2.GaussianBlur(3))],
)
def test_a_bare_random_transform_points_to_per_sample(transform):
    with pytest.raises(TypeError, match=r"V\.PerSample"):
        indexed(SAME).batch(2).fields(image=[WHOLE, transform])


@pytest.mark.parametrize(
    ("build", "error", "text"),
    [
        (lambda: V.PerSample(WHOLE), TypeError, "each sample already"),
        (lambda: V.PerSample(v2.RandomInvert), TypeError, "brackets"),
        (lambda: indexed(SAME).map(V.PerSample(abs)), TypeError, "field's list"),
        (
            lambda: run(SAME, [WHOLE, V.PerSample(v2.RandomResize(2, 99))]),
            ValueError,
            "stack=False",
        ),
        (lambda: run([{"image": 1}], [V.PerSample(abs, pil=True)]), TypeError, "uint8 image"),
        (lambda: run(SAME, [], stack="image"), TypeError, "stack takes"),
        (lambda: run(SAME, [], stack={"img": False}), KeyError, "has only"),
        (lambda: run(SAME, [], batch_size=2), TypeError, "once"),
        (lambda: run(SAME, [], batch_size=0), ValueError, "batch_size"),
        (lambda: run(SAME, [], drop_last=True), TypeError, "only with batch_size"),
    ],
)
def test_mistakes_are_explained(build, error, text):
    with pytest.raises(error, match=text):
        build()


def test_stack_false_keeps_sizes_that_vary():
    images = [picture(n, (4 + n, 5)) for n in range(3)]
    samples = [
        {"image": png(each), "pil": Image.fromarray(each), "fixed": each, "own": png(each)}
        | {"points": np.ones((n, 2)), "words": ["a"] * n, "label": n}
        for n, each in enumerate(images)
    ]
    lists = {
        "image": [V.Decode()],
        "fixed": [V.CenterCrop(3)],
        "own": [V.PerSample(abs), lambda images: (*images,)],
    }
    (batch,) = check(indexed(samples).batch(3).fields(**lists, stack=False))[0]
    for name in ("image", "pil", "own"):
        torch.testing.assert_close(list(batch[name]), list(map(as_tensor, images)))
    assert [type(batch[name]) for name in ("image", "fixed", "own")] == [list, list, tuple]
    assert [tuple(each.size()) for each in batch["points"]] == [(0, 2), (1, 2), (2, 2)]
    assert (batch["words"], batch["label"].tolist()) == ([[], ["a"], ["a", "a"]], [0, 1, 2])
    some = indexed(samples).map(lambda s: {name: s[name] for name in ("image", "fixed")})
    (batch,) = some.batch(3).fields(
        image=[V.Decode()], fixed=lists["fixed"], stack={"image": False}
    )
    assert (len(batch["image"]), batch["fixed"].shape) == (3, (3, 3, 3, 3))


def test_a_field_may_have_an_options_name():
    (batch,) = (
        indexed([{"stack": 1, "batch_size": 2}]).batch(1).fields(stack=None, batch_size=[abs])
    )
    assert {name: value.tolist() for name, value in batch.items()} == {"batch_size": [2]}


def damaged(count, in_image=(), in_other=(), in_label=()):
    samples = [{**sample, "other": sample["image"]} for sample in pictures(count)]
    for name, numbers in (("image", in_image), ("other", in_other)):
        for number in numbers:
            samples[number][name] = b"garbage"
    lists = {"image": [V.RandomCrop(6)], "other": [V.Decode(), V.PerSample(abs), V.RandomCrop(3)]}
    return samples, {**lists, "label": [V.PerSample(partial(fail_on, in_label))]}


@pytest.mark.parametrize("source", [indexed, stream])
@pytest.mark.parametrize("drop_last", [False, True])
def test_batch_size_keeps_batches_full_and_fields_together(source, drop_last):
    samples, lists = damaged(19)
    good = list(source(samples).batch(4).fields(**lists))
    samples, lists = damaged(19, in_image=[1, 4, 5], in_other=[5, 6, 7, 18], in_label=[12])
    node = source(samples).fields(**lists, batch_size=4, drop_last=drop_last, on_error="skip")
    batches = sn.testing.check_node(node, workers=[3], backends=["thread"])[0]
    kept = [0, 2, 3, 8, 9, 10, 11, 13, 14, 15, 16, 17]
    assert [len(batch["label"]) for batch in batches] == [4, 4, 4]
    for name in lists:
        assert torch.equal(column(batches, name), column(good, name)[kept])
    list(node)
    assert [failure.position for failure in node.failures()] == [1, 4, 5, 6, 7, 12, 18]
    tail = source(samples).fields(**lists, batch_size=5, drop_last=drop_last, on_error="skip")
    assert [len(batch["label"]) for batch in tail] == [5, 5, 2][: 3 - drop_last]


@pytest.mark.parametrize("options", [{}, {"workers": 3}, {"timeout": 60}])
def test_refilled_batches_are_right_for_random_failures(options):
    rng = np.random.default_rng(0)
    for _ in range(12):
        count, size = rng.integers(2, 30), int(rng.integers(1, 7))
        bad = rng.random(count) < rng.random()
        bad[rng.integers(count)] = False
        samples = [{"image": b"" if bad[n] else picture(n), "label": n} for n in range(count)]
        node = indexed(samples).fields(image=[WHOLE], batch_size=size, on_error="skip", **options)
        batches, kept = list(node), np.flatnonzero(~bad).tolist()
        wanted = [kept[start : start + size] for start in range(0, len(kept), size)]
        assert [batch["label"].tolist() for batch in batches] == wanted
        assert torch.equal(column(batches), torch.stack([as_tensor(picture(n)) for n in kept]))


def test_without_failures_batch_size_is_batch():
    samples, lists = damaged(7)
    ours, theirs = indexed(samples).fields(**lists, batch_size=3), indexed(samples).batch(3)
    assert len(ours) == 3
    torch.testing.assert_close(list(ours), list(theirs.fields(**lists)), rtol=0, atol=0)


def test_an_error_in_any_field_names_the_sample_and_counts_once():
    samples, lists = damaged(8, in_image=[2], in_other=[2], in_label=[2, 5])
    with pytest.raises(ValueError, match="bad sample 5") as caught:
        list(indexed(samples).skip(3).fields(**lists, batch_size=4))
    assert "at position 2" in notes(caught)
    tolerant = partial(indexed(samples).fields, **lists, batch_size=2, on_error="skip")
    assert len(list(tolerant(max_failures=2))) == len(list(tolerant(max_failures=Fraction(1, 4))))
    batches = iter(tolerant(max_failures=1))
    assert [next(batches)["label"].tolist() for _ in range(2)] == [[0, 1], [3, 4]]
    with pytest.raises(sn.PipelineFailure):
        next(batches)
    replaced = list(indexed(samples).fields(**lists, batch_size=4, on_error="replace"))
    labels = column(replaced, "label").tolist()
    assert len(labels) == 8
    assert not {2, 5} & set(labels)
    for label, other in zip(labels, column(replaced, "other"), strict=True):
        windows = as_tensor(picture(label)).unfold(1, 3, 1).unfold(2, 3, 1)
        assert (windows == other[:, None, None]).all(0).flatten(2).all(2).any()


def test_a_mask_follows_native_operations_around_it_and_into_views():
    samples = [{"image": picture(n), "mask": picture(n)[..., 0]} for n in range(5)]
    flip, invert = V.RandomHorizontalFlip(), V.PerSample(v2.functional.invert)
    views = V.Views([V.RandomCrop(4), invert, flip], [invert, V.RandomCrop(6)])
    lists = {"image": [V.RandomCrop(9), invert, flip, views], "mask": [V.Mask(), V.PerSample(abs)]}
    for batch in check(indexed(samples).batch(3).fields(**lists))[1]:
        assert [mask.shape[1:] for mask in batch["mask"]] == [(4, 4), (6, 6)]
        for image, mask in zip(batch["image"], batch["mask"], strict=True):
            assert torch.equal(image[:, 0].long(), mask)


@pytest.mark.parametrize(
    ("lists", "error", "text"),
    [
        ({"image": [WHOLE, V.PerSample(v2.RandomVerticalFlip())]}, ValueError, "cannot follow Ran"),
        ({"image": [WHOLE, V.PerSample(lambda x: x[:, 1:])]}, ValueError, "changed the image's"),
        ({"image": [V.PerSample(abs)]}, ValueError, "needs a list with image operations"),
        ({"image": None}, ValueError, "needs a list with image operations"),
        ({"mask": [V.Mask(), WHOLE]}, TypeError, "belongs in that one's list"),
        ({"mask": [V.PerSample(abs), V.Mask()]}, ValueError, "Mask must be the first"),
        ({"image": [WHOLE, V.CutMix(num_classes=2)]}, ValueError, "cannot follow CutMix"),
    ],
)
def test_a_mask_that_would_lose_its_image_is_refused(lists, error, text):
    samples = indexed([{"image": picture(0), "mask": picture(0)[..., 0], "label": 0}]).batch(1)
    with pytest.raises(error, match=text):
        next(samples.fields(**{"image": [WHOLE], "mask": [V.Mask()], **lists}))


class Halve(sn.FieldOperation):
    allocates = False

    def __init__(self, *other_fields):
        self.other_fields = other_fields

    def declare(self, given):
        return sn.SampleSpec((3, 6, 8), given.dtype)

    def apply(self, batch, out, rows):
        rows.fields.update({name: value[..., ::2, ::2] for name, value in rows.fields.items()})
        return batch[..., ::2, ::2]


def with_mask(step):
    samples = indexed([{"image": picture(0), "mask": picture(0)[..., 0]}]).batch(1)
    return next(samples.fields(image=[WHOLE, step], mask=[V.Mask()]))


@pytest.mark.parametrize(
    ("step", "text"),
    [
        (V.PerSample(v2.functional.horizontal_flip), "horizontal_flip from torchvision"),
        (V.PerSample(v1.Compose([v1.Lambda(v1.functional.hflip)])), "hflip"),
        (V.PerSample(partial(v2.functional.rotate, angle=9)), "rotate"),
        (V.PerSample(ImageOps.mirror, pil=True), "mirror from PIL"),
        (V.PerSample(lambda image: v1.functional.vflip(image)), "vflip"),
        (V.PerSample(v2.RandAugment()), r"use V\.RandAugment"),
        (V.PerSample(v2.AutoAugment()), "use the crops, flips"),
        (v2.functional.vertical_flip, "vertical_flip"),
        (Halve(), r"from \(12, 16\) to \(6, 8\)"),
        (lambda images: images[..., 1:], "changed the image's size"),
    ],
)
def test_functions_and_batch_steps_cannot_leave_a_mask_behind(step, text):
    with pytest.raises(ValueError, match=text):
        with_mask(step)


def test_steps_that_keep_a_mask_on_its_image_are_accepted():
    batch = with_mask(Halve("mask"))
    assert torch.equal(batch["image"][:, 0].long(), batch["mask"])
    batch = with_mask(lambda images: images.permute(0, 2, 3, 1))
    assert torch.equal(batch["image"][..., 0].long(), batch["mask"])
    blur = V.PerSample(lambda x: v2.functional.resize(v2.functional.resize(x, 6), (12, 16)))
    assert with_mask(blur)["image"].shape == (1, 3, 12, 16)


def test_an_array_of_pixels_is_an_image():
    flip, image = V.PerSample(v2.RandomHorizontalFlip(1)), as_tensor(picture(0))
    assert torch.equal(run(SAME, [flip])[0], image.flip(-1))
    for step, expected in ((flip, image.flip(-1)), (torch.bitwise_not, ~image)):
        first, second = next(indexed(SAME).batch(1).fields(image=[V.Views([step], [])]))["image"]
        assert torch.equal(first[0], expected) and torch.equal(second[0], image)


@pytest.mark.parametrize("array", [picture(0)[..., 0], picture(0) / 255])
def test_torchvision_is_not_handed_an_array_that_it_would_ignore(array):
    flip = v2.RandomHorizontalFlip(1)
    with pytest.raises(TypeError, match="ToImage"):
        run([{"image": array}], [V.PerSample(v2.Compose([flip]))])
    flipped = run([{"image": array}], [V.PerSample(v2.Compose([v2.ToImage(), flip]))])
    assert torch.equal(flipped[0], as_tensor(np.atleast_3d(array)).flip(-1))


def test_normalize_takes_inplace_and_explains_floats():
    expected = v2.Normalize([0.5], [0.25], inplace=True)(as_tensor(picture(0)) / 255)
    assert torch.equal(run(SAME, [V.Normalize([0.5], [0.25], inplace=True)])[0], expected)
    with pytest.raises(TypeError, match=r"move V\.Normalize before"):
        run(SAME, [V.PerSample(v2.ToDtype(torch.float32, scale=True)), V.Normalize(0.5, 0.25)])


def test_torchvision_on_the_batch_refuses_arrays_with_their_channels_last():
    images = sn.source([{"image": np.zeros((8, 9, 3), np.uint8)}]).batch(1)
    with pytest.raises(TypeError, match=r"CenterCrop takes \(N, C, H, W\).*V\.Decode"):
        next(images.fields(image=[v2.CenterCrop(2)]))
    assert next(images.fields(image=[V.Decode(), v2.CenterCrop(2)]))["image"].shape == (1, 3, 2, 2)
