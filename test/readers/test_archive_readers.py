"""`read_tar`, `read_zip` and `read_tfrecord`, indexed and streamed."""

import gzip
import io
import random
import struct
import subprocess
import tarfile
import zipfile
import zlib

import pytest
from graphs import check
from servers import serve, serve_s3
from shard_files import both_ways, write_tar

import spdl_nodes as sn

MEMBERS = [("a.txt", b"one"), ("d/empty", b""), ("d/é" + "x" * 150 + ".TXT", b"two" * 500)]
MAC = [("._a.txt", b"x"), ("__MACOSX/d/._b", b"x"), ("d/.DS_Store", b"x")]


def write_zip(path, members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as archive:
        archive.mkdir("d")
        for name, data in members:
            archive.writestr(name, data)
    return path


ARCHIVES = pytest.mark.parametrize(
    ("read", "write"), [(sn.read_tar, write_tar), (sn.read_zip, write_zip)], ids=["tar", "zip"]
)


@both_ways
@ARCHIVES
def test_members_come_in_order_without_macos_metadata(tmp_path, read, write, indexed):
    paths = [write(tmp_path / "a", MAC + MEMBERS), write(tmp_path / "b", MEMBERS[:1] + MAC)]
    assert check(read(paths, indexed=indexed))[0] == MEMBERS + MEMBERS[:1]
    assert list(read(paths[0], "*.txt", indexed=indexed)) == MEMBERS[::2]
    assert list(read(paths[0], "d/*", indexed=indexed)) == MEMBERS[1:]


@ARCHIVES
def test_compression_is_told_by_content_locally_and_remotely(tmp_path, read, write):
    plain = write(tmp_path / "plain.gz", MEMBERS)
    (tmp_path / "packed").write_bytes(gzip.compress(plain.read_bytes()))
    assert len(read(plain)) == 3
    assert check(read([plain, tmp_path / "packed"]))[0] == MEMBERS * 2
    with serve(tmp_path) as server, read(f"{server.url}/p*") as node:
        assert list(node) == MEMBERS * 2


@both_ways
@ARCHIVES
def test_a_pattern_must_match_in_some_archive(tmp_path, read, write, indexed):
    paths = [write(tmp_path / "a", [("a.cls", b"1")]), write(tmp_path / "b", MEMBERS)]
    assert list(read(paths, "*.cls", indexed=indexed)) == [("a.cls", b"1")]
    for pattern, text in (("*.jpg", "and 1 more matches '.*jpg'"), ("*.{cls,txt}", "braces")):
        with pytest.raises(FileNotFoundError, match=text):
            list(read(paths, pattern, indexed=indexed, on_error="skip"))


def test_a_rank_whose_archives_have_no_match_warns(tmp_path, caplog):
    paths = [write_tar(tmp_path / "a", [("a.cls", b"1")]), write_tar(tmp_path / "b", MEMBERS)]
    assert list(sn.read_tar(paths, "*.cls", indexed=False).shard(1, 2, tail="exact")) == []
    assert "gives this rank nothing: no member of" in caplog.text


@both_ways
@pytest.mark.parametrize("read", [sn.read_tar, sn.read_webdataset])
def test_a_zip_is_not_taken_for_a_damaged_tar(tmp_path, read, indexed):
    with pytest.raises(sn.FormatError, match=r"a: This is a ZIP.*read_zip"):
        list(read(write_zip(tmp_path / "a", MEMBERS), indexed=indexed))


@pytest.mark.parametrize("start", [serve, serve_s3])
@pytest.mark.parametrize("folder", ["t", "t/"])
def test_a_remote_folder_is_explained(start, folder):
    with start({"t/a.tar": b""}) as server:
        node = sn.read_webdataset(f"{server.url}/{folder}", storage_options=server.options)
        with pytest.raises((OSError, sn.FormatError), match=r"as in '.*/t/\*\.tar'"):
            list(node)


def test_a_bad_gzip_checksum_casts_doubt_on_what_was_given(tmp_path, caplog):
    members = [(f"{n}.bin", random.Random(n).randbytes(100_000)) for n in range(8)]
    packed = bytearray(gzip.compress(write_tar(tmp_path / "a", members).read_bytes(), 0))
    packed[5000] ^= 1
    (tmp_path / "a").write_bytes(packed)
    assert next(iter(list(sn.read_tar(tmp_path / "a", on_error="skip")))) != members[0]
    assert "records that it has given may be corrupt" in caplog.text


@pytest.mark.parametrize("cached", [False, True])
def test_a_remote_zip_of_unknown_size_is_read(tmp_path, cached):
    write_zip(tmp_path / "a.zip", MEMBERS)
    with serve(tmp_path, chunked=True, ranges=False) as server:
        options = {"cache_dir": tmp_path / "cache"} if cached else {}
        with sn.read_zip(f"{server.url}/a.zip", **options) as node:
            assert list(node) == list(node) == MEMBERS


def test_a_remote_zip_takes_few_requests(tmp_path):
    members = [(f"{n}", random.Random(n).randbytes(30_000)) for n in range(60)]
    write_zip(tmp_path / "a.zip", members)
    with serve(tmp_path) as server, sn.read_zip(f"{server.url}/a.zip") as node:
        assert list(node) == members
        assert len(server.gets()) <= 3


@both_ways
def test_a_link_gives_its_targets_data(tmp_path, indexed):
    with tarfile.open(write_tar(tmp_path / "a.tar", MEMBERS[:1]), "a") as tar:
        for name, kind in (("hard", tarfile.LNKTYPE), ("soft", tarfile.SYMTYPE)):
            link = tarfile.TarInfo(name)
            link.type, link.linkname = kind, "a.txt"
            tar.addfile(link)
    wanted = [(name, b"one") for name in ("a.txt", "hard", "soft")]
    assert check(sn.read_tar(tmp_path / "a.tar", indexed=indexed))[0] == wanted


@both_ways
def test_a_zip_member_with_a_wrong_checksum_is_an_error_or_ends_its_file(tmp_path, indexed):
    path = write_zip(tmp_path / "a.zip", MEMBERS, zipfile.ZIP_STORED)
    path.write_bytes(path.read_bytes().replace(b"twotwo", b"twoTWO", 1))
    with pytest.raises(sn.FormatError, match=r"a\.zip: .*\.TXT.*checksum"):
        list(sn.read_zip(path, indexed=indexed))
    node = sn.read_zip(path, indexed=indexed, on_error="skip")
    assert (list(node), len(node.failures())) == (MEMBERS[:2], 1)


def test_max_bytes_bounds_inflation_and_raising_it_brings_a_skipped_member_back(tmp_path):
    path = write_zip(tmp_path / "a.zip", MEMBERS)
    assert [len(sn.read_zip(path, max_bytes=n, on_error="skip")) for n in (99, 9999)] == [2, 3]
    with pytest.raises(sn.FormatError, match="max_bytes=99"):
        list(sn.read_tar(write_tar(tmp_path / "a.tgz", MEMBERS, "w:gz"), max_bytes=99))


def masked_crc(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def framed(data):
    length = struct.pack("<Q", len(data))
    return length + masked_crc(length) + data + masked_crc(data)


def field(number, data):
    return bytes([number << 3 | 2, len(data)]) + data


def example(number):
    features = {
        b"name": field(1, field(1, b"n%d" % number)),
        b"box": field(2, field(1, struct.pack("<2f", number, 0.5))),
        b"label": field(3, field(1, bytes([number]))),
    }
    return field(1, b"".join(field(1, field(1, k) + field(2, v)) for k, v in features.items()))


@pytest.fixture
def records(tmp_path):
    (tmp_path / "a").write_bytes(b"".join(framed(example(number)) for number in range(3)))
    return tmp_path / "a"


@both_ways
def test_examples_are_parsed_chosen_or_left_as_bytes(records, indexed):
    whole = check(sn.read_tfrecord(records, indexed=indexed))[0][2]
    assert (whole["name"], whole["box"].tolist(), whole["label"].tolist()) == (
        [b"n2"],
        [2, 0.5],
        [2],
    )
    assert list(sn.read_tfrecord(records, parse=False, indexed=indexed)) == [
        *map(example, range(3))
    ]
    node = sn.read_tfrecord(records, {"name": str, "label": int, "box": list}, indexed=indexed)
    (batch,) = node.batch(3).fields()
    assert (batch["name"], batch["label"].tolist()) == (["n0", "n1", "n2"], [0, 1, 2])
    assert batch["box"].tolist() == [[number, 0.5] for number in range(3)]


@pytest.mark.parametrize("compress", [gzip.compress, zlib.compress])
def test_compressed_tfrecords_stream(records, compress):
    records.write_bytes(compress(records.read_bytes()))
    assert check(sn.read_tfrecord(records, {"label": int}))[0] == [{"label": n} for n in range(3)]


@both_ways
def test_a_damaged_tfrecord_is_an_error_or_ends_its_file(records, indexed):
    records.write_bytes(records.read_bytes().replace(b"n1", b"nX"))
    with pytest.raises(sn.FormatError, match=f"{records}: .*offset {len(framed(example(0)))}"):
        list(sn.read_tfrecord(records, indexed=indexed))
    node = sn.read_tfrecord(records, {"label": int}, indexed=indexed, on_error="skip")
    assert (list(node), len(node.failures())) == ([{"label": 0}], 1)


@pytest.mark.parametrize(
    ("features", "error", "text"),
    [
        ({"lable": int}, sn.FormatError, r"no feature 'lable', only \['box', 'label', 'name'\]"),
        ({"box": float}, sn.FormatError, "2 of float32 in feature 'box', not one float"),
        ({"name": int}, sn.FormatError, "1 of bytes"),
        (["label"], TypeError, "must map names"),
    ],
)
def test_wrong_features_are_explained(records, features, error, text):
    with pytest.raises(error, match=text):
        list(sn.read_tfrecord(records, features))


def test_a_record_that_is_no_example_points_to_parse(records):
    records.write_bytes(framed(b"\xff"))
    with pytest.raises(sn.FormatError, match="parse=False"):
        list(sn.read_tfrecord(records))


def test_a_compressed_zip_is_not_unpacked_to_disk_without_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("spdl_nodes.io._compression.MAX_INFLATED_BYTES", 1000)
    with zipfile.ZipFile(plain := io.BytesIO(), "w") as archive:
        archive.writestr("zeros", bytes(10**6))
    (path := tmp_path / "a.zip.gz").write_bytes(gzip.compress(plain.getvalue()))
    with pytest.raises(sn.FormatError, match=r"a\.zip\.gz: The archive inflates past"):
        list(sn.read_zip(path))
    assert list(sn.read_zip(path, max_bytes=10**7)) == [("zeros", bytes(10**6))]


@pytest.mark.skipif("GNU" not in subprocess.getoutput("tar --version"), reason="needs GNU tar")
@pytest.mark.parametrize("way", ["indexed", "stream", "gzip"])
@pytest.mark.parametrize("flags", ["-Hgnu", "-Hposix"])
def test_an_unreadable_member_fails_only_a_reader_that_wants_it(tmp_path, way, flags):
    with open(tmp_path / "holes", "wb") as file:
        for island in range(30):  # Too many for one header, and more data than one read gives.
            file.seek(island << 18)
            file.write(b"x" * 50_000)
    (tmp_path / "a.txt").write_bytes(b"a")
    (tmp_path / "z.txt").write_bytes(b"z")
    (tmp_path / "dangling").symlink_to("nowhere")
    (tmp_path / "b.txt").symlink_to("a.txt")
    names = ["a.txt", "holes", "dangling", "z.txt", "b.txt"]
    command = ["tar", flags, "-czSf" if way == "gzip" else "-cSf", "a.tar", *names]
    subprocess.run(command, cwd=tmp_path, check=True)
    path, indexed = tmp_path / "a.tar", way == "indexed"

    wanted = [("a.txt", b"a"), ("z.txt", b"z"), ("b.txt", b"a")]
    assert list(sn.read_tar(path, "*.txt", indexed=indexed)) == wanted
    assert [each["txt"] for each in sn.read_webdataset(path, indexed=indexed)] == [b"a", b"z", b"a"]
    for pattern, cause in ("h*", "'holes' .* is sparse"), ("d*", "'dangling' .* leads to nothing"):
        with pytest.raises(sn.FormatError, match=cause):
            list(sn.read_tar(path, pattern, indexed=indexed))
