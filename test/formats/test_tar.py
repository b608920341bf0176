import gzip
import io
import shutil
import subprocess
import tarfile
import tracemalloc

import pytest
from format_samples import (
    COMPRESSORS,
    Pipe,
    is_view_of,
    noise,
    read_until_error,
    spoiled,
    write_with_hole,
    zstd,
)

from fuzz.writers import hard_link, symbolic_link, tar, tar_entry
from spdl_nodes.io import File, FormatError, _streams, iter_tar
from spdl_nodes.io._compression import Decompressed
from spdl_nodes.io._tar import index_tar, stream_tar

SIZES = [0, 1, 511, 512, 513, 1_100_000, 7, 2000]
MEMBERS = [(f"folder/{i}.bin", noise(size, i)) for i, size in enumerate(SIZES)]
TWO = [("a", b"first"), ("b", b"second")]
needs_gnu_tar = pytest.mark.skipif(
    not shutil.which("tar") or "GNU" not in subprocess.getoutput("tar --version"),
    reason="needs GNU tar",
)


def from_index(file, source=None):
    index = index_tar(file if source is None else source)
    for i, (offset, size) in enumerate(zip(index.offsets, index.sizes, strict=True)):
        yield index.name(i), file[offset : offset + size]
    if index.damage:
        raise FormatError(index.damage)


@pytest.fixture(params=["memory", "file", "pipe", "gzip", "gzip pipe", "index", "index of a file"])
def read(request, tmp_path):
    """Each way to read a tar, all of which must agree."""

    def members(file):
        if request.param == "index of a file":
            (tmp_path / "a.tar").write_bytes(file)
            with open(tmp_path / "a.tar", "rb") as opened:
                yield from from_index(file, opened)
            return
        found = {
            "memory": lambda: iter_tar(file),
            "file": lambda: iter_tar(io.BytesIO(file)),
            "pipe": lambda: iter_tar(Pipe(file)),
            "gzip": lambda: iter_tar(gzip.compress(file, 1)),
            "gzip pipe": lambda: iter_tar(Pipe(gzip.compress(file, 1))),
            "index": lambda: from_index(file),
        }[request.param]()
        yield from ((name, bytes(data)) for name, data in found)

    return members


def with_field(file, offset, value, signed=False):
    """Change the first header, and make its checksum right."""
    header = bytearray(file[:512])
    header[offset : offset + len(value)] = value
    header[148:156] = b" " * 8
    header[148:155] = b"%06o\0" % sum(memoryview(header).cast("b" if signed else "B"))
    return bytes(header) + file[512:]


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_names_and_sizes_in_every_format(read, format):
    names = [
        "x" * 100,
        "d" * 120 + "/" + "n" * 79,
        "données/画像 😀.jpg",
        "caf\udce9",
        "../../etc/x",
    ]
    if format != tarfile.USTAR_FORMAT:
        names += ["n" * 200, "é" * 3000, "a=b\nc" * 30]
    members = [*MEMBERS, *((name, b"data") for name in names), ("twice", b"1"), ("twice", b"2")]
    others = [tar_entry("d", type=tarfile.DIRTYPE), tar_entry("p", type=tarfile.FIFOTYPE)]
    file = tar([*others, *members], format=format, pax_headers={"comment": "as git writes"})
    assert list(read(file)) == members


def test_more_members_than_a_batch(read):
    members = [(str(i), noise(i % 700, i)) for i in range(700)]
    assert list(read(tar(members))) == members


def test_members_of_a_buffer_are_views():
    file = tar(MEMBERS)
    assert all(is_view_of(data, file) and data.readonly for _, data in iter_tar(file) if data)


@pytest.mark.parametrize("codec", COMPRESSORS)
def test_compressed_archives(codec, tmp_path):
    file = COMPRESSORS[codec](tar(MEMBERS))
    (tmp_path / "a.tar").write_bytes(file)
    for source in file, Pipe(file), File(tmp_path / "a.tar"):
        assert list(iter_tar(source)) == MEMBERS
    # Even a cut in the compression's trailer, after the last member, is noticed.
    for cut in file[: len(file) // 2], file[:-1]:
        seen = read_until_error(iter_tar(cut), f"{codec} data is cut off at offset {len(cut)}")
        assert seen == MEMBERS[: len(seen)]


def test_a_name_that_looks_like_compression(read):
    assert list(read(tar([("BZh91AY&SY", b"x")]))) == [("BZh91AY&SY", b"x")]


def test_old_writers(read):
    file = tar([("é", b"first"), TWO[1]], format=tarfile.GNU_FORMAT)
    expected = [("é", b"first"), TWO[1]]
    assert list(read(with_field(file, 257, bytes(8), signed=True))) == expected
    assert list(read(with_field(file, 124, b"         5 \0"))) == expected
    assert list(read(with_field(file, 345, b"14712345670\0"))) == expected  # GNU's access time.
    sized_folder = with_field(
        tar([tar_entry("d", type=tarfile.DIRTYPE), *TWO]), 124, b"00000010000"
    )
    assert list(read(sized_folder)) == TWO
    assert list(read(tar([tar_entry("d/", type=tarfile.AREGTYPE), *TWO]))) == TWO


def test_what_may_follow_the_last_member(read):
    body = tar(TWO)[:2048]
    assert list(read(tar([]))) == []
    assert list(read(body + bytes(512))) == TWO
    assert list(read(body + bytes(600_001))) == TWO
    assert list(read(body + bytes(1024) + b"left over" * 300)) == TWO
    assert list(read(tar(TWO) + tar(MEMBERS))) == TWO + MEMBERS
    assert list(read((body + bytes(1024)) * 2)) == TWO * 2


@pytest.mark.parametrize("blocks", [1, 8])
def test_zeroed_blocks_do_not_pass_for_the_end(read, blocks):
    file = tar([(str(i), b"x") for i in range(9)])
    file = file[:1024] + bytes(512 * blocks) + file[1024 + 512 * blocks :]
    assert read_until_error(read(file), f"zeros.* offset {1024 + 512 * blocks}") == [("0", b"x")]


def test_a_bad_checksum_is_an_error_with_its_offset(read):
    file = spoiled(tar(TWO), 1024 + 3)
    assert read_until_error(read(file), "offset 1024 has a bad checksum") == TWO[:1]
    assert read_until_error(read(b"text " * 200), "not a tar") == []


def test_a_cut_anywhere_is_an_error(read):
    members = [("a", b"first"), ("n" * 200, b"x" * 600)]
    file = tar(members)
    for size in [*range(0, 3584 + 512, 128), 513, 3583, 3585]:
        seen = read_until_error(read(file[:size]), r"offset \d+.*cut off|cut off at offset \d+")
        assert seen == members[: (size >= 1024) + (size >= 3584)]


def test_false_sizes_allocate_nothing(read):
    long_name = tar_entry("x", type=tarfile.GNUTYPE_LONGNAME, size=2**30).tobuf(tarfile.GNU_FORMAT)
    huge = tar_entry("huge", size=2**50).tobuf(tarfile.GNU_FORMAT)
    tracemalloc.start()
    try:
        read_until_error(read(long_name + bytes(9728)), "offset 0 .* past the limit of 1048576")
        read_until_error(read(huge + bytes(9728)), "'huge' at offset 0 is cut off")
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()
    read_until_error(read(tar([("n" * 65536, b"")])), "name past the limit of 65535")
    read_until_error(read(with_field(tar(TWO), 124, b"\xff" * 12)), "offset 0 has a bad size")
    damaged = tar([("n" * 200, b"")]).replace(b"210 path", b"999 path")
    read_until_error(read(damaged), "PAX header at offset 0 is damaged")


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_member_over_8_gib(tmp_path, format):
    size, path = 2**33 + 512, tmp_path / "big.tar"
    write_with_hole(path, tar_entry("big", size=size).tobuf(format), size - 3, b"end" + tar(TWO))
    (name, big), *rest = iter_tar(File(path))
    assert (name, len(big), big[-3:], rest) == ("big", size, b"end", TWO)
    with open(path, "rb") as file:
        index = index_tar(file)
        assert index.sizes.tolist() == [size, 5, 6]
        file.seek(offset := int(index.ends[0]))
        assert [end for *_, end in stream_tar(file, offset)] == index.ends[1:].tolist()


def test_links_give_their_targets_data(read):
    long_name = "deep/" * 30 + "c"
    file = tar(
        [
            ("./d/a", b"old"),
            hard_link("hard", "d/a"),
            symbolic_link("d/forward", "../" + long_name),
            tar_entry("d", type=tarfile.DIRTYPE),
            symbolic_link("to folder", "d/"),
            symbolic_link("to unlisted folder", "deep"),
            symbolic_link("through folder", "to folder/a"),
            symbolic_link("chain", "d/forward"),
            ("d/a", b"new"),
            (long_name, b"far"),
            hard_link("long", long_name),
            hard_link("long", "long"),  # GNU tar does this with a file that is named twice.
        ]
    )
    assert list(read(file)) == [
        ("./d/a", b"old"),
        ("hard", b"old"),
        ("d/forward", b"far"),
        ("through folder", b"new"),
        ("chain", b"far"),
        ("d/a", b"new"),
        (long_name, b"far"),
        ("long", b"far"),
        ("long", b"far"),
    ]


@pytest.mark.parametrize(
    "link",
    [
        hard_link("x", "missing"),
        symbolic_link("x", "missing"),
        symbolic_link("x", "x"),
        symbolic_link("x", "../a"),
        symbolic_link("x", "/etc/hostname"),
    ],
    ids=lambda link: link.linkname,
)
def test_a_link_to_nothing_is_an_error(read, link):
    message = f"'x' at offset 1024 is a link to '{link.linkname}'.*--dereference"
    assert read_until_error(read(tar([TWO[0], link, TWO[1]])), message) == TWO[:1]


def test_a_long_chain_of_links_is_refused():
    def chain(length):
        links = [symbolic_link(str(i), str(i + 1)) for i in range(length)]
        return iter_tar(tar([*links, (str(length), b"end")]))

    assert [data for _, data in chain(41)] == [b"end"] * 42
    assert read_until_error(chain(42), "'0' at offset 0 is a link") == []


def test_a_link_late_in_a_pipe_is_an_error_and_never_empty(monkeypatch):
    monkeypatch.setattr(_streams, "MAX_KEPT_BYTES", 100_000)
    file = tar([*MEMBERS, hard_link("x", "folder/1.bin")])
    assert read_until_error(iter_tar(Pipe(file)), "link at offset.*save it to a file") == MEMBERS
    assert list(iter_tar(io.BytesIO(file)))[-1] == ("x", MEMBERS[1][1])


def test_a_file_is_read_from_where_it_stands():
    file = io.BytesIO(b"prefix" + tar([*TWO, hard_link("c", "a")]))
    file.seek(6)
    assert list(iter_tar(file)) == [*TWO, ("c", b"first")]


@needs_gnu_tar
@pytest.mark.parametrize("options", ["-Hgnu", "-Hposix", "-Hv7", "-Hgnu -Vlabel -gsnapshot"])
def test_what_gnu_tar_writes(tmp_path, options):
    (tmp_path / "d").mkdir()
    (tmp_path / "d/a").write_bytes(b"data")
    (tmp_path / "d/b").hardlink_to(tmp_path / "d/a")
    (tmp_path / "d/c").symlink_to("b")
    file = subprocess.check_output(["tar", "-cz", *options.split(), "d"], cwd=tmp_path)
    assert sorted(iter_tar(Pipe(file))) == [(f"d/{name}", b"data") for name in "abc"]


@needs_gnu_tar
@pytest.mark.parametrize(
    "options", ["-Hgnu", *(f"-Hposix --sparse-version={v}" for v in ("0.0", "0.1", "1.0"))]
)
def test_sparse_members_are_refused(tmp_path, options):
    (tmp_path / "a").write_bytes(b"first")
    write_with_hole(tmp_path / "holes", b"start", 2**24, b"end")
    file = subprocess.check_output(["tar", "-cS", *options.split(), "a", "holes"], cwd=tmp_path)
    message = r"'holes' at offset \d+ is sparse; .*--sparse"
    for members in iter_tar(file), iter_tar(Pipe(file)), from_index(file):
        assert read_until_error(members, message) == TWO[:1]


def test_a_stream_resumes_after_every_member():
    members = [*MEMBERS[:6], hard_link("link", "folder/1.bin"), ("n" * 200, b"x"), *MEMBERS[6:]]
    file = gzip.compress(tar(members), 1)

    def stream(offset):
        (opened := Decompressed(Pipe(file, 50_000))).skip(offset)
        return list(stream_tar(opened, offset, reopen=lambda: Decompressed(Pipe(file, 50_000))))

    whole = stream(0)
    assert [end for *_, end in whole] == index_tar(tar(members)).ends.tolist()
    assert len(whole) == len(members)
    for number, (*_, offset) in enumerate(whole):
        assert stream(offset) == whole[number + 1 :]


def test_inflation_is_limited():
    file = gzip.compress(tar([*TWO, ("big", bytes(5000))]))
    assert read_until_error(iter_tar(file, max_bytes=4999), "'big'.*max_bytes=4999") == TWO
    assert len(list(iter_tar(file, max_bytes=5000))) == 3

    header = tar_entry("bomb", size=2**36).tobuf()
    # The ordinary member must not count towards the next one's ratio.
    ordinary = tar_entry("ordinary", size=2**22).tobuf() + noise(2**22)
    bomb = Pipe(zstd.compress(ordinary + header) + zstd.compress(bytes(2**24)) * 4096, 2**16)
    tracemalloc.start()
    try:
        read_until_error(iter_tar(bomb), "'bomb'.* inflates past the limit.*raise max_bytes")
        assert tracemalloc.get_traced_memory()[1] < 2**27
    finally:
        tracemalloc.stop()


def test_large_members_of_a_file_are_not_copied_again():
    class Watched(io.BytesIO):
        def read(self, size):
            given.append(super().read(size))
            return given[-1]

    given = []
    members = [(f"{'n' * 120}{i}", noise(70_000 if i % 2 else 3, i)) for i in range(60)]
    found = list(iter_tar(Watched(file := tar(members))))
    assert found == members
    assert all(any(data is each for each in given) for _, data in found[-20:])
    for cut in range(len(file) - 90_000, len(file) - 12_000, 4099):
        whole = read_until_error(iter_tar(file[:cut]), "cut off")
        assert read_until_error(iter_tar(io.BytesIO(file[:cut])), "cut off") == whole
