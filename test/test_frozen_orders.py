"""The orders, states and draws of what the other tests of test/frozen leave out."""

import json
import zipfile
from dataclasses import replace
from fractions import Fraction
from functools import cache
from pathlib import Path

import numpy as np
import plain
import pyarrow as pa
import pytest
import torch
import torchdata.nodes
from graphs import indexed, stream

import spdl_nodes as sn
from spdl_nodes import ffcv, media
from spdl_nodes import vision as V
from spdl_nodes.sources.index_format import read_index, write_index

FROZEN = Path(__file__).parent / "frozen"


@cache
def frozen(name):
    return json.loads((FROZEN / name).read_text())


def as_json(value):
    return json.loads(json.dumps(value, default=lambda tensor: tensor.tolist()))


def check_order_and_state(build, saved):
    node = build()
    assert as_json([list(node), list(node)]) == saved["epochs"]
    node = build()
    node.load_state_dict(saved["state after 5 of epoch 1"])
    assert as_json(list(node)) == saved["epochs"][1][5:]


class RunningSum(sn.Node):
    def reset(self, initial_state=None):
        self.total = initial_state["total"] if initial_state else 0

    def next(self):
        self.total += next(self.input)
        return self.total

    def get_state(self):
        return {"total": self.total}


class Replayed(sn.Node):
    def next(self):
        return next(self.input) * next(self.input)


def mixed(count):
    return indexed(range(count)).shuffle(seed=4)


def raw_draw(x, rng):
    return int(rng.bit_generator.random_raw() % 1000)


def torch_draw(x):
    return int(torch.randint(1000, ()))


def least(heads, counts):
    return min(heads, key=heads.get)


def hf_rows():
    import datasets

    return datasets.Dataset.from_dict({"n": range(12)})


NODES = {
    "stream": lambda: stream(range(9)).prefetch(2),
    "select": lambda: mixed(12).select([7, -1, 3, 3, 0, 9, 2]).enumerate(),
    "salt": lambda: mixed(9).shuffle(salt="a").random_map(raw_draw, salt="b"),
    "seeded": lambda: mixed(9).random_map(sn.seeded(torch_draw), seed=1),
    "sample by weight": lambda: mixed(9).sample(9, range(9), seed=2),
    "sample once each": lambda: mixed(12).sample(8, replacement=False),
    "indexed epoch_length": lambda: mixed(7).repeat_each(2).epoch_length(9),
    **{
        f"{kind.__name__} shard {tail}": lambda k=kind, t=tail: k(range(22)).shard(2, 3, tail=t)
        for kind in (indexed, stream)
        for tail in ("pad", "drop", "exact", "mask")
    },
    "cache after shard": lambda: indexed(range(16)).shard(1, 2).cache(),
    "filter and batch": lambda: mixed(40).filter(plain.is_odd).batch(3).collate(),
    "unbatch": lambda: mixed(9).batch(3).unbatch(),
    "skip failures": lambda: mixed(12).map(
        plain.fail_on_fives, on_error="skip", max_failures=Fraction(1, 2)
    ),
    "unordered": lambda: mixed(9).map(plain.double, ordered=False),
    "group_by": lambda: mixed(30).group_by(lambda x: x % 7, size=3, buffer=8),
    "concat": lambda: sn.concat(mixed(4), mixed(5)),
    "zip": lambda: sn.zip(mixed(9), mixed(8)),
    "merge by rule": lambda: sn.merge(mixed(5), stream(range(5)), rule=least),
    **{
        f"{kind.__name__} merge {stop} {weights}": lambda k=kind, s=stop, w=weights: sn.merge(
            k("abcde"), mixed(7), weights=w, stop=s, seed=1
        )
        for kind in (indexed, stream)
        for stop in ("all", "first", "cycle")
        for weights in (None, [2, 1])
    },
    "own node": lambda: mixed(9).apply(RunningSum),
    "own node without state": lambda: mixed(16).apply(Replayed),
    "torchdata node": lambda: sn.source(torchdata.nodes.IterableWrapper(range(9))),
    "full batches": lambda: (
        mixed(20)
        .map(lambda n: {"cls": b"%d" % n if n % 5 else b"bad"})
        .fields(batch_size=2, on_error="skip")
    ),
    "rebatch": lambda: (
        indexed([pa.record_batch({"n": range(at, at + 5)}) for at in range(0, 20, 5)])
        .apply(sn.tables.rebatch, 3, shuffle_rows=10, seed=1)
        .map(pa.RecordBatch.to_pydict)
    ),
    "Hugging Face dataset": lambda: sn.source(hf_rows()).shuffle(),
    "Hugging Face stream": lambda: sn.source(hf_rows().to_iterable_dataset(2)),
}


@pytest.mark.parametrize("name", NODES)
def test_a_nodes_version_1_state_resumes_and_its_order_stands(name):
    check_order_and_state(NODES[name], frozen("node_states_v1.json")[name])


def numbers(batch):
    return batch["n"].to_pylist()


def first(item):
    return item[0]


#: By name, the extension of four files of ten records each, and how they are read.
READERS = {
    "tar": ("tar", lambda files, **o: sn.read_tar(files, **o).map(first)),
    "zip": ("zip", lambda files, **o: sn.read_zip(files, **o).map(first)),
    "tfrecord": ("tfrecord", lambda files, **o: sn.read_tfrecord(files, parse=False, **o).map(int)),
    "beton": ("beton", lambda files, **o: sn.read_beton(files, **o).map(lambda s: int(s["n"]))),
    "jsonl": ("jsonl", sn.read_jsonl),
    "lines": ("txt", sn.read_lines),
    "parquet": ("parquet", sn.read_parquet),
    "arrow": ("arrow", sn.read_arrow),
}
TABLES = {
    "parquet": sn.read_parquet,
    "arrow": sn.read_arrow,
    "csv": sn.read_csv,
    "jsonl": sn.read_jsonl,
}


def reader_graphs(folder):
    graphs = {}
    for name, (extension, read) in READERS.items():
        for is_indexed in (True, False):
            graphs[f"{name}, indexed={is_indexed}"] = lambda r=read, e=extension, i=is_indexed: (
                r(folder / f"*.{e}", indexed=i).shuffle(seed=1).shard(1, 2)
            )
    for name, read in TABLES.items():
        graphs[f"batches of {name}"] = lambda r=read, e=name: (
            r(folder / f"*.{e}", batch_size=3).shuffle(seed=1).shard(1, 2).map(numbers)
        )
    graphs["list_files"] = lambda: (
        sn.list_files(folder, "*.t*").shuffle().map(lambda file: Path(file.path).name)
    )
    graphs["image_folder"] = lambda: (
        sn.image_folder(folder).shuffle().map(lambda s: (Path(s["image"].path).name, s["label"]))
    )
    return graphs


def unpacked(folder):
    with zipfile.ZipFile(FROZEN / "more_reader_files_v1.zip") as archive:
        archive.extractall(folder)
    return folder


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return unpacked(tmp_path_factory.mktemp("frozen"))


@pytest.mark.parametrize("name", reader_graphs(Path()))
def test_a_readers_version_1_state_resumes_and_its_order_stands(files, name):
    check_order_and_state(reader_graphs(files)[name], frozen("more_reader_states_v1.json")[name])


@pytest.mark.parametrize("name", ["jsonl", "lines", "beton"])
def test_a_version_1_index_serves_its_reader(tmp_path, name):
    file = f"0.{READERS[name][0]}"
    build = lambda: READERS[name][1](tmp_path / file, indexed=True)  # noqa: E731
    unpacked(tmp_path)
    items = list(build())
    # The frozen index takes the place of the new one, with the times of the unpacked file.
    (index,) = (tmp_path / ".spdl_nodes").glob(f"{file}.*.index")
    (new, _), (old, arrays) = read_index(index), read_index(tmp_path / f"{file}.index")
    with index.open("wb") as output:
        write_index(output, replace(old, stamp=new.stamp), arrays)
    stored = index.stat().st_ino, index.read_bytes()
    assert list(build()) == items and len(items) == 10
    assert (index.stat().st_ino, index.read_bytes()) == stored


class Noise(sn.FieldOperation):
    def apply(self, batch, out, rows):
        draws = [rng.bit_generator.random_raw() for rng in (*rows.rngs, rows.rng)]
        for row, draw in enumerate(draws[:-1]):
            out[row] = batch[row] + (draw ^ draws[-1]) % 256


PICTURES = (np.arange(8 * 16 * 16 * 3) ** 2 // 7 % 191 + 20).astype(np.uint8).reshape(8, 16, 16, 3)
#: A field's list, with arguments under which each draw shows in the pixels.
IMAGE_STEPS = {
    "RandomCrop": lambda: [V.RandomCrop(12, padding=2)],
    "RandomResizedCrop": lambda: [V.RandomResizedCrop(12)],
    "flips": lambda: [V.RandomHorizontalFlip(), V.RandomVerticalFlip()],
    "RandomAffine": lambda: [V.RandomAffine(30, (0.2, 0.2), (0.8, 1.2), 10, "bilinear")],
    "RandomRotation": lambda: [V.RandomRotation(90, "bilinear")],
    "ColorJitter": lambda: [V.ColorJitter(0.5, 0.5, 0.5, 0.2)],
    "GaussianBlur": lambda: [V.GaussianBlur(3, (0.3, 1.0))],
    "RandomGrayscale": lambda: [V.RandomGrayscale(0.5)],
    "RandomInvert": lambda: [V.RandomInvert()],
    "RandomSolarize": lambda: [V.RandomSolarize(100)],
    "RandomPosterize": lambda: [V.RandomPosterize(2)],
    "RandomEqualize": lambda: [V.RandomEqualize()],
    "RandomAutocontrast": lambda: [V.RandomAutocontrast()],
    "RandomAdjustSharpness": lambda: [V.RandomAdjustSharpness(0)],
    "RandAugment": lambda: [V.RandAugment(interpolation="bilinear")],
    "TrivialAugmentWide": lambda: [V.TrivialAugmentWide(interpolation="bilinear")],
    "RandomErasing": lambda: [V.RandomErasing(0.8, (0.2, 0.5))],
    "RandomApply": lambda: [V.RandomApply([V.RandomInvert(1)])],
    "MixUp": lambda: [V.Decode(), V.ToDtype(torch.float32), V.MixUp(num_classes=8)],
    "CutMix": lambda: [V.Decode(), V.CutMix(num_classes=8)],
    "RandomChoice": lambda: [
        V.ToDtype(torch.float32),
        V.RandomChoice([V.MixUp(num_classes=8), V.CutMix(num_classes=8)]),
    ],
    "Views": lambda: [V.Views([V.RandomCrop(12)], [V.RandomCrop(12)])],
    "PerSample": lambda: [V.PerSample(lambda x: x + torch_draw(x) % 40), V.RandomCrop(12)],
    "FieldOperation": lambda: [V.Decode(), Noise()],
}


def some_pixels(images):
    images = torch.cat(images) if isinstance(images, list) else images
    return images[:, 0, 2::4, 2::4].flatten().int().tolist()


def image_draws(name, seed):
    samples = [{"image": image, "label": n} for n, image in enumerate(PICTURES)]
    node = indexed(samples).batch(4).fields(image=IMAGE_STEPS[name](), seed=seed)
    return [value for batch in node for value in some_pixels(batch["image"])]


def media_draws(folder, field, step, seed):
    file = sn.File(str(folder / {"video": "greys.mkv", "audio": "ramp.wav"}[field]))
    (batch,) = indexed([{field: file}] * 8).batch(8).fields(**{field: [step]}, seed=seed)
    starts = batch[field].flatten(1)[:, 0]
    return (starts * 2**15 if field == "audio" else starts).int().tolist()


def ffcv_draws(folder, order, seed):
    T, decoders = ffcv.transforms, ffcv.fields.decoders
    steps = [decoders.RandomResizedCropRGBImageDecoder((12, 12)), T.RandomHorizontalFlip()]
    steps += [T.RandomTranslate(2), T.Cutout(5), T.RandomBrightness(0.3), T.RandomContrast(0.3)]
    steps += [T.RandomSaturation(0.3), T.ImageMixup(1.0, False), T.ToTensor(), T.ToTorchImage()]
    options = {"order": ffcv.OrderOption[order], "seed": seed, "pipelines": {"image": steps}}
    loader = ffcv.Loader(str(folder / "pictures.ffcv"), 4, 1, **options)
    # Labels are spread out, so that the tolerance for pixels cannot hide another order.
    return [n for x, labels in loader for n in (*some_pixels(x), *(labels.flatten() * 9).tolist())]


def draws(folder):
    return {
        **{name: lambda seed, n=name: image_draws(n, seed) for name in IMAGE_STEPS},
        "RandomClip": lambda seed: media_draws(folder, "video", media.RandomClip(2), seed),
        "RandomAudioCrop": lambda seed: media_draws(
            folder, "audio", media.RandomAudioCrop(0.01), seed
        ),
        "ffcv RANDOM": lambda seed: ffcv_draws(folder, "RANDOM", seed),
        "ffcv QUASI_RANDOM": lambda seed: ffcv_draws(folder, "QUASI_RANDOM", seed),
    }


@pytest.mark.parametrize("name", draws(Path()))
def test_the_draws_for_a_seed_stand(files, name):
    """Within a level, since the draws are promised and the rounding of pixels is not."""
    saved = frozen("draws_v1.json")[name]
    np.testing.assert_allclose(draws(files)[name](3), saved, atol=1, rtol=0)
    assert np.abs(np.subtract(draws(files)[name](4), saved)).max() > 1


def test_every_random_operation_has_frozen_draws():
    source = Path(__file__).read_text()
    for prefix, module in (("V", V), ("media", media)):
        drawing = [n for n in module.__all__ if getattr(getattr(module, n), "draws", None) is True]
        assert drawing and [name for name in drawing if f"{prefix}.{name}(" not in source] == []


def cached_kinds(number):
    return {
        "file": sn.File("/a/b.jpg"),
        "buffers": [bytearray(b"a"), None, True, "é"],
        "scalar": np.float32(number),
        "records": np.array([(1, 2.0)], [("a", "<i2"), ("b", ">f4")]),
        "channels last": torch.arange(8).bfloat16().view(1, 2, 2, 2).permute(0, 3, 1, 2),
        "batch": pa.record_batch({"n": [number]}),
        "table": pa.table({"n": [number]}),
    }


def test_a_version_1_cache_gives_each_kind_of_value(files):
    node = indexed([7]).map(pytest.fail).cache(files / ".cache", "v1")
    assert repr(list(node)) == repr([cached_kinds(7)])
