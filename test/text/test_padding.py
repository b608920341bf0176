"""`Pad`, against torch's `pad_sequence`."""

import numpy as np
import pytest
import torch
from graphs import indexed
from text_samples import as_lists, documents
from torch.nn.utils.rnn import pad_sequence

from spdl_nodes.text import Pad


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("form", [list, torch.tensor, np.uint16], ids=["list", "tensor", "array"])
def test_sequences_are_padded_as_torch_does(side, form):
    data = documents([3, 0, 5, 1])
    batch = next(indexed(map(form, data)).batch(4).collate(Pad(-1, side=side)))
    wanted = pad_sequence([torch.tensor(each, dtype=torch.int64) for each in data], True, -1, side)
    torch.testing.assert_close(batch, {"tokens": wanted, "attention_mask": wanted >= 0})


def test_the_mask_comes_from_lengths_and_the_width_from_the_options():
    assert Pad(0, multiple_of=4)([[0, 0]])["attention_mask"].tolist() == [[1, 1, 0, 0]]
    assert Pad(length=3)([[1]])["tokens"].tolist() == [[1, 0, 0]]
    with pytest.raises(ValueError, match="length 4 in item 1"):
        Pad(length=3)([[1], [1, 2, 3, 4]])


def test_the_fields_of_dicts():
    items = [
        {
            "input_ids": [5, 6],
            "labels": [6],
            "attention_mask": [0, 1],
            "y": 0.5,
            "to": [1],
            "s": "a",
        },
        {"input_ids": [7], "labels": [8, 9], "attention_mask": [1], "y": 2, "to": [], "s": "b"},
    ]
    batch = Pad(3, fields={"to": 4})(items)
    assert batch.pop("s") == ["a", "b"] and batch["y"].dtype == torch.float32
    assert as_lists(batch) == {
        "input_ids": [[5, 6], [7, 3]],
        "labels": [[6, -100], [8, 9]],
        "attention_mask": [[False, True], [True, False]],
        "y": [0.5, 2],
        "to": [[1], [4]],
        "to_mask": [[True], [False]],
    }


def test_features_keep_their_type_and_other_axes():
    data = [torch.ones(2, 3, dtype=torch.float16), torch.ones(1, 3, dtype=torch.float16)]
    torch.testing.assert_close(Pad(key="frames")(data)["frames"], pad_sequence(data, True))


@pytest.mark.parametrize(
    ("items", "text"),
    [
        (np.arange(3), "put .batch"),
        ([1, 2], "sequences of numbers"),
        (["a"], "sequences of numbers"),
        ([{"text": [1]}], "key="),
        ([{"tokens": [1]}, {"tokens": [1], "labels": [1]}], "in all items"),
        ([np.ones((1, 2)), np.ones((1, 1))], "only in length"),
    ],
)
def test_mistakes_are_explained(items, text):
    with pytest.raises((TypeError, KeyError, ValueError), match=text):
        Pad()(items)


def test_a_hash_beyond_int64_keeps_its_value():
    batch = Pad()([{"tokens": [1], "hash": 2**63}, {"tokens": [2], "hash": 1}])
    assert batch["hash"] == [2**63, 1]
