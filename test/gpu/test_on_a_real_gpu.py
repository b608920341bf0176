"""What no stand-in can tell."""

import pytest
import torch
import torch.distributed as dist
from torch.nn.utils.rnn import pack_sequence

import spdl_nodes as sn
from spdl_nodes import vision as V

pytestmark = pytest.mark.gpu

ROWS = torch.arange(24.0).view(12, 2)


def test_pin_memory_pins_what_is_on_the_cpu():
    (item,) = sn.source([{"here": ROWS, "there": ROWS.cuda()}]).pin_memory().prefetch()
    assert item["here"].is_pinned() and torch.equal(item["here"], ROWS) and item["there"].is_cuda


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 2, "worker_method": "thread"}], ids=str
)
def test_the_drop_in_pins(options):
    batches = list(sn.DataLoader(ROWS, 4, pin_memory=True, **options))
    assert all(batch.is_pinned() for batch in batches) and torch.equal(torch.cat(batches), ROWS)


def test_copies_do_not_wait_for_the_step():
    with sn.source(range(40)).map(lambda n: torch.full((1 << 18,), n)).to_device("cuda") as node:
        spare = [list(node) for _ in range(2)]  # Allocating anew may wait for the whole GPU.
        del spare
        torch.cuda.synchronize()
        torch.cuda._sleep(4 * 10**9)
        assert len(list(node)) == 40 and not torch.cuda.current_stream().query()


def test_unusual_tensors_move_as_by_their_own_method():
    class Tagged(torch.Tensor):
        pass

    leaf = torch.ones(3, requires_grad=True)
    item = [ROWS.to_sparse(), ROWS.as_subclass(Tagged), leaf, pack_sequence([ROWS, ROWS[:3]])]
    ((sparse, tagged, moved, packed),) = sn.source([item]).to_device("cuda")
    assert sparse.is_cuda and torch.equal(sparse.to_dense().cpu(), ROWS)
    assert tagged.is_cuda and type(tagged) is Tagged
    assert packed.data.is_cuda and packed.batch_sizes.is_cpu
    moved.sum().backward()
    assert leaf.grad.tolist() == [1, 1, 1]


@pytest.mark.parametrize("own_stream", [False, True])
def test_a_fields_list_goes_on_on_the_gpu(own_stream):
    samples = [{"image": torch.full((3, 64, 64), n, dtype=torch.uint8)} for n in range(64)]
    steps = [V.CenterCrop(32), V.ToDevice("cuda"), V.Normalize(0, 1 / 255)]
    node = sn.source(samples).batch(4).fields(image=steps, workers=2).prefetch().to_device("cuda")
    means = []
    with node, torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        for batch in node:
            torch.cuda._sleep(20_000_000)
            means.append(batch["image"].mean((1, 2, 3)))
        assert torch.cat(means).round().tolist() == list(range(64))


def test_a_graph_runs_and_is_saved_under_nccl(tmp_path, monkeypatch):
    for name in "NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME":
        monkeypatch.setenv(name, "lo")
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")

    def graph():
        return sn.source(range(12)).shard().batch(4).collate().to_device("cuda").sync_ranks()

    dist.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        with graph() as node, graph() as resumed:
            dist.all_reduce(first := next(node))
            sn.Checkpoint(resumed).load_state_dict(sn.Checkpoint(node).state_dict())
            node.close()
            assert torch.cat([first, *resumed]).tolist() == list(range(12))
    finally:
        dist.destroy_process_group()
