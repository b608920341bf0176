"""`Checkpoint` in one process. test_torchrun.py has it on several."""

import io
import json
from pathlib import Path

import plain
import pytest
import torch
from graphs import indexed, pull, stream
from torch.utils.data import DistributedSampler

import spdl_nodes as sn
from spdl_nodes.nodes.rank_states import pack

FROZEN = Path(__file__).parents[1] / "frozen" / "checkpoints_v1.json"


@pytest.fixture
def become(monkeypatch):
    def set_rank(rank, world_size):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", str(world_size))

    return set_rank


def saved_by(become, build, steps):
    """Return what ranks that take `steps` see, and their checkpoint."""
    seen, states = [], []
    for rank, count in enumerate(steps):
        become(rank, len(steps))
        seen += pull(node := build(), count)
        states.append(node.state_dict())
    return seen, pack(states)


def rest(become, build, world_size, saved, strict=True):
    seen = []
    for rank in range(world_size):
        become(rank, world_size)
        sn.Checkpoint(node := build(), strict=strict).load_state_dict(saved)
        node.set_epoch(0)
        seen += node
    return seen


def exact():
    return indexed(range(10)).shuffle().shard(tail="exact")


def files():
    return indexed(range(12)).shuffle().shard(tail="exact").interleave(plain.copies)


def test_a_loader_goes_through_torch_save_without_pickles():
    def build():
        return sn.DataLoader(range(20), 2, shuffle=True, generator=torch.Generator().manual_seed(3))

    batches, loader, again, file = list(build()), build(), build(), io.BytesIO()
    pull(loader, 4)
    torch.save(sn.Checkpoint(loader).state_dict(), file)
    sn.Checkpoint(again).load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    torch.testing.assert_close(list(again), batches[4:])


@pytest.mark.parametrize("steps", [(2, 2, 2, 2), (3, 3, 2, 2)])
@pytest.mark.parametrize("wrap", [lambda node: node, sn.DataLoader])
def test_another_world_size_sees_the_remainder_once(become, steps, wrap):
    seen, saved = saved_by(become, lambda: wrap(exact()), steps)
    assert sorted(seen + rest(become, lambda: wrap(exact()), 3, saved)) == list(range(10))


def test_equal_states_are_stored_once(become):
    assert len(saved_by(become, exact, [1] * 4)[1]["ranks"]) == 1


def test_a_stream_needs_strict_false_for_another_world_size(become):
    _, saved = saved_by(become, files, (3, 3))
    with pytest.raises(sn.StateMismatch, match="strict=False"):
        rest(become, files, 3, saved)


@pytest.mark.parametrize(
    "build",
    [
        lambda: stream(range(9)).shard(0, 1),
        lambda: sn.source(DistributedSampler(range(9), 2, 0)),
        lambda: sn.DataLoader(range(9), sampler=DistributedSampler(range(9), 2, 0)),
    ],
)
def test_data_split_by_other_means_keeps_its_world_size(become, build):
    _, saved = saved_by(become, build, (2, 2))
    assert rest(become, build, 2, saved)
    with pytest.raises(sn.StateMismatch, match="2"):
        rest(become, build, 3, saved)


def test_the_rank_may_become_known_after_loading(become, monkeypatch):
    seen, saved = saved_by(become, files, (3, 3))
    wanted = rest(become, files, 3, saved, strict=False)
    monkeypatch.delenv("RANK")
    nodes, got = [files() for _ in range(3)], []
    for node in nodes:
        node.load_state_dict(saved, strict=False)
    for rank, node in enumerate(nodes):
        become(rank, 3)
        got += node
    assert got == wanted and len(seen + got) == 18


@pytest.mark.parametrize(
    ("change", "text"),
    [
        ({"checkpoint_version": 2}, "upgrade"),
        ({"ranks": ["json:{"]}, "damaged"),
        ({"ranks": ["binary:AAAA"]}, "damaged"),
        ({"ranks": []}, "0 states"),
    ],
)
def test_a_bad_checkpoint_says_what_is_wrong(change, text):
    checkpoint = sn.Checkpoint(exact())
    with pytest.raises(sn.StateMismatch, match=text):
        checkpoint.load_state_dict(checkpoint.state_dict() | change)
    with pytest.raises(sn.StateMismatch, match="node's own state"):
        checkpoint.load_state_dict(exact().state_dict())


def test_version_1_checkpoints_load(become):
    frozen = json.loads(FROZEN.read_text())
    for name, world_size, strict in (("files", 2, True), ("files", 3, False), ("handed", 3, True)):
        seen = frozen["seen"] + rest(become, files, world_size, frozen[name], strict)
        assert sorted(seen) == [x for file in range(12) for x in plain.copies(file)]
    become(0, 1)
    layer = torch.nn.Linear(1, 1)
    sn.Checkpoint(layer).load_state_dict(frozen["binary"])
    assert (layer.weight.item(), layer.bias.item()) == (2, 3)
