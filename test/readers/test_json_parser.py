"""msgspec parses most records, and must not be told apart from Python's json module."""

import json
import random
import struct

import pytest
from text_cases import both, read, saved

import spdl_nodes as sn
from spdl_nodes.sources import json_format, text_format

GOOD = [
    *(str(sign * (2**bits + step)) for sign in (1, -1) for bits in (63, 64) for step in (-1, 0, 1)),
    *("9" * digits for digits in (19, 20, 21, 4300)),
    *("NaN", "-Infinity", "1e999", "-1e-999", "-0", "-0.0", "1E2", "5e-324", "null"),
    *(r'"\ud800"', r'"\udc00\ud800"', r'"\ud83d\u0041"', r'"\ud83d\ude00"', r'"\u0000\/é"'),
    '{"a": 1, "b": 2, "a": 3}',
    r'{"a": 1, "\u0061": 2, "é": 3}',
    f"0.{'0' * 10_000}1e100000",  # msgspec makes this 0.1.
]
BAD = ["01", "1.", ".5", "+1", "1e", "-", "nan", '"\t"', r'"\x"', r'"\u12"', "[1,]", "1 2", "\f1"]


def test_awkward_values_equal_pythons(tmp_path):
    for number, text in enumerate(GOOD):
        lines = ["1", text, f'{{"key": [{text}]}} ', "2"]
        items = read(sn.read_jsonl, saved(tmp_path, "\n".join(lines), str(number)))
        assert ascii(items) == ascii(list(map(json.loads, lines)))


def test_numbers_equal_pythons(tmp_path):
    rng, lines = random.Random(0), []
    for _ in range(1000):
        whole, part = (rng.randrange(10 ** rng.randint(1, 25)) for _ in range(2))
        lines += [f"{whole}", f"-{whole}.{part}", f"{whole}.{part}e{rng.randint(-350, 280)}"]
        lines.append(repr(struct.unpack("d", struct.pack("Q", rng.randrange(0x7FF << 52)))[0]))
    items = read(sn.read_jsonl, saved(tmp_path, "\n".join(lines)))
    assert list(map(repr, items)) == [repr(json.loads(line)) for line in lines]


def test_errors_are_those_of_pythons_parser(tmp_path, monkeypatch):
    bad = [*BAD, "9" * 4301]
    path = saved(tmp_path, "".join(f"0\n{text}\n" for text in bad))
    items, _, failures = both(sn.read_jsonl, path, on_error="skip")
    assert items == [0] * len(bad)
    lines = [int(failure.removeprefix(f"{path}: line ").split()[0]) for failure in failures]
    assert lines == list(range(2, 2 * len(bad) + 1, 2))
    monkeypatch.setattr(json_format, "_MOST_QUICK_CHARS", 0)
    assert both(sn.read_jsonl, path, on_error="skip")[2] == failures


def test_the_nesting_limit_is_that_of_pythons_parser(tmp_path, monkeypatch):
    path = saved(tmp_path, "".join(f"{'[' * n}{']' * n}\n" for n in range(800, 1030)))

    def count():
        with sn.read_jsonl(path, indexed=False, on_error="skip") as node:
            return sum(1 for _ in node)

    quick = count()
    monkeypatch.setattr(json_format, "_MOST_QUICK_CHARS", 0)
    assert count() == quick > 0


def test_ordinary_records_do_not_reach_pythons_parser(tmp_path, monkeypatch):
    monkeypatch.setattr(json_format, "_scan", None)
    assert read(sn.read_jsonl, saved(tmp_path, '{"a": "é"}\n[0.5]\n')) == [{"a": "é"}, [0.5]]


@pytest.mark.parametrize("numpy_from", [1, 10**9], ids=["numpy", "loop"])
def test_both_searches_of_the_index_find_the_records(tmp_path, monkeypatch, numpy_from):
    monkeypatch.setattr(text_format, "_INDEXED_BYTES", 20)
    monkeypatch.setattr(text_format, "_NUMPY_FROM", numpy_from)
    good = [n for n in range(2000) if n % 97]
    path = saved(tmp_path, "".join(f"{n}\n" if n % 97 else "{\n" for n in range(2000)))
    node, rng = sn.read_jsonl(path, on_error="skip"), random.Random(0)
    assert list(node) == good
    for count in (1, 100, 3000):
        places = rng.choices(range(len(good)), k=count)
        assert list(node.select(places)) == [good[place] for place in places]
    with pytest.raises(sn.FormatError, match="line 1941 is not JSON"):
        list(sn.read_jsonl(path).select([*good[::20], 1940]))
