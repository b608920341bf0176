"""`strict=False`, with the ranks simulated in one process."""

import io
import json
import random
import tarfile
from collections import Counter
from itertools import islice

import plain
import pytest
from graphs import both_sources, indexed, pull, stream

import spdl_nodes as sn

FILES = [[(file, row) for row in range(size)] for file, size in enumerate([7, 2, 0, 11, 5, 1] * 4)]
ROWS = [row for file in FILES for row in file]
ODD = list(range(1, 120, 2))


def files(at):
    return indexed(FILES).shuffle().shard(*at, tail="exact")


def odd(at):
    return indexed(range(120)).shuffle().shard(*at, tail="exact").filter(plain.is_odd)


def shuffled_file(rows):
    return indexed(rows).shuffle()


#: How to build a rank's graph, its items over all ranks, and whether none may repeat.
GRAPHS = {
    "filter": (odd, ODD, True),
    "skip": (
        lambda at: odd(at).map(plain.fail_on_fives, on_error="skip"),
        [x for x in ODD if x % 5],
        True,
    ),
    "flat_map": (lambda at: files(at).flat_map(iter), ROWS, True),
    "two flat_maps": (lambda at: files(at).flat_map(iter).flat_map(lambda x: [x]), ROWS, True),
    "interleave": (lambda at: files(at).interleave(shuffled_file, 3).prefetch(), ROWS, True),
    "interleave streams": (lambda at: files(at).map(list).interleave(stream), ROWS, True),
    "block shuffle": (lambda at: files(at).interleave(list).shuffle(buffer=4), ROWS, False),
    "repeat": (lambda at: files(at).flat_map(iter).repeat(2), ROWS * 2, False),
    "repeat_each": (lambda at: odd(at).repeat_each(3), ODD * 3, False),
    "unbatch": (lambda at: odd(at).batch(3).unbatch(), ODD, False),
    "route": (lambda at: odd(at).route(bool, {True: lambda n: n.map(abs)}), ODD, False),
    "unordered": (lambda at: odd(at).map(plain.jitter, workers=3, ordered=False), ODD, False),
    "dealt stream": (
        lambda at: stream(range(300)).shuffle(buffer=7).shard(*at, tail="exact").map(abs),
        list(range(300)),
        False,
    ),
    "dealt, then shuffled": (
        lambda at: stream(range(300)).shard(*at, tail="exact").shuffle(buffer=7),
        list(range(300)),
        False,
    ),
    "merge": (
        lambda at: sn.merge(odd(at), files(at).flat_map(iter), weights=[1, 2]),
        ODD + ROWS,
        True,
    ),
    "concat": (lambda at: sn.concat(odd(at), files(at).interleave(list)), ODD + ROWS, True),
    "indexed merge": (
        lambda at: sn.merge(
            files(at).map(str), indexed(ODD).shard(*at, tail="exact"), weights=[1, 2]
        ),
        [*map(str, FILES), *ODD],
        False,
    ),
    "indexed repeat": (
        lambda at: indexed(ODD).shuffle().shard(*at, tail="exact").repeat(2),
        ODD * 2,
        False,
    ),
    "one-to-one": (lambda at: indexed(ODD).shuffle().shard(*at, tail="exact"), ODD, False),
}


def saved(node):
    return json.loads(json.dumps(node.state_dict()))


def job(build, world_size, states=None):
    nodes = [build((rank, world_size)) for rank in range(world_size)]
    reports = [node.load_state_dict(states, strict=False) for node in nodes if states]
    assert all(report == reports[0] for report in reports)
    for node in nodes:
        node.set_epoch(1)
    return nodes, reports and reports[0]


@pytest.mark.parametrize("name", GRAPHS)
def test_other_world_sizes_lose_nothing_and_repeat_what_they_say(name):
    build, wanted, exact = GRAPHS[name]
    for seed in range(8):
        rng = random.Random(seed)
        seen, states, repeated = [], None, 0
        for last, world_size in enumerate(rng.sample(range(1, 6), 3), -2):
            nodes, report = job(build, world_size, states)
            if report:
                assert not report.uncounted
                repeated += report.repeated
            for node in nodes:
                seen += node if last == 0 else islice(node, rng.choice([0, 1, 2, 5, 9, 14]))
            states = [saved(node) for node in nodes]
        assert not Counter(wanted) - Counter(seen), seed
        assert len(seen) - len(wanted) == repeated, seed
        assert not (exact and repeated)


@pytest.mark.parametrize("name", GRAPHS)
def test_a_run_that_was_handed_over_resumes_exactly_and_then_has_normal_epochs(name):
    build = GRAPHS[name][0]
    old, _ = job(build, 3)
    for steps, node in zip((9, 2, 5), old, strict=True):
        pull(node, steps)
    nodes, _ = job(build, 2, [saved(node) for node in old])
    rest, states = [], [saved(nodes[1])]
    for item in nodes[1]:
        rest.append(item)
        states.append(saved(nodes[1]))
    same = sorted if name == "unordered" else list
    for taken in range(0, len(rest), 4):
        again = build((1, 2))
        again.load_state_dict(states[taken])
        assert same(again) == same(rest[taken:])
    fresh = build((1, 2))
    fresh.set_epoch(2)
    assert same(nodes[1]) == same(fresh)


@pytest.mark.parametrize("name", ["filter", "interleave", "repeat", "dealt stream", "merge"])
def test_ranks_that_each_know_one_old_state_lose_nothing(name, caplog):
    build, wanted, _ = GRAPHS[name]
    old, _ = job(build, 3)
    seen = [item for node in old for item in pull(node, 8)]
    for rank in range(2):
        node = build((rank, 2))
        report = node.load_state_dict(saved(old[rank]), strict=False)
        assert "2 of the 3 old ranks" in str(report) and str(report) in caplog.text
        seen += node
    assert not Counter(wanted) - Counter(seen)


@pytest.mark.parametrize("steps", [3, 10])
def test_only_a_place_in_the_stream_without_its_count_is_uncounted(steps):
    build = GRAPHS["dealt, then shuffled"][0]
    old, _ = job(build, 2)
    for node in old:
        pull(node, steps)
    states = [saved(node) for node in old]
    report = job(build, 3, states)[1]
    assert (report.repeated, report.uncounted) == (6, ())
    uncounted = json.loads(json.dumps(states).replace(".dealt", ".other"))
    # In the first block, the place is still the stream's beginning.
    assert bool(job(build, 3, uncounted)[1].uncounted) == (steps > 7)


@pytest.fixture(scope="module")
def archives(tmp_path_factory):
    folder = tmp_path_factory.mktemp("archives")
    for number, rows in enumerate(filter(None, FILES)):
        with tarfile.open(folder / f"{number:02}.tar.gz", "w:gz") as archive:
            for row in rows:
                member = tarfile.TarInfo("{}-{}.txt".format(*row))
                member.size = 1
                archive.addfile(member, io.BytesIO(b"x"))
    return str(folder / "*.tar.gz")


@pytest.mark.parametrize("buffer", [None, 5])
def test_a_reader_keeps_each_files_progress(archives, buffer):
    def build(at):
        keys = sn.read_webdataset(archives).map(lambda sample: sample["__key__"])
        return (keys.shuffle(buffer=buffer) if buffer else keys).shard(*at).prefetch()

    seen, states, repeated = [], None, 0
    for world_size, steps in ((4, 7), (3, 9), (5, None)):
        nodes, report = job(build, world_size, states)
        repeated += report.repeated if report else 0
        seen += [key for node in nodes for key in islice(node, steps)]
        states = list(map(saved, nodes))
    assert set(seen) == {"{}-{}".format(*row) for row in ROWS}
    assert len(seen) - len(ROWS) == repeated == (4 * 2 + 3 * 4 if buffer else 0)
    with pytest.raises(ValueError, match="fewer files than ranks: 20 for 21"):
        next(build((0, 21)))


def test_augmentations_are_those_of_the_uninterrupted_run():
    def build(at):
        return files(at).flat_map(iter).random_map(plain.draw)

    old, _ = job(build, 4)
    seen = [item for node in old for item in pull(node, 9)]
    seen += [item for node in job(build, 3, list(map(saved, old)))[0] for item in node]
    assert sorted(seen) == sorted(job(build, 1)[0][0])


def test_batches_by_key_repeat_what_was_given_after_the_oldest_held_item():
    def build(at):
        return odd(at).batch(3, by=lambda x: x % 3)

    old, _ = job(build, 2)
    seen = [x for node in old for batch in pull(node, 4) for x in batch]
    nodes, report = job(build, 3, list(map(saved, old)))
    seen += [x for node in nodes for batch in node for x in batch]
    assert set(seen) == set(ODD) and len(seen) - len(ODD) == report.repeated > 0


def test_an_endless_stream_goes_on_from_an_epochs_end():
    def build(at):
        return files(at).flat_map(iter).epoch_length(10)

    old = [build((rank, 3)) for rank in range(3)]
    seen = [item for node in old for item in node]
    for rank in range(2):
        node = build((rank, 2))
        assert node.load_state_dict(list(map(saved, old)), strict=False).repeated == 0
        seen += node
        assert node.epoch == 1
    assert len(seen) == len(set(seen)) == 50


def test_a_rank_with_nothing_left_does_not_begin_the_next_epoch_alone():
    def build(at):
        return indexed(FILES[:2]).repeat(2).shard(*at, tail="exact").flat_map(iter)

    old = [build((rank, 2)) for rank in range(2)]
    pull(old[0], 8), list(old[1])
    nodes = [build((rank, 3)) for rank in range(3)]
    for node in nodes:
        node.load_state_dict(list(map(saved, old)), strict=False)
    assert [list(node) for node in nodes] == [[], [], FILES[0][1:]]


def test_what_cannot_keep_its_progress_is_refused():
    for after in (lambda n: n.shuffle(), lambda n: n.cache(), lambda n: n.fork(1)[0]):
        old = [after(indexed(range(9)).shard(rank, 2)) for rank in range(2)]
        next(old[0])
        with pytest.raises(sn.StateMismatch, match="even with strict=False"):
            after(indexed(range(9)).shard(0, 3)).load_state_dict(list(map(saved, old)), False)
    with pytest.raises(sn.StateMismatch, match="seed=0"):
        indexed(ODD).shuffle(1).load_state_dict(indexed(ODD).shuffle(0).state_dict(), strict=False)


def test_strict_loading_names_the_way_out():
    old, _ = job(odd, 2)
    next(old[1])
    with pytest.raises(sn.StateMismatch, match=r"world_size 2.*strict=False"):
        odd((0, 3)).load_state_dict(list(map(saved, old)))
    old, _ = job(GRAPHS["one-to-one"][0], 2)
    pull(old[0], 4)
    with pytest.raises(sn.StateMismatch, match="different steps"):
        GRAPHS["one-to-one"][0]((0, 3)).load_state_dict(list(map(saved, old)))


def mix(source, weights, **options):
    parts = [source(range(start, start + size)) for start, size in ((0, 60), (100, 90), (200, 30))]
    return sn.merge(*parts, weights=weights, **options)


def by_source(items):
    return [[x for x in items if x // 100 == number] for number in range(3)]


@both_sources
def test_new_weights_keep_each_sources_progress(source):
    for seed in range(10):
        rng, seen, state = random.Random(seed), [], None
        for count in (rng.randrange(1, 70), rng.randrange(70), None):
            node = mix(source, [rng.randint(1, 9) + rng.random() for _ in range(3)])
            assert not state or node.load_state_dict(state, strict=False).repeated == 0
            seen += islice(node, count)
            state = saved(node)
        assert by_source(seen) == by_source(sorted(mix(source, None)))


@both_sources
@pytest.mark.parametrize("stop", ["all", "first", "cycle"])
def test_new_weights_hold_at_once(source, stop):
    old, new = (mix(source, weights, stop=stop) for weights in ([8, 1, 1], [1, 8, 1]))
    seen = pull(old, 50)
    with pytest.raises(sn.StateMismatch, match="strict=False"):
        new.load_state_dict(saved(old))
    new.load_state_dict(saved(old), strict=False)
    rest = list(new)
    assert [len(part) for part in by_source(rest[:50])] == pytest.approx([5, 40, 5], abs=1)
    parts = list(zip(by_source(seen + rest), (60, 90, 30), strict=True))
    for part, size in parts:
        assert [x % 100 for x in part] == [count % size for count in range(len(part))]
    assert (any if stop == "first" else all)(len(part) >= size for part, size in parts)


def test_new_weights_and_world_size_at_once_in_an_endless_mix():
    def build(at, weights):
        parts = [sn.source(range(start, start + 10**9)).repeat() for start in (0, 10**9)]
        return sn.merge(*parts, weights=weights).shard(*at).batch(12 // at[1])

    seen, state = [], None
    for world_size, weights in ((4, [3, 1]), (3, [1, 3]), (2, [1, 3])):
        nodes = [build((rank, world_size), weights) for rank in range(world_size)]
        for node in nodes:
            assert not state or node.load_state_dict(state, strict=world_size == 2).repeated == 0
            seen += [x for batch in pull(node, 10) for x in batch]
        state = saved(nodes[-1])
    firsts = sum(x < 10**9 for x in seen)
    assert firsts == pytest.approx(90 + 30 + 30, abs=2)
    assert sorted(seen) == [*range(firsts), *range(10**9, 10**9 + 360 - firsts)]


@both_sources
def test_new_weights_before_a_filtered_shard_need_all_ranks(source):
    def build(at, weights):
        return mix(source, weights).shard(*at, tail="exact").filter(plain.is_odd).shuffle(buffer=4)

    old = [build((rank, 2), [5, 1, 1]) for rank in range(2)]
    seen = [x for node in old for x in pull(node, 10)]
    if source is indexed:
        with pytest.raises(sn.StateMismatch, match="all their states"):
            build((0, 2), [1, 1, 5]).load_state_dict(saved(old[0]), strict=False)
    for rank in range(2):
        node = build((rank, 2), [1, 1, 5])
        report = node.load_state_dict(list(map(saved, old)), strict=False)
        seen += node
    assert set(seen) == set(filter(plain.is_odd, mix(source, None)))
    assert 4 <= len(seen) - 90 <= report.repeated  # The shard counts items before the filter.
