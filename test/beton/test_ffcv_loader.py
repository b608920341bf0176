"""`spdl_nodes.ffcv`: the loader, the writer and operations of the user's own."""

import gc
import os
import random
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
from beton_samples import PAGE, Parsed, Words, by_pillow, encoded, pixels, sample, write
from numpy.random import randint

import spdl_nodes as sn
from spdl_nodes.ffcv import DatasetWriter, Loader
from spdl_nodes.ffcv import transforms as T
from spdl_nodes.ffcv.fields import Field, IntField, JSONField, NDArrayField, RGBImageField
from spdl_nodes.ffcv.fields.decoders import (
    CenterCropRGBImageDecoder,
    FloatDecoder,
    IntDecoder,
    RandomResizedCropRGBImageDecoder,
    SimpleRGBImageDecoder,
)
from spdl_nodes.ffcv.loader import OrderOption
from spdl_nodes.ffcv.pipeline import PipelineSpec
from spdl_nodes.ffcv.pipeline.allocation_query import AllocationQuery
from spdl_nodes.ffcv.pipeline.compiler import Compiler
from spdl_nodes.ffcv.pipeline.operation import Operation
from spdl_nodes.ffcv.reader import Reader
from spdl_nodes.ffcv.traversal_order import TraversalOrder
from spdl_nodes.storage import ObjectChanged

IMAGES = np.stack([pixels(number, 12, 10) for number in range(7)])
LABELS_ONLY = {"image": None}


def written(path, dataset, **fields):
    fields = fields or {"image": RGBImageField(), "label": IntField()}
    DatasetWriter(path, fields, PAGE, num_workers=1).from_indexed_dataset(dataset)
    return path


@pytest.fixture(scope="module")
def seven(tmp_path_factory):
    return written(
        tmp_path_factory.mktemp("ffcv") / "a.beton", list(zip(IMAGES, range(7), strict=True))
    )


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    samples = [(encoded(pixels(n)) if n % 2 else pixels(n), n) for n in range(7)]
    return write(tmp_path_factory.mktemp("ffcv") / "mixed.beton", samples)


def labels(loader):
    return [label for batch in loader for label in batch[-1].flatten().tolist()]


class Apply(Operation):
    """Runs `function(batch, ids)`, and keeps the state that it was declared with."""

    def __init__(self, function):
        self.function = function

    def declare_state_and_memory(self, previous_state):
        self.given = previous_state
        return previous_state, None

    def generate_code(self):
        function = self.function

        def code(batch, _, ids):
            return batch if (result := function(batch, ids)) is None else result

        code.with_indices = True
        return code


class AddId(Operation):
    def declare_state_and_memory(self, previous_state):
        dtype = np.dtype(np.int32)
        return replace(previous_state, dtype=dtype), AllocationQuery(previous_state.shape, dtype)

    def generate_code(self):
        each = Compiler.get_iterator()

        def add(images, out, ids):
            assert len(images) == len(out) == len(ids)
            for row in each(len(ids)):
                out[row] = images[row].astype(np.int32) + 1000 * ids[row]
            return out

        add.is_parallel = add.with_indices = True
        return add


@pytest.mark.parametrize("order", OrderOption)
def test_an_id_gives_the_same_result_in_any_order_and_the_tail_is_clean(seven, order):
    indices, orders = [6, 1, 5, 0, 4, 2, 3], set()
    pipelines = {"image": [SimpleRGBImageDecoder(), AddId(), T.ToTensor()]}
    loader = Loader(seven, 3, 2, True, order, False, 5, indices, pipelines, drop_last=False)
    for batches in [list(loader) for _ in range(3)]:
        assert [len(images) for images, _ in batches] == [3, 3, 1] and len(loader) == 3
        ids = labels(batches)
        expected = IMAGES[ids] + 1000 * np.reshape(ids, (7, 1, 1, 1))
        np.testing.assert_array_equal(torch.cat([images for images, _ in batches]), expected)
        assert sorted(ids) == list(range(7))
        orders.add(tuple(ids))
    assert orders == {tuple(indices)} if order is OrderOption.SEQUENTIAL else len(orders) == 3


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_mixed_sizes_are_right_at_each_boundary_of_a_one_row_tail(mixed, device):
    seen = []

    def look(batch, ids):
        is_array = isinstance(batch, np.ndarray)
        layout = batch.flags.c_contiguous if is_array else batch.stride()[1:]
        where = "numpy" if is_array else batch.device.type
        seen.append((tuple(batch.shape), str(batch.dtype), where, layout, len(ids)))

    class Halve(torch.nn.Module):
        def forward(self, images):
            return images / 2

    steps = [RandomResizedCropRGBImageDecoder((8, 6)), T.RandomHorizontalFlip(), T.ToTensor()]
    steps += [T.ToDevice(torch.device(device)), T.ToTorchImage(), Halve()]
    probed = [each for step in steps for each in (step, Apply(look))]
    for pipeline in (probed, steps):
        pipelines = {"image": pipeline, "label": [IntDecoder(), T.ToTensor(), T.Squeeze()]}
        *full, (images, label) = Loader(mixed, 3, 2, pipelines=pipelines, drop_last=False)
        assert [each.shape for each, _ in full] == [(3, 3, 8, 6)] * 2
        assert (images.shape, images.dtype) == ((1, 3, 8, 6), torch.float32)
        assert images.device.type == device and label.tolist() == [6]
    assert [each for each in seen if each[-1] == 1] == [
        ((1, 8, 6, 3), "uint8", "numpy", True, 1),
        ((1, 8, 6, 3), "uint8", "numpy", True, 1),
        ((1, 8, 6, 3), "torch.uint8", "cpu", (18, 3, 1), 1),
        ((1, 8, 6, 3), "torch.uint8", device, (18, 3, 1), 1),
        ((1, 3, 8, 6), "torch.uint8", device, (1, 18, 3), 1),
        ((1, 3, 8, 6), "torch.float32", device, (1, 18, 3), 1),
    ]
    assert [probe.given.shape for probe in probed[1::2]] == [(8, 6, 3)] * 4 + [(3, 8, 6)] * 2


def test_steps_on_a_device_run_on_the_loops_thread(seven):
    threads = {}
    note = lambda name: Apply(lambda *_: threads.update({name: threading.current_thread()}))  # noqa: E731
    pipeline = [note("before"), T.ToTensor(), T.ToDevice("meta"), note("after")]
    list(Loader(seven, 7, pipelines={"label": pipeline}))
    assert threads["after"] is threading.current_thread() is not threads["before"]


@pytest.mark.parametrize("os_cache", [True, False])
def test_omitted_fields_get_their_decoders_in_the_files_order(tmp_path, os_cache):
    samples = [{**sample(n), "raw": IMAGES[n], "jpeg": encoded(IMAGES[n])} for n in range(4)]
    path = write(tmp_path / "a.beton", samples)
    pipelines = {"score": [FloatDecoder(), T.ToTensor()], "label": []}
    (batch,) = Loader(path, 4, os_cache=os_cache, pipelines=pipelines)
    raw, label, data, jpeg, score, notes, array, tensor = batch
    assert type(batch) is tuple and all(isinstance(each, torch.Tensor) for each in batch)
    np.testing.assert_array_equal(raw, IMAGES[:4])
    np.testing.assert_array_equal(jpeg, [by_pillow(each["jpeg"]) for each in samples])
    assert label.tolist() == [[-3], [-2], [-1], [0]] and score.tolist()[1] == [0.25]
    assert [bytes(row) for row in data] == [each["bytes"].ljust(9, b"\0") for each in samples]
    assert JSONField.unpack(notes) == [each["notes"] for each in samples]
    assert JSONField.unpack(notes[2]) == samples[2]["notes"]
    np.testing.assert_array_equal(array, [each["array"] for each in samples])
    assert tensor.dtype == torch.int16 and tensor[3].tolist() == [3, -3]


def test_one_source_feeds_several_outputs(seven):
    decoder, crop = SimpleRGBImageDecoder(), lambda: RandomResizedCropRGBImageDecoder((9, 9))
    pipelines = {
        "zeroed": PipelineSpec(decoder, transforms=[Apply(lambda batch, _: batch.fill(0))]),
        "image": [decoder, T.RandomHorizontalFlip(1)],
        "plain": PipelineSpec(decoder),
        "first": PipelineSpec("image", crop()),
        "second": PipelineSpec("image", transforms=[crop()]),
    }
    ((image, label, zeroed, plain, first, second),) = Loader(seven, 7, pipelines=pipelines)
    np.testing.assert_array_equal(image, IMAGES[:, :, ::-1])
    np.testing.assert_array_equal(plain, IMAGES)
    assert not zeroed.any() and len(label) == 7
    assert first.shape == second.shape == (7, 9, 9, 3) and (first != second).any()


def test_shared_memory_is_filled_once_for_all_uses(seven):
    class AddShared(Apply):
        def declare_shared_memory(self, previous_state):
            return AllocationQuery((1,), np.int64)

        def generate_code_for_shared_state(self):
            def fill(shared):
                shared[:] = np.random.randint(10**9, size=shared.shape)

            return fill

        def generate_code(self):
            return lambda batch, _, shared: batch + shared

    both = AddShared(None)
    pipelines = {"image": None, "label": [both], "twin": PipelineSpec("label", None, [both])}
    ((first, second),) = Loader(seven, 7, pipelines=pipelines)
    assert (first == second).all() and first.max() > 7


def test_a_seed_decides_everything_and_the_trainers_generators_are_left_alone(mixed):
    def noise(batch, ids):
        batch[:, 0] = np.random.randint(10**6, size=len(ids)) + randint(9) + random.randrange(9)

    def by_id(batch, ids):
        for row, number in enumerate(ids):
            np.random.seed(number)
            batch[row] = 10**9 * np.random.rand()

    def epochs(seed, workers):
        pipelines = {
            "image": [RandomResizedCropRGBImageDecoder((5, 5))],
            "label": [Apply(noise)],
            "fixed": PipelineSpec("label", None, [Apply(by_id)]),
        }
        loader = Loader(mixed, 7, workers, seed=seed, pipelines=pipelines)
        return [[each.tolist() for each in next(iter(loader))] for _ in range(2)]

    before = np.random.get_state()[1].tolist(), np.random.get_state()[2], random.getstate()
    first, second = epochs(1, 1)
    assert [first, second] == epochs(1, 3) and first[:2] != epochs(2, 1)[0][:2]
    assert first[0] != second[0] and first[1] != second[1]
    assert (
        first[2] == second[2] == [[int(10**9 * np.random.RandomState(n).rand())] for n in range(7)]
    )
    assert before == (
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
        random.getstate(),
    )


@pytest.mark.parametrize("order", OrderOption)
def test_ranks_share_a_subset(seven, monkeypatch, order):
    monkeypatch.setenv("WORLD_SIZE", "2")
    parts = []
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        options = {"order": order, "indices": [2, 3, 4, 5, 6], "pipelines": LABELS_ONLY}
        parts.append(labels(loader := Loader(seven, 1, distributed=True, **options)))
        assert len(loader) == 3
    assert list(map(len, parts)) == [3, 3] and {*parts[0], *parts[1]} == {2, 3, 4, 5, 6}
    assert len(labels(Loader(seven, 1, **options))) == 5


def test_filter_keeps_ids_and_settings(seven):
    loader = Loader(seven, 2, indices=[6, 1, 5, 0, 4])
    even = loader.filter("label", lambda label: label[0] % 2 == 0)
    assert even.indices.tolist() == [6, 0, 4] and labels(even) == [6, 0] and len(even) == 1
    assert list(loader.filter("image", lambda image: False)) == []
    assert labels(loader) == [6, 1, 5, 0]


def test_changes_take_effect_in_the_next_epoch(mixed):
    decoder = RandomResizedCropRGBImageDecoder((8, 8))
    loader = Loader(mixed, 2, order=OrderOption.RANDOM, pipelines={"image": [decoder]})
    first = labels(loader)
    decoder.output_size = (4, 6)
    assert {images.shape for images, _ in loader} == {(2, 4, 6, 3)}
    loader.next_epoch = 0
    assert labels(loader) == first
    loader.indices, loader.batch_size = np.array([5]), 1
    assert labels(loader) == [5] and len(loader) == 1


def test_loops_may_overlap_and_their_threads_end_with_the_loader(mixed):
    threads = set(threading.enumerate())
    loader = Loader(mixed, 1, 2, pipelines={"image": [CenterCropRGBImageDecoder((4, 4), 1)]})
    assert [(a.item(), next(iter(loader))[1].item()) for _, a in loader] == [
        (n, 0) for n in range(7)
    ]
    del loader
    gc.collect()
    for thread in set(threading.enumerate()) - threads:
        thread.join(10)
    assert set(threading.enumerate()) <= threads


def test_an_order_of_ones_own(seven):
    class Rotating(TraversalOrder):
        def sample_order(self, epoch):
            return np.roll(self.indices, epoch)[:3]

    loader = Loader(seven, 1, order=Rotating, pipelines=LABELS_ONLY)
    assert (len(loader), labels(loader), labels(loader)) == (3, [0, 1, 2], [6, 0, 1])


@pytest.mark.parametrize(
    "pipelines, message",
    [
        ({}, "one size.*RandomResizedCropRGBImageDecoder or CenterCropRGBImageDecoder"),
        ({"label": [T.ToTensor(), IntDecoder()]}, "must be the first"),
        ({"label": [FloatDecoder()]}, "start with IntDecoder"),
        ({"label": [T.RandomHorizontalFlip()]}, "takes .H, W, C. images"),
        ({"label": [T.ToDevice("cpu")]}, "put ToTensor"),
        ({"label": [torch.nn.Identity()]}, "put ToTensor"),
        ({"label": [T.ToTensor]}, "with its brackets"),
        ({"label": T.ToTensor()}, "must be a list"),
        ({"labels": []}, "has only"),
        ({"twin": PipelineSpec(T.ToTensor())}, "in another pipeline"),
        ({"image": [CenterCropRGBImageDecoder(8, 1)]}, "output_size must be"),
        (
            {
                "image": [
                    CenterCropRGBImageDecoder((8, 8), 1),
                    *(T.ToTensor(), T.ToDevice("meta"), T.Cutout(2)),
                ]
            },
            "move it before ToTensor",
        ),
    ],
)
def test_a_mistake_shows_when_the_loader_is_made(mixed, pipelines, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Loader(mixed, 2, pipelines=pipelines and {**LABELS_ONLY, **pipelines})


def test_errors_reach_the_loop(tmp_path):
    path = write(tmp_path / "a.beton", [(encoded(each), 0) for each in IMAGES])
    with pytest.raises(ZeroDivisionError) as raised:
        list(Loader(path, 2, pipelines={"label": [Apply(lambda *_: 1 / 0)]}))
    assert "Apply in pipeline 'label'" in raised.value.__notes__[0]
    file = Parsed(path)
    other = encoded(pixels(0, 8, 8))  # A sound JPEG, but not of the size in its row.
    for data in (b"junk", other):
        with open(path, "r+b") as changed:
            changed.seek(file.table[3][1])
            changed.write(data)
        with pytest.raises(sn.FormatError, match="beton: sample 3 is damaged"):
            list(Loader(path, 2))
    loader = Loader(path, 2)
    os.truncate(path, 100)
    with pytest.raises(ObjectChanged):
        list(loader)


class Caption(NDArrayField):
    def __init__(self, letters):
        super().__init__(np.dtype(np.uint8), (letters,))

    def encode(self, destination, text, malloc):
        letters = np.frombuffer(text.encode().ljust(self.shape[0]), np.uint8)
        super().encode(destination, letters, malloc)


class LastLetter(Operation):
    def declare_state_and_memory(self, previous_state):
        return replace(previous_state, shape=(), dtype=np.uint8), AllocationQuery((), np.uint8)

    def generate_code(self):
        read = self.memory_read

        def decode(ids, out, metadata, storage_state):
            out[:] = [read(metadata[n]["pointers"][0], storage_state)[-1] for n in ids]
            return out

        return decode


class LoadableWords(Words, Field):
    from_binary = staticmethod(lambda binary: LoadableWords("ascii"))

    def get_decoder_class(self):
        return LastLetter


def test_custom_fields(tmp_path):
    dataset = [("ab", ["xy", "z"]), ("c", ["w"])]
    path = written(tmp_path / "a", dataset, caption=Caption(3), words=LoadableWords("ascii"))
    classes = {"caption": Caption, "words": LoadableWords}
    ((captions, letters),) = Loader(path, 2, custom_fields=classes)
    assert Reader(path, classes).alloc_table.tolist() == Parsed(path).table
    assert list(map(bytes, captions)) == [b"ab ", b"c  "] and bytes(letters) == b"yw"
    with pytest.raises(ValueError, match="custom_fields="):
        Loader(path, 2)


class SeedsGlobally:
    def __len__(self):
        return 50

    def __getitem__(self, index):
        np.random.seed(index)
        return index, np.random.rand(3), os.getpid()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_writer_reads_a_dataset_in_processes(tmp_path):
    fields = {"n": IntField(), "x": NDArrayField(np.dtype("f8"), (3,)), "pid": IntField()}
    writer = DatasetWriter(path := tmp_path / "a", fields, num_workers=2)
    writer.from_indexed_dataset(SeedsGlobally(), range(10, 50), 4, shuffle_indices=True)
    samples = list(sn.read_beton(path))
    numbers = [each["n"] for each in samples]
    assert numbers != sorted(numbers) == list(range(10, 50))
    assert all((each["x"] == np.random.RandomState(each["n"]).rand(3)).all() for each in samples)
    assert len({each["pid"] for each in samples} - {os.getpid()}) == 2


def test_the_writer_takes_webdataset_pipelines(tmp_path):
    samples = [{"png": image, "cls": number} for number, image in enumerate(IMAGES)]
    shards = sn.write_webdataset(tmp_path, samples, max_samples=4, progress=False)
    writer = DatasetWriter(path := tmp_path / "a", {"image": RGBImageField(), "label": IntField()})
    writer.from_webdataset(shards, lambda dataset: dataset.decode("rgb8").to_tuple("png", "cls"))
    ((images, numbers),) = Loader(path, 7)
    np.testing.assert_array_equal(images, IMAGES)
    assert numbers.flatten().tolist() == list(range(7))


@pytest.mark.parametrize("order", OrderOption)
def test_the_traversal_order_tells_and_sets_what_a_loop_gives(seven, order):
    loader = Loader(seven, 1, order=order, indices=[6, 1, 5, 0], pipelines=LABELS_ONLY)
    told = [loader.first_traversal_order, loader.traversal_order.sample_order(1)]
    assert [each.tolist() for each in told] == [labels(loader), labels(loader)]
    assert loader.traversal_order.indices.tolist() == [6, 1, 5, 0]
    loader.traversal_order.indices = np.array([2, 3, 4])
    loader.generate_code()
    assert (following := loader.next_traversal_order().tolist()) == labels(loader)
    assert sorted(following) == [2, 3, 4] and loader.field_name_to_f_ix["label"] == 1


def test_a_loop_can_be_closed(seven):
    loader = Loader(seven, 1, pipelines=LABELS_ONLY)
    next(loop := iter(loader))
    loop.close()
    next(later := iter(loader))
    loop.close()
    assert list(loop) == [] and labels(later) == [1, 2, 3, 4, 5, 6]
