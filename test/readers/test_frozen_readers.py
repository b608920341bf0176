"""Indexes and states that users have stored must go on working."""

import json
import zipfile
from pathlib import Path

import pytest
from shard_files import ids, sample

import spdl_nodes as sn
from spdl_nodes.sources.index_format import read_index
from spdl_nodes.sources.tar_format import TarFormat
from spdl_nodes.sources.tfrecord_format import TFRecordFormat
from spdl_nodes.sources.webdataset_format import WebDatasetFormat
from spdl_nodes.sources.zip_format import ZipFormat

FROZEN = Path(__file__).parents[1] / "frozen"
#: A format, its file, and that file's items.
INDEXES = {
    "webdataset": (WebDatasetFormat("first", None), "0001.tar", [sample(4)]),
    "tar": (TarFormat("*", None), "0001.tar", [("00004.cls", b"4"), ("00004.bin", b"")]),
    "zip": (ZipFormat("*", None), "a.zip", [("a", b"one"), ("é", b"two" * 9)]),
    "tfrecord": (TFRecordFormat(None, False, None), "a.tfrecord", [b"one", b""]),
}
GRAPHS = {
    "indexed": lambda files: sn.read_webdataset(files).shuffle(seed=1).shard(1, 2),
    "stream": lambda files: sn.read_webdataset(files, indexed=False),
    "shuffled stream": lambda files: (
        sn.read_webdataset(files, indexed=False, interleave=2).shuffle(1, buffer=3).shard(1, 2)
    ),
}


@pytest.fixture
def data(tmp_path):
    with zipfile.ZipFile(FROZEN / "reader_files_v1.zip") as archive:
        archive.extractall(tmp_path)
    return tmp_path


@pytest.mark.parametrize("name", INDEXES)
def test_a_version_1_index_finds_its_records(data, name):
    file_format, file, wanted = INDEXES[name]
    summary, arrays = read_index(str(data / f"{name}.index"))
    content, layout = (data / file).read_bytes(), file_format.layout(arrays)
    located = [layout.locate(number, ()) for number in range(summary.count)]
    assert [make([content[at:][:size] for at, size in spans]) for spans, make in located] == wanted


@pytest.mark.parametrize("name", GRAPHS)
def test_a_version_1_state_resumes_and_the_order_for_a_seed_stands(data, name):
    saved = json.loads((FROZEN / "reader_states_v1.json").read_text())[name]
    node = GRAPHS[name](data / "*.tar")
    assert [ids(node), ids(node)] == saved["epochs"]
    node.load_state_dict(saved["state after 5 of epoch 1"])
    assert ids(node) == saved["epochs"][1][5:]


def test_a_version_1_state_keeps_what_it_inherited_from_other_ranks(data):
    saved = json.loads((FROZEN / "reader_states_v1.json").read_text())["inherited"]
    node = sn.read_webdataset(data / "*.tar", indexed=False).shard(0, 1)
    node.load_state_dict(saved["state"])
    assert sorted(saved["delivered"] + ids(node)) == list(range(20))
