"""The stored states and the orders of `pack`, `bucket`, `tokenize` and `merge` by size."""

import json
from pathlib import Path

import pytest
from graphs import indexed

import spdl_nodes as sn

FROZEN = Path(__file__).parents[1] / "frozen" / "text_states_v1.json"


def words(count=40):
    return indexed(chr(65 + n % 26) * (n * n % 11 + 1) for n in range(count)).shuffle(seed=1)


def packed(node, *arguments, **options):
    return node.tokenize("bytes").pack(*arguments, **options).map(spelt)


def spelt(row):
    return "".join(map(chr, row["tokens"].tolist()))


GRAPHS = {
    "split": lambda: packed(words(), 16, eos=46),
    "fit": lambda: packed(words(), 16, "fit", 46, pad=32, buffer=4),
    "fit with a growing window": lambda: packed(words(700), 13, "fit", pad=32).skip(200).take(90),
    "sorted": lambda: words().bucket(len, 20, buffer=15),
    "boundaries": lambda: words().bucket(len, 20, [2, 5], batch_size=4, buffer=12),
    "mix": lambda: sn.merge(words(8), indexed("abc"), weights=[3, 1], by=len, stop="cycle"),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_a_version_1_state_resumes_and_the_order_stands(name):
    saved = json.loads(FROZEN.read_text())[name]
    node = GRAPHS[name]()
    assert [list(node), list(node)] == saved["epochs"]
    node = GRAPHS[name]()
    node.load_state_dict(saved["state after 5 of epoch 1"])
    assert list(node) == saved["epochs"][1][5:]
