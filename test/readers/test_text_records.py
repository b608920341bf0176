import gzip
import io
import json
import random
import re
import struct
import zipfile
from dataclasses import replace
from itertools import chain, islice, zip_longest
from pathlib import Path

import numpy as np
import pytest
import servers
from text_cases import both, outcome, read, refusal, saved

import spdl_nodes as sn
from spdl_nodes.sources import text_format, text_scan
from spdl_nodes.sources.index_format import read_index, write_index
from spdl_nodes.testing import check_node

FROZEN = Path(__file__).parents[1] / "frozen" / "text_files_v1.zip"


@pytest.fixture
def small_blocks(monkeypatch):
    """A few bytes then cross as many boundaries as a large file does."""
    monkeypatch.setattr(text_format, "_INDEXED_BYTES", 20)
    monkeypatch.setattr(text_format, "_BUNDLED_BYTES", 12)
    for name, size in {"_FIRST_BYTES": 16, "_READ_BYTES": 7, "_SAMPLE_BYTES": 16}.items():
        monkeypatch.setattr(text_scan, name, size)


def test_lines_and_paragraphs_equal_pythons(tmp_path, small_blocks):
    rng = random.Random(0)
    pieces = [
        "\n",
        "\n",
        "\r\n",
        "\r",
        " ",
        "\t",
        "word",
        "é",
        "上",
        "\u0a0d",
        "\u2028",
        "\x0c",
        '"',
    ]
    for trial in range(20):
        text = "".join(rng.choices(pieces, k=rng.randrange(150)))
        encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16", "utf-32"])
        path = saved(tmp_path, text.encode(encoding), str(trial))
        lines = [line.removesuffix("\n") for line in io.StringIO(text, newline=None)]
        filled = [line if line.strip(" \t") else "" for line in lines]
        assert read(sn.read_lines, path) == lines
        assert read(sn.read_lines, path, skip_blank=True) == list(filter(None, filled))
        paragraphs = re.findall(r"[^\n]+(?:\n[^\n]+)*", "\n".join(filled))
        assert read(sn.read_lines, path, paragraphs=True) == paragraphs


def random_value(rng, depth=0):
    text = "".join(rng.choices('a"\\,]}[{\né😀\u2028', k=rng.randrange(6)))
    if depth > 1 or rng.random() < 0.3:
        return rng.choice([text, text, None, True, -1.5e-9, 2**70])
    values = [random_value(rng, depth + 1) for _ in range(rng.randrange(3))]
    return values if rng.random() < 0.4 else {f"{text}{i}": v for i, v in enumerate(values)}


def test_json_equals_pythons(tmp_path, small_blocks):
    rng = random.Random(0)
    for trial in range(16):
        values = [random_value(rng) for _ in range(rng.choice([0, 2, 30]))]
        encoding, plain = rng.choice(["utf-8", "utf-8-sig", "utf-16"]), rng.random() < 0.5
        ends = ["\n", "\r\n", " \n\n \n"]
        lines = "".join(json.dumps(v, ensure_ascii=plain) + rng.choice(ends) for v in values)
        assert read(sn.read_jsonl, saved(tmp_path, lines.encode(encoding), f"{trial}l")) == values
        array = json.dumps(values, ensure_ascii=plain, indent=rng.choice([None, 1]))
        path = saved(tmp_path, f"\n {array}\n".encode(encoding), f"{trial}a")
        assert read(sn.read_json, path) == values
        assert read(sn.read_json, path, whole=True) == [values]
    assert read(sn.read_json, saved(tmp_path, '{"a":\n[1]}')) == [{"a": [1]}]


@pytest.mark.parametrize(
    ("reader", "text", "start", "advice"),
    [
        ("jsonl", '{"a": 1}\r\n\r\n{"a": 2\n', "line 3 is not JSON", "on_error='skip'"),
        ("jsonl", '{"a": 1},\n{"a": 2}', "line 1 is not JSON", "trailing comma"),
        ("jsonl", '{"a": 1}{"a": 2}', "line 1 is not JSON", "Extra data"),
        ("jsonl", "{'a': 1}", "line 1 is not JSON", "double quotes"),
        ("jsonl", '[{"a": 1}, {"a": 2}]\n', "line 1 starts one JSON document", "read_json"),
        ("jsonl", '[\n {"a": 1},\n {"a": 2}\n]', "line 1 starts one JSON document", "read_json"),
        ("jsonl", "1\n" + "[" * 9999, "line 2 is nested too deeply", ""),
        ("jsonl", b'1\n"\xe9"\n', "line 2 is not UTF-8", "encoding="),
        ("json", '{"a": 1}\n{"a": 2}\n', "line 2 is not JSON", "read_jsonl"),
        ("json", "[1]\n[2]\n", "line", "read_jsonl"),
        ("json", '[\n1,\n{"a":\n x}]', "line 4 is not JSON", "'x}'"),
        ("json", "[1,\n2,\n]", "line 3 is not JSON", "trailing comma"),
        ("json", "[\n23", "line 2 is not JSON", "cut off"),
        ("json", "", "line 1 is not JSON", "empty"),
        ("lines", "a\nb".encode("utf-16")[:-1], "line 2 is not UTF-16-LE", "cut off"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_a_refusal_names_the_line(tmp_path, reader, text, start, advice):
    message = refusal(getattr(sn, f"read_{reader}"), saved(tmp_path, text))
    assert message.startswith(start) and advice in message, message


def test_columns_of_json_lines(tmp_path, caplog):
    path = saved(tmp_path, '{"a": 1, "b": 2}\n\ufeff{"b": 3}\n[4]\n')
    rows, error, _ = both(sn.read_jsonl, path, ["a"])
    assert rows == [{"a": 1}, {"a": None}] and "line 3 is no JSON object" in error
    both(sn.read_jsonl, path, ["text"])
    assert "have no key 'text'" in caplog.text


def numbered(folder, counts, bad=(), compress=False):
    files = [[100 * file + n for n in range(count)] for file, count in enumerate(counts)]
    for file, numbers in enumerate(files):
        data = "".join(f"{n}\n" if n not in bad else "{\n" for n in numbers).encode()
        saved(folder, gzip.compress(data) if compress else data, f"{file}.jsonl")
    return f"{folder}/*.jsonl", [[n for n in numbers if n not in bad] for numbers in files]


def test_skipped_lines_are_outside_the_numbering(tmp_path, small_blocks, monkeypatch):
    monkeypatch.setattr(text_format, "_MOST_MESSAGES", 2)
    paths, files = numbered(tmp_path, [30, 0, 9], bad={0, 7, 8, 29, 204})
    good, node = list(chain(*files)), sn.read_jsonl(paths, on_error="skip")
    assert len(node) == len(good) and sorted(node.shuffle()) == good
    assert list(node.select([33, 6, 6, 0, 25])) == [good[i] for i in (33, 6, 6, 0, 25)]
    for indexed in (True, False):
        items, _, failures = outcome(sn.read_jsonl(paths, on_error="skip", indexed=indexed))
        assert items == good
        assert [int(failure.split()[2]) for failure in failures] == [1, 8, 9, 30, 5]


def test_a_file_of_only_bad_lines_is_an_error_and_an_array_ends_at_a_bad_element(tmp_path):
    assert both(sn.read_jsonl, saved(tmp_path, "a\nb\n"), on_error="skip")[1] == "nothing is left"
    items, _, failures = both(sn.read_json, saved(tmp_path, "[1, x, 3]", "a"), on_error="skip")
    assert items == [1] and len(failures) == 1


def test_a_shuffle_draws_from_all_lines_and_gives_each_its_own_object(tmp_path):
    path = saved(tmp_path, "".join(f'{{"n": {n}}}\n' for n in range(3000)))
    order = list(sn.source(range(3000)).shuffle(seed=1).shard(1, 3))
    assert [row["n"] for row in sn.read_jsonl(path).shuffle(seed=1).shard(1, 3)] == order
    first, second = list(sn.read_jsonl(path).select([5] * 9))[-2:]
    assert first == second and first is not second


def test_streams_take_turns_record_by_record(tmp_path, small_blocks):
    paths, files = numbered(tmp_path, [40, 17, 29], bad={3, 104}, compress=True)
    turns = [n for n in chain(*zip_longest(*files)) if n is not None]
    assert list(sn.read_jsonl(paths, interleave=3, on_error="skip")) == turns


@pytest.mark.parametrize("options", [{}, {"indexed": False}, {"indexed": False, "interleave": 2}])
def test_resume_at_every_position(tmp_path, small_blocks, options):
    paths, files = numbered(tmp_path, [9, 0, 4, 7], bad={2, 306})
    node = sn.read_jsonl(paths, on_error="skip", **options)
    assert sorted(check_node(node, workers=[0], backends=["thread"])[0]) == list(chain(*files))


@pytest.mark.parametrize("pack", [bytes, gzip.compress], ids=["plain", "gzip"])
def test_a_remote_file_resumes_with_its_dialect_and_line_numbers(small_blocks, pack):
    text = "My title\n\nn;s\n" + "".join(f'{n};"é\n{n}"\n' for n in range(300)) + "ragged\n"
    with servers.serve({"a.csv": pack(text.encode("utf-16"))}) as server:
        with sn.read_csv(f"{server.url}/a.csv") as first:
            assert len(list(islice(first, 250))) == 250
            state = json.loads(json.dumps(first.state_dict()))
        second = sn.read_csv(f"{server.url}/a.csv")
        second.load_state_dict(state)
        rows, error, _ = outcome(second)
    assert rows == [{"n": str(n), "s": f"é\n{n}"} for n in range(250, 300)]
    assert "a.csv: line 604 has 1 field" in error


def test_a_cut_off_gzip_gives_its_whole_lines_and_then_an_error(tmp_path):
    lines = [str(n) * 9 for n in range(2000)]
    path = saved(tmp_path, gzip.compress("\n".join(lines).encode())[:-900])
    items, error, _ = outcome(sn.read_lines(path))
    assert len(items) > 1000 and items == lines[: len(items)] and "cut off" in error


def test_the_index_is_small_and_is_built_once(tmp_path, monkeypatch):
    path = saved(tmp_path, "0123456789\n" * 200_000)
    assert len(sn.read_lines(path)) == 200_000
    (index,) = (tmp_path / ".spdl_nodes").iterdir()
    assert index.stat().st_size < 0.007 * path.stat().st_size
    monkeypatch.setattr(text_format.TextFormat, "scan", None)
    assert list(sn.read_lines(path).skip(199_999)) == ["0123456789"]


def windows(tokens, length, stride):
    return [tokens[at : at + length].tolist() for at in range(0, len(tokens) - length + 1, stride)]


def token_file(folder, kind, tokens):
    if kind == "npy":
        np.save(folder / "t.npy", tokens.astype(">i4").reshape(-1, 2))
        return folder / "t.npy", {}
    if kind == "llm.c":
        header = struct.pack("<iii", 20240520, 1, len(tokens)).ljust(1024, b"\0")
        return saved(folder, header + tokens.astype("<u2").tobytes()), {}
    return saved(folder, tokens.astype("<u2").tobytes()), {"dtype": "uint16"}


@pytest.mark.parametrize("kind", ["raw", "npy", "llm.c"])
@pytest.mark.parametrize(("length", "stride"), [(1025, 1024), (700, 700), (3, 1500)])
def test_token_windows(tmp_path, kind, length, stride):
    tokens = np.random.default_rng(0).integers(0, 65536, 5000)
    path, options = token_file(tmp_path, kind, tokens)
    expected = windows(tokens, length, stride)
    for indexed in (True, False):
        node = sn.read_tokens(path, length, stride=stride, indexed=indexed, **options)
        found = list(node)
        assert [window.tolist() for window in found] == expected
        assert found[0].dtype == np.int64 and found[0].flags.writeable
        for taken in (1, len(expected) - 1):
            list(islice(node, taken))
            node.load_state_dict(node.state_dict())
            assert [window.tolist() for window in node] == expected[taken:]


def test_a_containers_header_is_not_taken_for_tokens(tmp_path):
    import h5py
    import pyarrow as pa
    import torch
    from pyarrow import feather, parquet
    from safetensors.numpy import save_file

    tokens = np.arange(1000, dtype="u2")
    np.savez(tmp_path / "a.npz", tokens)
    np.savez_compressed(tmp_path / "b.npz", tokens)
    torch.save(torch.from_numpy(tokens), tmp_path / "a.pt")
    save_file({"ids": tokens}, tmp_path / "a.safetensors")
    parquet.write_table(pa.table({"ids": tokens}), tmp_path / "a.parquet")
    feather.write_feather(pa.table({"ids": tokens}), tmp_path / "a.arrow")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["ids"] = tokens
    for path in list(tmp_path.iterdir()):
        assert "numpy.save or" in refusal(sn.read_tokens, path, 4, dtype="uint8"), path


@pytest.mark.parametrize("start", [[35615, 264, 11, 12, 13], [19280, 1027, 500, 12, 13]])
def test_tokens_that_start_like_gzip_or_zip_are_tokens(tmp_path, start):
    (tokens := np.array([*start, 1, 2, 3], "<u2")).tofile(path := tmp_path / "a.bin")
    (packed := tmp_path / "b.bin").write_bytes(gzip.compress(path.read_bytes()))
    for each in (path, packed):
        assert next(sn.read_tokens(each, 8, dtype="uint16")).tolist() == tokens.tolist()


def test_token_files_that_would_be_misread_are_refused(tmp_path):
    assert "dtype='uint16'" in refusal(sn.read_tokens, saved(tmp_path, bytes(8), "a"), 2)
    assert "whole number" in refusal(sn.read_tokens, saved(tmp_path, bytes(6), "b"), 2, dtype="i4")
    np.save(tmp_path / "f.npy", np.zeros(4))
    assert "not token ids" in refusal(sn.read_tokens, tmp_path / "f.npy", 2)
    np.save(path := tmp_path / "i.npy", np.arange(4))
    assert "header says int64" in refusal(sn.read_tokens, path, 2, dtype="uint16")
    cut = saved(tmp_path, path.read_bytes()[:-8], "cut")
    assert "promises 4 tokens" in refusal(sn.read_tokens, cut, 4)
    with pytest.raises(ValueError, match="no file has the 5 tokens"):
        len(sn.read_tokens(path, 5))


def frozen_graphs(folder):
    return {
        "rows.csv": lambda **o: sn.read_csv(folder / "rows.csv", on_error="skip", **o),
        "values.json": lambda **o: sn.read_json(folder / "values.json", **o),
        "lines.txt": lambda **o: sn.read_lines(folder / "lines.txt", paragraphs=True, **o),
        "tokens.npy": lambda **o: sn.read_tokens(folder / "tokens.npy", 3, **o).map(
            np.ndarray.tolist
        ),
    }


def test_frozen_indexes_and_states(tmp_path):
    zipfile.ZipFile(FROZEN).extractall(tmp_path)
    expected = json.loads((tmp_path / "expected.json").read_text())
    for name, graph in frozen_graphs(tmp_path).items():
        items, states = expected[name]["items"], expected[name]["states"]
        len(graph())
        # The frozen index takes the place of the new one, with the times of the unpacked file.
        (index,) = (tmp_path / ".spdl_nodes").glob(f"{name}.*.index")
        (new, _), (old, arrays) = read_index(index), read_index(tmp_path / f"{name}.index")
        with index.open("wb") as file:
            write_index(file, replace(old, stamp=new.stamp), arrays)
        stored = index.read_bytes()
        for indexed, state in zip((True, False), states, strict=True):
            node = graph(indexed=indexed)
            node.load_state_dict(state)
            assert list(node) == items[len(items) // 2 :]
        assert list(graph()) == items and index.read_bytes() == stored
