"""Which samples a shard holds, and how `fields` decodes them."""

import io
import json
import random
import re
import wave

import numpy as np
import pytest
import torch
from graphs import check, notes, pull
from PIL import Image
from servers import serve
from shard_files import both_ways, ids, sample, write_shards, write_tar

import spdl_nodes as sn
from spdl_nodes import vision as V
from spdl_nodes.sources import tar_format, webdataset_stream


def read(tmp_path, names, **options):
    """Return the samples of a shard in which each member holds its own name."""
    members = [(name, name.encode("utf-8", "surrogateescape")) for name in names]
    return list(sn.read_webdataset(write_tar(tmp_path / "a.tar", members), **options))


def outline(samples):
    return [(each["__key__"], *list(each)[1:]) for each in samples]


@both_ways
def test_dotted_names_split_as_the_webdataset_package_splits_them(tmp_path, indexed):
    import webdataset

    names = ["a.b.jpg", "a.cls", "v1.0/x.seg.png", "v1.0/x.JPEG", "./x.jpg", "README", "é ü.txt"]
    names += ["d/" * 70 + "long.txt", "b.cls", "a.b.jpg", "a.cls"]
    ours = read(tmp_path, names, indexed=indexed)
    with open(tmp_path / "a.tar", "rb") as file:
        members = webdataset.tariterators.tar_file_expander([{"url": "", "stream": file}])
        theirs = list(webdataset.tariterators.group_by_keys(members))
    assert ours == [{k: v for k, v in each.items() if k != "__url__"} for each in theirs]
    assert outline(ours[:3]) == [
        ("a", "b.jpg", "cls"),
        ("v1.0/x", "seg.png", "jpeg"),
        ("./x", "jpg"),
    ]


@both_ways
def test_the_split_can_be_overridden(tmp_path, indexed):
    names = ["1.5_left.png", "1.5_right.png", "1.6_left.png", "1.6_left.txt"]
    with pytest.raises(sn.FormatError, match="second '5_left"):
        read(tmp_path, [*names, names[0]], indexed=indexed)
    assert outline(read(tmp_path, names, split="last", indexed=indexed))[1:] == [
        ("1.5_right", "png"),
        ("1.6_left", "png", "txt"),
    ]
    node = sn.read_webdataset(tmp_path / "a.tar", split=re.compile(r"(.*)_(.*)"), indexed=indexed)
    assert outline(node) == [("1.5", "left.png", "right.png"), ("1.6", "left.png", "left.txt")]


@both_ways
def test_litter_neither_makes_nor_parts_a_sample(tmp_path, indexed):
    names = ["._a.jpg", "a.jpg", "._a.cls", "a.cls", "d/.DS_Store", "d/._b.jpg", "d/b.jpg"]
    names += ["__MACOSX/d/b.jpg", "__meta__/info.json", "LICENSE", "d/b.cls", "\udcff.cls"]
    samples = read(tmp_path, names, indexed=indexed)
    assert outline(samples) == [("a", "jpg", "cls"), ("d/b", "jpg", "cls"), ("\udcff", "cls")]
    assert samples[1]["jpg"] == b"d/b.jpg"


@both_ways
@pytest.mark.parametrize(
    ("names", "text"),
    [
        (["a.jpg", "a.JPG"], "a.tar: member 'a.JPG' gives sample 'a' a second 'jpg'"),
        (["a.__key__"], "a second '__key__'"),
        (["one", "two"], "no member has a key and an extension.*read_tar"),
    ],
)
def test_a_shard_that_makes_no_samples_is_explained(tmp_path, indexed, names, text):
    with pytest.raises(sn.FormatError, match=text):
        read(tmp_path, names, indexed=indexed)


def test_an_unsorted_shard_is_joined_by_its_index_and_refused_by_a_stream(tmp_path):
    names = ["b.jpg", "a.cls", "b.cls", "a.jpg"]
    assert read(tmp_path, names) == [
        {"__key__": key, "jpg": f"{key}.jpg".encode(), "cls": f"{key}.cls".encode()} for key in "ba"
    ]
    with pytest.raises(sn.FormatError, match=r"sample 'b' do not follow each other.*--sort=name"):
        read(tmp_path, names, indexed=False)


@pytest.mark.parametrize("order", ["random", "by extension"])
def test_a_stream_gives_nothing_of_an_unsorted_shard(tmp_path, order):
    members = [(f"{n}.{name}", bytes(5000)) for name in ("jpg", "cls") for n in range(300)]
    if order == "random":
        random.Random(0).shuffle(members)
    else:
        members = [(name, data[:1]) for name, data in members]
    paths = [write_tar(tmp_path / "a.tar", members), write_shards(tmp_path, [2])]
    node = sn.read_webdataset(paths, indexed=False, on_error="skip")
    assert list(node) == [sample(0), sample(1)]
    assert "do not follow each other" in str(node.failures()[0].error)


@pytest.fixture
def long_shards(monkeypatch):
    """Any shard is then longer than what a stream holds back and remembers."""
    for name in ("_LEAST_HELD_BYTES", "_MOST_HELD_BYTES", "_KEYS_REMEMBERED"):
        monkeypatch.setattr(webdataset_stream, name, 1)


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_stream_gives_nothing_of_a_large_shard_with_its_images_first(tmp_path, is_remote):
    images = [(f"{n}.jpg", bytes(30_000)) for n in range(50)]
    write_tar(tmp_path / "apart.tar", [*images, *((f"{n}.cls", b"1") for n in range(50))])
    write_tar(tmp_path / "whole.tar", [*images, *((f"{n}.png", b"1") for n in range(50, 60))])
    with serve(tmp_path) as server:
        place = server.url if is_remote else tmp_path
        node = sn.read_webdataset(f"{place}/{{apart,whole}}.tar", indexed=False, on_error="skip")
        assert list(node) == list(sn.read_webdataset(tmp_path / "whole.tar"))
    (failure,) = node.failures()
    assert "apart.tar: the members of sample '0' do not follow" in str(failure.error)


@pytest.mark.parametrize("seed", range(8))
def test_a_stream_gives_nothing_of_large_members_in_any_order(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(webdataset_stream, "_MOST_HELD_BYTES", 30_000)
    monkeypatch.setattr(webdataset_stream, "_LEAST_HELD_BYTES", 1000)
    members = [
        (f"{n}.{name}", bytes(size))
        for n in range(300)
        for name, size in [("mp4", 3000), ("cls", 1)]
    ]
    random.Random(seed).shuffle(members)
    path = write_tar(tmp_path / "a.tar", members)
    with pytest.raises(sn.FormatError, match="do not follow each other"):
        next(sn.read_webdataset(path, indexed=False))


@pytest.mark.parametrize("is_long", [False, True])
@pytest.mark.parametrize(("mode", "indexed"), [("w", True), ("w", False), ("w:gz", False)])
def test_no_damage_lets_images_out_without_their_labels(tmp_path, request, mode, indexed, is_long):
    if is_long:
        request.getfixturevalue("long_shards")
    draw = random.Random(0).randbytes
    members = [(f"{n}.{name}", draw(1500)) for name in ("jpg", "cls") for n in range(8)]
    write_tar(path := tmp_path / "a.tar", members, mode)
    whole, sound = path.read_bytes(), write_shards(tmp_path, [1])
    size = len(whole) if mode == "w:gz" else 16 * 2048
    for number, at in enumerate(size * eighths // 8 // 512 * 512 + 100 for eighths in (2, 4, 6)):
        for kind, data in enumerate([whole[:at], whole[:at] + b"x" * 3000 + whole[at + 3000 :]]):
            (path := tmp_path / f"{number}-{kind}.tar").write_bytes(data)
            node = sn.read_webdataset([path, sound], indexed=indexed, on_error="skip")
            assert list(node) == [sample(0)]
            (failure,) = node.failures()
            assert kind or re.search("None of the shard's|do not follow", str(failure.error))


@pytest.mark.parametrize("held_bytes", [1, 3000, 1 << 20])
@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_a_shard_whose_end_is_unseen_is_searched_first(tmp_path, monkeypatch, mode, held_bytes):
    import webdataset

    monkeypatch.setattr(tar_format, "_TAIL_BYTES", (512,))  # As if the last member were huge.
    monkeypatch.setattr(webdataset_stream, "_LEAST_HELD_BYTES", 1)
    monkeypatch.setattr(webdataset_stream, "_ENOUGH_OF_ONE_FIELD", 1)
    monkeypatch.setattr(webdataset_stream, "_MOST_HELD_BYTES", held_bytes)
    images = [(f"{n}.jpg", b"%d" % n) for n in range(6)]
    write_tar(tmp_path / "apart.tar", [*images, ("0.cls", b"1")], mode)
    write_tar(tmp_path / "whole.tar", [*images, ("6.png", b"1")], mode)
    node = sn.read_webdataset(f"{tmp_path}/{{apart,whole}}.tar", indexed=False, on_error="skip")
    with open(tmp_path / "whole.tar", "rb") as file:
        members = webdataset.tariterators.tar_file_expander([{"url": "", "stream": file}])
        theirs = list(webdataset.tariterators.group_by_keys(members))
    assert list(node) == [{k: v for k, v in each.items() if k != "__url__"} for each in theirs]
    assert len(node.failures()) == 1


def test_a_shard_of_single_members_is_read_once(tmp_path, long_shards, monkeypatch):
    monkeypatch.setattr(webdataset_stream, "_searched", None)
    assert len(read(tmp_path, ["a.jpg", "b.jpg", "c.jpg", "README"], indexed=False)) == 3


@pytest.mark.parametrize("mode", ["w", "w:gz"])
@pytest.mark.parametrize("before", range(4))
@pytest.mark.usefixtures("long_shards")
def test_members_that_are_apart_are_found_after_any_resume(tmp_path, mode, before):
    members = [(name, b"") for name in ("a.jpg", "a.cls", "b.jpg", "c.jpg", "b.cls")]
    path = write_tar(tmp_path / "a.tar", members, mode)
    with sn.read_webdataset(path, indexed=False) as node:
        given = pull(node, before)
        state = node.state_dict()
    resumed = sn.read_webdataset(path, indexed=False)
    resumed.load_state_dict(state)
    with pytest.raises(sn.FormatError, match="sample 'b' do not follow"):
        given.extend(resumed)
    assert [each["__key__"] for each in given] == ["a", "b", "c"]


def test_a_stream_takes_samples_with_no_member_in_common(tmp_path, long_shards):
    names = ["a.jpg", "a.cls", "b.jpg", "c.jpg", "d.png", "e.png", "e.cls", "a.jpg", "f.txt"]
    wanted = read(tmp_path, names)
    assert len(wanted) == 7
    assert check(sn.read_webdataset(tmp_path / "a.tar", indexed=False))[0] == wanted


def test_an_indexed_graph_keeps_the_promises(tmp_path):
    node = sn.read_webdataset(write_shards(tmp_path, [3, 0, 4, 1]))
    assert (len(node), ids(node)) == (8, list(range(8)))
    first, second = check(node.shuffle().shard(1, 2).map(dict).prefetch(2), ("thread", "process"))
    assert ids(first) == list(sn.source(range(8)).shuffle().shard(1, 2)) != ids(second)


def test_an_indexed_state_resumes_on_another_world_size(tmp_path):
    shuffled = sn.read_webdataset(write_shards(tmp_path, [5, 9, 4])).shuffle(seed=1)
    old = shuffled.shard(0, 2)
    next(old), next(old), next(old)
    new = [shuffled.shard(rank, 3) for rank in range(3)]
    for node in new:
        node.load_state_dict(old.state_dict())
    assert [n for step in zip(*map(ids, new), strict=True) for n in step] == ids(shuffled)[6:]


def encoded(save):
    save(file := io.BytesIO())
    return file.getvalue()


def wav(frames, width=2, rate=8000):
    def save(file):
        with wave.open(file, "wb") as out:
            out.setparams((2, width, rate, 0, "NONE", ""))
            out.writeframes(np.asarray(frames, f"<i{width}").tobytes())

    return encoded(save)


def picture(number, kind):
    pixels = np.random.default_rng(number).integers(0, 256, (24, 32, 3), np.uint8)
    return encoded(lambda file: Image.fromarray(pixels).save(file, kind))


@both_ways
def test_extensions_pick_the_decoders(tmp_path, indexed):
    members = []
    for n in range(2):
        array = np.arange(6, dtype=">f4").reshape(2, 3).T + n
        fields = {
            "jpg": picture(n, "JPEG"), "seg.png": picture(n, "PNG"), "cls": b" %d\r\n" % -n,
            "txt": f"é{n}\n".encode(("utf-8-sig", "utf-16")[n]), "json": b'{"tags": [%d, 2]}' % n,
            "npy": encoded(lambda file, array=array: np.save(file, array)),
            "wav": wav([[n, -1], [2, 3]]), "pickle": b"stays",
        }  # fmt: skip
        members += [(f"{n}.{name}", data) for name, data in fields.items()]
    node = sn.read_webdataset(write_tar(tmp_path / "a.tar", members), indexed=indexed)
    (batch,) = node.batch(2).fields(workers=2)
    for name, kind in (("jpg", "JPEG"), ("seg.png", "PNG")):
        wanted = np.stack([Image.open(io.BytesIO(picture(n, kind))) for n in range(2)])
        assert np.array_equal(batch.pop(name).permute(0, 2, 3, 1), wanted)
    tensors = {name: batch.pop(name) for name in ("cls", "npy", "wav")}
    wanted = {
        "cls": torch.tensor([0, -1]),
        "npy": torch.arange(6.0).reshape(2, 3).T + torch.arange(2).reshape(2, 1, 1),
        "wav": torch.tensor([[[n, -1], [2, 3]] for n in range(2)], dtype=torch.int16),
    }
    torch.testing.assert_close(tensors, wanted, rtol=0, atol=0)
    assert batch == {
        "__key__": ["0", "1"], "txt": ["é0\n", "é1\n"], "pickle": [b"stays"] * 2,
        "json": [{"tags": [n, 2]} for n in range(2)],
    }  # fmt: skip


def test_shards_give_the_folders_batches(tmp_path):
    for number in range(10):
        (tmp_path / f"{number // 4}").mkdir(exist_ok=True)
        (tmp_path / f"{number // 4}/{number}.jpg").write_bytes(picture(number, "JPEG"))
    folder = sn.image_folder(tmp_path).map(lambda s: {"jpg": s["image"], "cls": s["label"]})
    members = [
        pair
        for n, each in enumerate(folder)
        for pair in ((f"{n}.jpg", each["jpg"].read()), (f"{n}.cls", b"%d" % each["cls"]))
    ]
    shards = [
        write_tar(tmp_path / "a.tar", members[:6]),
        write_tar(tmp_path / "b.tar", members[6:]),
    ]
    steps = {"jpg": [V.RandomResizedCrop(16), V.RandomHorizontalFlip()], "__key__": None}
    wanted = list(folder.shuffle().batch(4).fields(**steps))
    samples = sn.read_webdataset(shards).shuffle().batch(4)
    torch.testing.assert_close(check(samples.fields(**steps))[0], wanted, rtol=0, atol=0)
    with samples.fields(**steps, workers=1, backend="process") as node:
        torch.testing.assert_close(list(node), wanted, rtol=0, atol=0)


def test_fields_reads_a_run_at_once_leaves_dropped_members_unread_and_copies_none(
    tmp_path, monkeypatch
):
    from spdl_nodes.sources import indexed_files
    from spdl_nodes.vision._fusion import ImageDecoder

    fields = {"jpg": picture(0, "JPEG"), "mp4": b"large"}
    write_tar(tmp_path / "a.tar", [(f"{n}.{k}", v) for n in range(64) for k, v in fields.items()])
    runs, decoded = [], []
    read_ranges, decode_into = indexed_files.read_ranges, ImageDecoder.decode_into

    def watched_read(requests):
        runs.append(read_ranges(requests))
        return runs[-1]

    def watched_decode(self, values, *rest):
        decoded.extend(values)
        return decode_into(self, values, *rest)

    monkeypatch.setattr(indexed_files, "read_ranges", watched_read)
    monkeypatch.setattr(ImageDecoder, "decode_into", watched_decode)
    list(sn.read_webdataset(tmp_path / "a.tar").batch(64).fields(jpg=[V.Resize((8, 8))], mp4=None))
    parts = [part for run in runs for _, each in run for part in each]
    assert len(runs) < len(parts) == 64
    assert all(part is value for part, value in zip(parts, decoded, strict=True))


@both_ways
def test_missing_and_bad_members_are_named_or_skipped(tmp_path, indexed):
    members = [("a.cls", b"1"), ("a.txt", b""), ("b.txt", b""), ("c.cls", b"cat"), ("c.txt", b"")]
    batches = sn.read_webdataset(write_tar(tmp_path / "a.tar", members), indexed=indexed).batch(3)
    with pytest.raises(sn.FormatError, match=r"'cls'.*b'cat' is not a whole number") as caught:
        list(batches.fields())
    assert "'__key__': 'c'" in notes(caught)
    with pytest.raises(KeyError, match=r"'txt'\] in 'b'"):
        list(batches.fields(on_error="skip"))
    node = batches.fields(cls=[], on_error="skip")
    assert [batch["__key__"] for batch in node] == [["a"]]
    assert [type(failure.error) for failure in node.failures()] == [KeyError, sn.FormatError]


@pytest.mark.parametrize(
    "other", [wav([[1, 2]], width=4), wav([[1, 2], [3, 4]])], ids=["type", "size"]
)
def test_unlike_recordings_are_not_stacked(other):
    with pytest.raises(ValueError, match="one type and size"):
        list(sn.source([{"wav": wav([[1, 2]])}, {"wav": other}]).batch(2).fields())


def test_recordings_at_two_rates_are_not_stacked():
    samples = [{"wav": wav([[1, 2]], rate=rate)} for rate in (8000, 48000)]
    with pytest.raises(ValueError, match="8000 and 48000 Hz"):
        list(sn.source(samples).batch(2).fields())


def test_json_that_is_nested_too_deeply_is_refused():
    with pytest.raises(sn.FormatError, match="field 'json'"):
        list(sn.source([{"json": b"[" * 10**6}]).batch(1).fields())
    assert json.dumps(next(sn.source([{"json": b"null"}]).batch(1).fields())) == '{"json": [null]}'


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"split": "middle"}, ValueError, "'first', 'last'"),
        ({"on_error": "replace"}, ValueError, "'raise', 'skip'"),
        ({"shuffle": True}, TypeError, "no option 'shuffle'"),
        ({"indexed": "yes"}, TypeError, "indexed must be"),
        ({"interleave": 0}, ValueError, "at least 1"),
        ({"indexed": True}, ValueError, "0000.tar is compressed with gzip"),
    ],
)
def test_mistakes_are_explained(tmp_path, options, error, text):
    with pytest.raises(error, match=text):
        sn.read_webdataset(write_shards(tmp_path, [1], "w:gz"), **options)
