"""`sn.FieldOperation`: declarations, memory, generators and the order of a list."""

import numpy as np
import pytest
import torch
from field_samples import Noise, Numbered, as_tensor, column, picture, pictures
from graphs import check, indexed, notes

import spdl_nodes as sn
from spdl_nodes import vision as V
from spdl_nodes.nodes.fields.protocol import Branching, From

CROP = V.CenterCrop(8)


class Operation(sn.FieldOperation):
    def __init__(self, apply=lambda batch, out, rows: out.copy_(batch), declare=None, **flags):
        vars(self).update(flags, _apply=apply, _declare=declare or (lambda given: given))

    def declare(self, given):
        return self._declare(given)

    def apply(self, batch, out, rows):
        return self._apply(batch, out, rows)


class Split(Branching):
    def __init__(self, *branches):
        self._branches = branches


def channel_sums(**flags):
    def apply(batch, out, rows):
        torch.sum(batch, (2, 3), out=out)

    return Operation(apply, lambda given: sn.SampleSpec(given.shape[:1], torch.int64), **flags)


@pytest.mark.parametrize("workers", [0, 2])
def test_an_id_gives_one_result_in_any_order_and_the_last_row_is_clean(workers):
    seen = []

    def stamp(batch, out, rows):
        seen.append((len(batch), len(out), len(rows), len(rows.ids), len(rows.rngs)))
        out.copy_(batch + rows.ids.view(-1, 1, 1, 1).to(torch.uint8))

    order = [6, 1, 5, 0, 4, 2, 3]
    chosen = indexed(pictures(7)).select(order)
    steps = [V.Decode(), Operation(stamp, needs_ids=True)]
    for samples in (chosen, chosen.shuffle(seed=3)):
        node = samples.batch(3).fields(image=steps, workers=workers)
        for _ in range(2):
            batches = list(node)
            labels = column(batches, "label").tolist()
            assert (labels == order) == (samples is chosen)
            wanted = torch.stack([as_tensor(picture(n) + np.uint8(n)) for n in labels])
            assert torch.equal(column(batches), wanted)
    assert seen == [(3,) * 5, (3,) * 5, (1,) * 5] * 4


@pytest.mark.parametrize("per_sample", [False, True])
def test_it_writes_what_it_has_declared(per_sample):
    node = indexed(pictures(5)).batch(3).fields(image=[CROP, channel_sums(per_sample=per_sample)])
    wanted = [picture(n)[2:10, 4:12].sum((0, 1)).tolist() for n in range(5)]
    assert column(check(node)[0]).tolist() == wanted


def test_declarations_are_passed_along_when_the_graph_is_built():
    given = []
    note = Operation(declare=lambda spec: given.append(spec) or spec)
    steps = [CROP, note, V.ToDevice("meta"), V.Normalize(0.5, 0.5), note]
    node = indexed(pictures(4)).batch(3).fields(image=steps, label=[note])
    assert given == [
        sn.SampleSpec((3, 8, 8), torch.uint8, "cpu"),
        sn.SampleSpec((3, 8, 8), torch.float32, "meta"),
    ]
    assert [batch["image"].is_meta for batch in node] == [True, True]
    assert given[2:] == [sn.SampleSpec((), torch.int64)]


def test_its_memory_is_channels_last_and_reused_but_never_under_a_kept_batch():
    steps = [V.Resize((128, 128)), Operation(lambda batch, out, rows: out.copy_(batch).add_(1))]
    addresses, kept = set(), []
    for step, batch in enumerate(indexed(pictures(7)).repeat(16).batch(4).fields(image=steps)):
        assert batch["image"].is_contiguous(memory_format=torch.channels_last)
        addresses.add(batch["image"].data_ptr())
        if step % 10 == 0:
            kept.append((batch["image"][1], batch["image"][1].clone()))
    assert len(addresses) < 10
    assert all(torch.equal(*pair) for pair in kept)


def test_it_may_work_in_place_and_ask_for_more_memory():
    def swap(batch, out, rows):
        assert out is None
        first, second = (rows.empty(sn.SampleSpec((50_000,), torch.int64)) for _ in range(2))
        first.fill_(1), second.fill_(2)
        batch += first[:, 0] * 10 + second[:, 0]

    node = indexed([{"x": 100}] * 3).batch(2).fields(x=[Operation(swap, allocates=False)])
    assert column(node, "x").tolist() == [112] * 3


@pytest.mark.parametrize("per_sample", [False, True])
def test_a_samples_generator_depends_only_on_seed_epoch_and_position(per_sample):
    def draws(size=4, rank=0, world_size=1, seed=0):
        samples = sn.source(Numbered(8)).shuffle().shard(rank, world_size).batch(size)
        steps = [Noise(per_sample)]
        return samples.fields(number=steps, id=steps, seed=seed)

    first, second = check(draws())
    whole = column(first, "number")
    others = [column(first, "id"), column(second, "number"), column(draws(seed=1), "number")]
    assert len(torch.cat([whole, *others]).unique()) == 32
    assert torch.equal(column(draws(3, 1, 2), "number"), whole[1::2])


def test_two_operations_draw_apart_and_a_transfer_moves_no_draw():
    def last(*steps):
        return column(sn.source(Numbered(4)).batch(2).fields(id=list(steps)), "id")

    assert torch.equal(last(Noise()), last(V.ToDevice("cpu"), Noise()))
    assert not torch.equal(last(Noise()), last(Noise(), Noise()))


def test_a_per_sample_operation_goes_between_native_ones_and_its_errors_are_skipped():
    def invert(batch, out, rows):
        if rows.ids.item() == 1:
            raise ValueError("no")
        torch.bitwise_not(batch, out=out)

    samples = [{"image": picture(n, (10 + 2 * n, 12))} for n in range(4)]
    steps = [V.RandomHorizontalFlip(1), Operation(invert, per_sample=True, needs_ids=True), CROP]
    (batch,) = indexed(samples).batch(4).fields(image=steps, on_error="skip", workers=2)
    wanted = [~as_tensor(samples[n]["image"]).flip(2)[:, 1 + n : 9 + n, 2:10] for n in (0, 2, 3)]
    assert torch.equal(batch["image"], torch.stack(wanted))


def test_other_fields_are_finished_first_and_can_be_replaced():
    def exchange(batch, out, rows):
        out.copy_(rows.fields["b"])
        rows.fields["b"] = batch

    steps = {"a": [Operation(exchange, other_fields=["b"])], "b": [lambda b: b * 10]}
    (batch,) = indexed([{"a": 1, "b": 2}]).batch(1).fields(**steps)
    assert [(name, value.tolist()) for name, value in batch.items()] == [("a", [20]), ("b", [1])]


def test_one_stored_field_feeds_several_outputs():
    def add_one(batch):
        return batch.add_(1)

    lists = {
        "image": None,
        "small": [From("image"), V.CenterCrop(2)],
        "views": [From("image"), CROP, Split([V.PerSample(add_one)], [], [V.CenterCrop(2)])],
        "label": [Split([add_one], [Split([add_one, add_one], [])]), torch.neg],
    }
    (batch,) = check(indexed(pictures(2)).batch(2).fields(**lists))[0]
    whole = torch.stack([as_tensor(picture(n)) for n in range(2)])
    crop, small = whole[..., 2:10, 4:12], whole[..., 5:7, 7:9]
    labels = torch.arange(2)
    wanted = {"label": [-labels - 1, [-labels - 2, -labels]], "small": small}
    torch.testing.assert_close(batch, {**wanted, "views": [crop + 1, crop, small]}, rtol=0, atol=0)


def refuse(given):
    raise ValueError("not these")


@pytest.mark.parametrize(
    ("lists", "error", "text"),
    [
        ({"image": [CROP, V.Decode()]}, ValueError, "Decode must be the first"),
        ({"image": [V.PerSample(abs), V.Decode()]}, ValueError, "Decode must be the first"),
        ({"image": [abs, V.Decode()]}, ValueError, "Decode must be the first"),
        ({"image": [Split([V.Decode()])]}, ValueError, "Decode must be the first"),
        ({"image": [V.ToDevice("meta"), CROP]}, TypeError, r"CPU, but follows ToDevice\('meta'\)"),
        ({"image": [V.ToDevice("meta"), abs, V.PerSample(abs)]}, TypeError, "follows ToDevice"),
        ({"image": [Operation(), CROP]}, TypeError, "per_sample = True"),
        ({"image": [abs, Split([CROP])]}, TypeError, "V.PerSample"),
        ({"image": [CROP, V.Normalize(0, 1), V.PerSample(abs), V.Resize(2)]}, Exception, "ormaliz"),
        ({"image": [CROP, Operation]}, TypeError, "brackets"),
        ({"image": [CROP, None]}, TypeError, "neither an operation"),
        ({"image": [CROP, Operation(declare=refuse)]}, ValueError, "not these"),
        ({"image": [CROP, Operation(declare=lambda _: (3,))]}, TypeError, "not a SampleSpec"),
        ({"image": [CROP, Operation(declare=lambda _: sn.SampleSpec(3, int))]}, TypeError, "tuple"),
        ({"image": [Operation(other_fields="label")]}, TypeError, "must list"),
        ({"image": [Operation(other_fields=["label"], per_sample=True)]}, TypeError, "both"),
        ({"image": [Operation(other_fields=["label"])], "label": None}, ValueError, "dropped"),
        ({"image": [Operation(other_fields=["image"])]}, ValueError, "wait for each other"),
    ],
)
def test_mistakes_are_found_when_the_graph_is_built(lists, error, text):
    with pytest.raises(error, match=text):
        indexed(pictures(2)).batch(2).fields(**lists)


@pytest.mark.parametrize(
    ("steps", "error", "text"),
    [
        ([Operation(lambda batch, out, rows: batch.float())], ValueError, "declared 2 samples of"),
        ([Operation(lambda batch, out, rows: batch[:1])], ValueError, "declared 2 samples of"),
        ([Operation(lambda batch, out, rows: batch.to("meta"))], ValueError, "on meta"),
        ([Operation(lambda batch, out, rows: None)], ValueError, "has not filled"),
        ([Operation(lambda batch, out, rows: out)], ValueError, "has not filled"),
        ([Operation(lambda batch, out, rows: 1)], TypeError, "not a tensor or None"),
        ([Operation(lambda batch, out, rows: rows.ids)], RuntimeError, "needs_ids = True"),
        ([Operation(other_fields=["cls"])], KeyError, "needs the field 'cls'"),
        ([Operation(declare=refuse)], ValueError, "not these"),
        ([torch.unbind, Operation()], TypeError, "one tensor"),
        ([lambda batch: batch[:1], Operation()], ValueError, "1 rows for 2 samples"),
    ],
)
def test_other_mistakes_raise_before_the_first_batch_whatever_the_policy(steps, error, text):
    node = indexed(pictures(2)).batch(2).fields(label=steps, on_error="skip")
    with pytest.raises(error, match=text) as caught:
        next(node)
    assert "fields(label)" in notes(caught)
