"""`to_device` and `V.ToDevice`: streams, lifetimes and state."""

import copy
import threading
from collections import namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from graphs import eventually, notes, our_threads

import spdl_nodes as sn
from spdl_nodes import vision as V

Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True)
class Record:
    values: torch.Tensor
    name: str


class Custom:
    """Like transformers' `BatchEncoding`, it changes itself."""

    __slots__ = ("values",)

    def __init__(self, values):
        self.values = values

    def to(self, device):
        self.values = self.values.to(device=device, non_blocking=False)
        return self


def batch(number):
    return torch.full((4096,), number)


def numbers(count=12):
    return sn.source(range(count)).map(batch)


GRAPHS = {
    "last": lambda: numbers().to_device("cuda"),
    "after a prefetch": lambda: numbers().prefetch(2).to_device("cuda"),
    "before a prefetch": lambda: numbers().to_device("cuda").prefetch(2),
    "custom": lambda: numbers().map(Custom).to_device("cuda").map(lambda each: each.values),
}


@pytest.mark.parametrize("graph", GRAPHS)
@pytest.mark.parametrize("own_stream", [False, True])
def test_a_slow_step_reads_the_batch_that_it_was_given(gpu, graph, own_stream):
    with GRAPHS[graph]() as node:
        next(node)  # The loop's stream may change between epochs.
        with gpu.on(gpu.new_stream() if own_stream else gpu.default_stream()):
            seen = [gpu.slow_clone(each) for _ in range(2) for each in node]
    gpu.synchronize()
    assert [int(each.sum()) for each in seen] == [4096 * number for number in range(12)] * 2


def test_the_stream_may_change_within_an_epoch(gpu):
    with numbers().to_device("cuda") as node:
        next(node)
        with gpu.on(gpu.new_stream()):
            seen = [gpu.slow_clone(next(node)) for _ in range(11)]
    gpu.synchronize()
    assert [int(each.sum()) for each in seen] == [4096 * number for number in range(1, 12)]


def test_work_on_the_gpu_upstream_is_waited_for_and_kept(gpu):
    node = numbers().to_device("cuda").map(gpu.slow_clone).prefetch(2).to_device("cuda")
    with node, gpu.on(stream := gpu.new_stream()):
        seen = [gpu.slow_clone(each) for each in node]
        stream.synchronize()
        assert [int(each.sum()) for each in seen] == [4096 * number for number in range(12)]


def test_the_fields_operation_is_as_safe(gpu):
    operation = V.ToDevice("cuda")
    seen = [gpu.slow_clone(operation.apply(batch(number), None, None)) for number in range(6)]
    gpu.synchronize()
    assert [int(each.sum()) for each in seen] == [4096 * number for number in range(6)]


def test_the_next_batch_is_copied_during_the_step_which_is_never_waited_for(fake_gpu):
    with numbers().to_device("cuda") as node:
        step = fake_gpu.slow_clone(next(node))
        eventually(lambda: sum(stream.done for stream in fake_gpu.streams) == 2)
        assert [int(next(node)[0]) for _ in range(11)] == list(range(1, 12))
    assert fake_gpu.default_stream().done == 0 and step[0] != 0


def test_memory_is_recycled(fake_gpu):
    for each in numbers(50).to_device("cuda"):
        fake_gpu.slow_clone(each)
        fake_gpu.default_stream().synchronize()
    pinned = [block for block in fake_gpu.blocks.values() if block.stream is None]
    assert len(pinned) == 1 and len(fake_gpu.blocks) <= 6


def test_nested_batches_keep_their_form_and_the_source_is_left_alone(gpu):
    images = torch.arange(120.0).view(2, 4, 5, 3).permute(0, 3, 1, 2)
    odd = [images, images[:, :, ::2], batch(1)[:1].expand(5), torch.tensor(True), batch(0)[:0]]
    item = {
        "odd": odd,
        "pair": Pair(Record(batch(2), "a"), (Custom(batch(3)), None, "text")),
        "space": SimpleNamespace(values=batch(4)),
    }
    with sn.source([item]).to_device("cuda") as node:
        moved = next(node)
    record, (custom, *rest) = moved["pair"].left, moved["pair"].right
    assert (record.name, rest) == ("a", [None, "text"])
    leaves = [*moved["odd"], record.values, custom.values, moved["space"].values]
    for leaf, expected in zip(leaves, [*odd, batch(2), batch(3), batch(4)], strict=True):
        assert (
            gpu.holds(leaf) and leaf.dtype == expected.dtype and torch.equal(leaf.cpu(), expected)
        )
    assert leaves[0].stride() == images.stride()
    assert not gpu.holds(item["pair"].right[0].values) and not gpu.holds(item["space"].values)


def test_an_objects_own_method_may_compute_with_what_it_moved(gpu):
    class Summing:
        def to(self, device):
            return int(batch(3).to(device).sum())

    assert list(sn.source([Summing()]).to_device("cuda")) == [3 * 4096]


@pytest.mark.parametrize("graph", GRAPHS)
def test_the_state_counts_what_the_loop_has_received(gpu, graph):
    with GRAPHS[graph]() as node:
        for taken, _ in enumerate(node, 1):
            with copy.copy(node) as resumed:
                resumed.set_epoch(0)
                resumed.load_state_dict(node.state_dict())
                assert [int(each[0]) for each in resumed] == list(range(taken, 12))


def test_a_state_does_not_depend_on_the_device(gpu):
    with numbers().to_device("cuda") as node:
        next(node)
        on_cpu = numbers().to_device("cpu")
        on_cpu.load_state_dict(node.state_dict())
    assert next(on_cpu)[0] == 1


def test_errors_come_in_their_turn_and_no_thread_is_left(gpu):
    class Broken:
        def to(self, device):
            raise KeyError("no")

    before = set(our_threads())
    with sn.source([batch(1), Broken()]).to_device("cuda") as node:
        assert next(node)[0] == 1
        with pytest.raises(KeyError) as caught:
            next(node)
    assert "to_device" in notes(caught)
    assert set(our_threads()) <= before


def test_the_dataset_is_read_on_the_loops_thread(gpu):
    class Threads(list):
        def __getitem__(self, index):
            return threading.get_ident()

    assert set(sn.source(Threads([0] * 4)).to_device("cuda")) == {threading.get_ident()}


def test_workers_inherit_the_loops_gpu(monkeypatch):
    thread = threading.local()
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: getattr(thread, "index", 0))
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: setattr(thread, "index", index))
    torch.cuda.set_device(3)
    with (
        sn.source(range(4)).map(lambda _: torch.cuda.current_device(), workers=2).prefetch() as node
    ):
        assert list(node) == [3] * 4


def test_the_padding_mask_goes_along(gpu):
    node = sn.source(range(3)).shard(1, 2, tail="mask").batch(2).collate().to_device("cuda")
    ((_, valid),) = node
    assert gpu.holds(valid) and valid.tolist() == [True, False]


@pytest.mark.parametrize("device", ["cuda:99", 99])
def test_a_missing_gpu_is_one_clear_error(device):
    for use in (
        lambda: next(numbers().to_device(device)),
        lambda: sn.io.decode_image(b"P5 1 1 255 \0", device=device),
    ):
        with pytest.raises(RuntimeError, match=r"cannot find here.*spdl-nodes doctor"):
            use()
