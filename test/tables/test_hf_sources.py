"""Hugging Face datasets and Arrow tables as sources."""

import json
import os

os.environ["HF_HUB_OFFLINE"] = "1"

import datasets
import numpy as np
import pytest
import torch
from datasets.distributed import split_dataset_by_node
from PIL import Image
from table_cases import ids, rows, stopped_after, whole

import spdl_nodes as sn
from spdl_nodes import vision as V
from spdl_nodes.nodes import hf_datasets
from spdl_nodes.testing import check_node


@pytest.fixture(scope="module")
def dataset():
    return datasets.concatenate_datasets([datasets.Dataset(rows(n, n + 6)) for n in (0, 6, 12)])


def test_rows_are_the_datasets_own(dataset):
    images = datasets.Dataset.from_dict({"x": [{"bytes": b"", "path": "a"}]}).cast_column(
        "x", datasets.Image(decode=False)
    )
    for data in (
        dataset,
        dataset.shuffle(seed=0).select(range(2, 11)),
        dataset.with_format(None, columns=["id"]),
        dataset.with_transform(lambda batch: {"count": [len(batch["id"])] * len(batch["id"])}),
        images,
    ):
        expected = [data[number] for number in range(len(data))]
        assert list(sn.source(data)) == list(sn.source(data).batch(4).unbatch()) == expected
    tensors = sn.source(dataset.select([5, 2]).with_format("torch", ["id"])).batch(2).collate()
    assert torch.equal(next(tensors)["id"], torch.tensor([5, 2]))
    check_node(sn.source(dataset).shuffle().shard(1, 2).batch(4))
    assert list(sn.source(rows(0, 5))) == rows(0, 5).to_pylist()
    with pytest.raises(TypeError, match=r"splits \['train'"):
        sn.source(datasets.DatasetDict(train=dataset))


def test_images_are_decoded():
    pixels = np.arange(6, dtype=np.uint8).reshape(2, 3)
    data = datasets.Dataset.from_dict({"x": [pixels]}, datasets.Features(x=datasets.Image()))
    assert np.array_equal(next(sn.source(data).batch(1))[0]["x"], pixels)


def test_record_batches_of_a_dataset(dataset, small_slices, tmp_path):
    reordered = dataset.shuffle(seed=1).select(range(15))
    assert whole(sn.read_arrow(reordered, ["text"], batch_size=6))["text"].to_pylist() == list(
        reordered["text"]
    )
    assert sorted(ids(check_node(sn.read_arrow(dataset, batch_size=7).shuffle())[0])) == list(
        range(18)
    )
    dataset.save_to_disk(tmp_path, num_shards=2)
    assert list(sn.read_arrow(tmp_path)) == list(dataset)


def test_a_saved_folder_gives_what_load_from_disk_does(dataset, tmp_path):
    dataset.save_to_disk(tmp_path, num_shards=3)
    datasets.load_from_disk(tmp_path).map(lambda row: {"id": -row["id"]})
    assert list(tmp_path.glob("cache-*.arrow"))
    assert (
        list(sn.read_arrow(tmp_path)) == list(sn.read_arrow(f"{tmp_path}/*.arrow")) == list(dataset)
    )
    dataset.select(range(5)).save_to_disk(tmp_path, num_shards=2)
    assert list(sn.read_arrow(tmp_path)) == list(datasets.load_from_disk(tmp_path))
    (tmp_path / "data-00001-of-00002.arrow").unlink()
    with pytest.raises(FileNotFoundError, match=r"00001-of-00002\.arrow is missing"):
        sn.read_arrow(tmp_path)


def test_images_and_masks_are_read_as_datasets_stores_them(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(3, 5, 7, 3), dtype="u1")
    columns = {"image": pixels, "mask": pixels[..., 0]}
    data = datasets.Dataset.from_dict({k: [*map(Image.fromarray, v)] for k, v in columns.items()})
    data.to_parquet(path := tmp_path / "a.parquet")
    steps = {"image": [V.RandomHorizontalFlip(1)], "mask": [V.Mask()]}
    (batch,) = sn.read_parquet(path).batch(3).fields(**steps)
    assert np.array_equal(batch["image"].permute(0, 2, 3, 1), pixels[:, :, ::-1])
    assert np.array_equal(batch["mask"], pixels[:, :, ::-1, 0])
    fields = {"image": sn.beton.RGBImageField("raw")}
    sn.write_beton(tmp_path / "a.beton", sn.read_parquet(path, ["image"]), fields, progress=False)
    (batch,) = sn.read_beton(tmp_path / "a.beton").batch(3).fields()
    assert np.array_equal(batch["image"].permute(0, 2, 3, 1), pixels)


def doubled(batch):
    return {"id": [n for n in batch["id"] for _ in range(2)]}


def generated(parts):
    return ({"id": part * 4 + n} for part in parts for n in range(4))


def generate():
    return datasets.IterableDataset.from_generator(generated, gen_kwargs={"parts": [0, 1, 2]})


STREAMS = {
    "generator": lambda ids: generate(),
    "arrow": lambda ids: ids,
    "mapped": lambda ids: (
        generate().map(doubled, batched=True, batch_size=5).filter(lambda row: row["id"] % 3)
    ),
    "arrow mapped": lambda ids: (
        ids.with_format("numpy")
        .map(doubled, batched=True, batch_size=5)
        .filter(lambda row: row["id"] % 3)
    ),
    "shuffled": lambda ids: ids.shuffle(seed=0, buffer_size=5),
    "joined": lambda ids: datasets.concatenate_datasets([ids, ids]).select_columns("id"),
    "split": lambda ids: split_dataset_by_node(ids, 1, 2),
}


@pytest.mark.parametrize("name", STREAMS)
def test_streams_resume_exactly_again_and_again(dataset, name, monkeypatch):

    monkeypatch.setattr(hf_datasets, "_SNAPSHOT_EVERY", 3)
    stream = STREAMS[name](dataset.select_columns("id").select(range(9)).to_iterable_dataset(3))
    expected, found, state = ids(stream), [], None
    for _ in expected:
        node = sn.source(stream)
        if state:
            node.load_state_dict(state)
        items, state = stopped_after(node, 1)
        found += ids(items)
        node = sn.source(stream)
        node.load_state_dict(state)
        node.set_epoch(0)
        assert found + ids(node) == expected
    assert ("source0.state" in json.loads(state["position"])) == (name != "shuffled")
    assert sorted(ids(node)) == sorted(expected) or name == "split"
    assert stream.epoch == 0
