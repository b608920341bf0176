"""`pack`, against plain Python."""

import json
import random
from collections import Counter

import numpy as np
import pytest
import torch
from graphs import both_sources, check, indexed, notes, pull
from text_samples import Counting, as_lists, documents, pieces

import spdl_nodes as sn
from spdl_nodes.nodes.auto_shard import has_equal_lengths, sharded

both_modes = pytest.mark.parametrize("mode", ["split", "fit"])


def flat(lists):
    return [each for inner in lists for each in inner]


@pytest.mark.parametrize(
    "form",
    [list, tuple, torch.tensor, lambda x: np.array(x, ">u2"), lambda x: {"input_ids": x, "id": 1}],
    ids=["list", "tuple", "tensor", "array", "dict"],
)
def test_rows_of_split(form):
    rows = list(indexed(map(form, [[5, 6], [], [7, 8, 9]])).pack(5, eos=1, pad=2))
    assert [as_lists(row) for row in rows] == [
        {"tokens": [5, 6, 1, 1, 7], "positions": [0, 1, 2, 0, 0], "document_ids": [1, 1, 1, 2, 3]},
        {"tokens": [8, 9, 1, 2, 2], "positions": [0, 1, 2, 0, 0], "document_ids": [1, 1, 1, 0, 0]},
    ]
    assert {value.dtype for row in rows for value in row.values()} == {torch.int64}


def test_only_drop_last_loses_the_tail():
    node = indexed(documents([3, 4]))
    assert flat(pieces(node.pack(3))) == list(range(10, 17))
    assert flat(pieces(node.pack(3, drop_last=True))) == list(range(10, 16))
    assert list(indexed([]).pack(3)) == list(indexed([[]]).pack(3, "fit")) == []


@both_modes
@pytest.mark.parametrize("seed", range(4))
def test_no_token_is_lost_or_repeated_at_any_resume_point(mode, seed):
    rng = random.Random(seed)
    length, eos = rng.choice([1, 5, 8, 16]), rng.choice([None, 0, 1])
    lengths = rng.choices([0, 1, 2, 3, length - 1, length, 2 * length, 2 * length + 1], k=12)
    whole = [each + ([] if eos is None else [eos]) for each in documents(lengths)]
    node = indexed(documents(lengths)).pack(length, mode, eos, buffer=rng.choice([1, 3, 100]))
    found = pieces(rows := check(node)[0])
    if mode == "split":
        assert flat(found) == flat(whole)
        assert all(row["document_ids"].all() for row in rows[:-1])
    else:
        cut = [each[at : at + length] for each in whole for at in range(0, len(each), length)]
        assert sorted(found) == sorted(cut)
    positions = flat(row["positions"][row["document_ids"] > 0].tolist() for row in rows)
    assert positions == flat(range(len(piece)) for piece in found)


@both_modes
@both_sources
def test_resume_inside_a_longer_graph(mode, source):
    node = source(documents([3, 9, 1, 0, 4, 20, 2, 6, 5, 7])).shuffle(buffer=4).shard(1, 2)
    node = node.map(np.array, workers=2, ordered=False).pack(6, mode, 1, buffer=2)
    node = node.random_map(lambda row, rng: (row["tokens"].tolist(), rng.random()))
    first, second = sn.testing.check_node(node.shuffle(buffer=2).batch(2).prefetch(), backends=())
    assert first != second


@pytest.mark.parametrize(
    ("draw", "length"),
    [
        (lambda rng, n: rng.lognormal(6, 1.2, n), 2048),
        (lambda rng, n: rng.lognormal(3, 0.5, n), 128),
        (lambda rng, n: rng.normal(300, 80, n), 1024),
        (lambda rng, n: rng.uniform(1, 512, n), 512),
    ],
    ids=["web", "sentences", "chats", "uniform"],
)
def test_fit_fills_its_rows(draw, length):
    lengths = np.maximum(draw(np.random.default_rng(0), 3000), 1).astype(int)
    rows = list(indexed(np.ones(n, np.uint8) for n in lengths).pack(length, "fit"))
    assert sum(int(row["tokens"].sum()) for row in rows) == lengths.sum()
    assert lengths.sum() / (len(rows) * length) >= 0.98


@both_modes
def test_a_resume_reads_little_and_its_state_is_small(mode):
    data = Counting([[7777777] * 3] * 2000)
    node = sn.source(data).pack(8, mode, buffer=10)
    pull(node, 600)
    state, data.reads = node.state_dict(), 0
    assert len(json.dumps(state)) < 300 and "7777777" not in json.dumps(state)
    node.load_state_dict(state)
    next(node)
    assert data.reads < 70


def test_fit_reads_the_next_window_little_by_little():
    data, reads = Counting([[1] * 4] * 6000), []
    for _ in sn.source(data).pack(4, "fit", buffer=100).take(300):
        reads.append(data.reads)
    assert reads[60] >= 150


def test_an_error_in_the_next_window_waits_for_this_one():
    rows = iter(indexed([[1, 2]] * 5 + ["text"]).pack(2, "fit", buffer=4))
    assert len([next(rows) for _ in range(4)]) == 4
    with pytest.raises(TypeError, match="tokenize") as caught:
        next(rows)
    assert "position 5" in notes(caught)


@both_modes
def test_labels_and_masks_stay_beside_their_tokens(mode):
    items = [
        {"tokens": [5, 6], "labels": [-100, 6], "loss_mask": [False, True], "w": [1, 2], "id": 0},
        {"tokens": [7], "labels": [-100], "loss_mask": [False], "w": [0.5], "id": 1},
    ]
    (row,) = indexed(items).pack(6, mode, eos=1, fields={"w": 0.0})
    assert as_lists(row) == {
        "tokens": [5, 6, 1, 7, 1, 0],
        "labels": [-100, 6, 1, -100, -100, -100],
        "loss_mask": [False, True, True, False, False, False],
        "w": [1, 2, 2, 0.5, 0.5, 0],
        "positions": [0, 1, 2, 0, 1, 0],
        "document_ids": [1, 1, 1, 2, 2, 0],
    }
    assert (row["loss_mask"].dtype, row["w"].dtype) == (torch.bool, torch.float32)
    items = [{"tokens": each, "labels": each} for each in documents([3, 9, 0, 4])]
    for row in indexed(items).pack(4, mode, eos=1, pad=-100):
        assert row["labels"][row["positions"] > 0].equal(row["tokens"][row["positions"] > 0])


@pytest.mark.parametrize(
    ("item", "options", "error", "text"),
    [
        (3, {}, TypeError, "flat sequence"),
        ([0.5], {}, TypeError, "token ids"),
        ([[1], [2]], {}, TypeError, "before .batch"),
        ({"input_ids": [1, 0], "attention_mask": [1, 0]}, {}, ValueError, "is padded"),
        ({"text": "a"}, {}, KeyError, "tokenize"),
        ({"tokens": [1], "labels": [1, 2]}, {}, ValueError, "2 values for 1 tokens"),
        ({"tokens": [1], "labels": [1]}, {}, ValueError, "those before it"),
        ([1, 2, 3, 4], {"mode": "fit", "eos": 0, "too_long": "raise"}, ValueError, "5 tokens"),
    ],
)
def test_a_bad_document_is_named(item, options, error, text):
    with pytest.raises(error, match=text) as caught:
        list(indexed([[1], item]).pack(4, **options))
    assert "stage 'pack', at position 1" in notes(caught)


@pytest.mark.parametrize(
    "options",
    [
        {"length": 0},
        {"mode": "best"},
        {"eos": "</s>"},
        {"mode": "fit", "drop_last": True},
        {"fields": ["labels"]},
        {"fields": {"positions": 0}},
    ],
    ids=str,
)
def test_bad_arguments_are_refused_at_once(options):
    with pytest.raises((TypeError, ValueError), match=list(options)[-1]):
        indexed([]).pack(**{"length": 4, **options})


def test_a_state_is_refused_by_another_length_or_shorter_documents():
    node = indexed(documents([9])).pack(4)
    pull(node, 1)
    with pytest.raises(sn.StateMismatch, match="length=5"):
        indexed(documents([9])).pack(5).load_state_dict(node.state_dict())
    other = indexed(documents([3])).pack(4)
    other.load_state_dict(node.state_dict())
    with pytest.raises(sn.StateMismatch, match="has changed"):
        next(other)


@both_modes
def test_another_world_size_loses_no_token(mode):
    data = documents([3, 9, 1, 4, 11, 2, 6, 5, 7, 8, 2, 3])

    def graph(rank, world_size):
        return indexed(data).shuffle().shard(rank, world_size, tail="exact").pack(4, mode, buffer=3)

    old = [graph(rank, 2) for rank in range(2)]
    seen = flat(flat(pieces(pull(node, 2))) for node in old)
    for rank in range(3):
        node = graph(rank, 3)
        report = node.load_state_dict([each.state_dict() for each in old], strict=False)
        seen += flat(pieces(node))
    assert set(seen) == set(flat(data))
    assert len(seen) - len(set(seen)) <= 4 * report.repeated


def test_a_trainer_shards_documents_and_an_endless_graph_needs_no_sync():
    node = indexed(documents([3, 4, 5, 6])).pack(4)
    assert str(sharded(node, rank=0, world_size=2)).splitlines()[1].startswith(".shard")
    endless = indexed(documents([3, 4])).shard(0, 2).repeat().pack(4).take(5)
    assert len(endless) == 5 and has_equal_lengths(endless)
    assert Counter(flat(pieces(endless))) == {10: 7, 11: 7, 12: 6}
