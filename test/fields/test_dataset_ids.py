"""`rows.ids`: each sample holds its own number, which its id must equal."""

import itertools
from functools import partial

import pytest
import torch
from field_samples import Numbered, WriteId, column, fail_on
from graphs import check, stream

import spdl_nodes as sn
from spdl_nodes import vision as V

BAD = partial(fail_on, {2, 3, 7})


def odd(sample):
    return sample["number"] % 2


async def copied(sample):
    return dict(sample)


GRAPHS = {
    "shuffle, shard": lambda n: n.shuffle().shard(1, 3),
    "shard, shuffle": lambda n: n.shard(2, 3).shuffle(),
    "select": lambda n: n.select([9, 2, 2, 5, 0]).shuffle(),
    "split, sample": lambda n: n.split([0.7, 0.3])[0].sample(9),
    "repeat": lambda n: n.skip(6).shuffle().repeat(2).repeat_each(2).take(13),
    "epoch_length": lambda n: n.shuffle().epoch_length(7),
    "filter": lambda n: n.shuffle().filter(odd).shuffle(buffer=3).repeat(2).shard(1, 2),
    "filter by key": lambda n: n.shuffle().filter(bool, key="number"),
    "maps": lambda n: n.map(dict).shuffle().map(copied, workers=2).random_map(lambda s, _: s),
    "flat_map": lambda n: n.shuffle().flat_map(lambda sample: [sample] * (sample["number"] % 3)),
    "skip": lambda n: n.shuffle().map(BAD, key="number", on_error="skip"),
    "replace": lambda n: n.map(BAD, key="number", on_error="replace").shuffle().shard(0, 2),
    "cache": lambda n: n.enumerate().map(lambda pair: pair[1]).cache().shuffle().prefetch(),
    "zip": lambda n: sn.zip(n, sn.source(range(7))).shuffle().map(lambda pair: pair[0]),
    "one dataset twice": lambda n: sn.concat(n.select([8, 9]), n.filter(odd)),
    "two datasets": lambda n: sn.merge(n.shuffle(), sn.source(Numbered(4, 10)), weights=[2, 1]),
}


def assert_right(batches):
    assert len(column(batches, "id")) > 2
    assert torch.equal(column(batches, "id"), column(batches, "number"))


@pytest.mark.parametrize("name", GRAPHS)
def test_ids_are_right_on_any_workers_and_after_any_resume(name):
    samples = GRAPHS[name](sn.source(Numbered(10))).batch(4)
    node, plain = samples.fields(id=[WriteId()]), samples.fields()
    for batches in sn.testing.check_node(node, workers=[2], backends=["thread"]):
        assert_right(batches)
        assert torch.equal(column(batches, "number"), column(plain, "number"))
    assert node.state_dict() == samples.fields().state_dict()


@pytest.mark.parametrize("per_sample", [False, True])
@pytest.mark.parametrize("on_error", ["skip", "replace"])
def test_ids_follow_the_samples_that_fields_skips_or_replaces(on_error, per_sample):
    samples = sn.source([*map(Numbered(10).__getitem__, range(10))]).shuffle().shard(0, 1)
    lists = {"number": [V.PerSample(BAD)], "id": [WriteId(per_sample)]}
    for batches in check(samples.fields(**lists, batch_size=4, on_error=on_error)):
        assert_right(batches)
        assert len(column(batches, "id")) == (7 if on_error == "skip" else 10)


def test_ids_pass_grouped_batches_and_masked_padding():
    samples = sn.source(Numbered(10)).shuffle()
    assert_right(list(samples.batch(2, by=odd).fields(id=[WriteId()])))
    masked = list(samples.shard(3, 4, tail="mask").batch(2).fields(id=[WriteId()]))
    assert_right([batch for batch, _ in masked])
    assert masked[-1][1].tolist() == [False]


def test_ids_are_right_after_a_resume_on_other_ranks():
    def build(rank, world_size):
        samples = sn.source(Numbered(30)).shuffle().shard(rank, world_size, tail="exact")
        return samples.batch(2).fields(id=[WriteId()])

    before = [build(rank, 2) for rank in range(2)]
    batches = [batch for node in before for batch in itertools.islice(node, 2)]
    for rank in range(3):
        (node := build(rank, 3)).load_state_dict(before[0].state_dict())
        batches += node
    assert_right(batches)
    assert sorted(column(batches, "id").tolist()) == list(range(30))


def test_ids_number_the_records_of_indexed_shards(tmp_path):
    samples = [{"__key__": f"{n:02}", "cls": str(n).encode(), "txt": b"x"} for n in range(9)]
    sn.write_webdataset(tmp_path / "a.tar", sn.source(samples))
    shards = sn.read_webdataset(tmp_path / "a.tar", cache_dir=tmp_path / "index")
    batches = list(shards.shuffle().batch(4).fields(cls=[WriteId()], txt=None, workers=2))
    keys = [int(key) for batch in batches for key in batch["__key__"]]
    assert column(batches, "cls").tolist() == keys != sorted(keys)
    streamed = sn.read_webdataset(tmp_path / "a.tar", indexed=False)
    with pytest.raises(TypeError, match="Only an indexed source"):
        streamed.batch(2).fields(cls=[WriteId()])


@pytest.mark.parametrize(
    ("build", "text"),
    [
        (lambda n: stream([{}]), "Only an indexed source"),
        (lambda n: n.select([1, 0]).cache(), "cache.*Put it before"),
        (lambda n: sn.zip(n, n.shuffle()), "zip.*Put it before"),
        (lambda n: n.batch(2).unbatch(), "unbatch"),
        (lambda n: n.route(odd, {0: lambda even: even, 1: lambda rest: rest}), "route"),
    ],
)
def test_a_graph_that_would_lose_the_ids_is_refused(build, text):
    with pytest.raises(TypeError, match=text):
        build(sn.source(Numbered(4))).batch(2).fields(id=[WriteId()])
