import io
import shutil
import struct
import subprocess
import tracemalloc
import zipfile
import zlib

import pytest
from format_samples import COMPRESSORS, is_view_of, noise, spoiled

from fuzz.writers import zip64_of, zip_of
from spdl_nodes.io import FormatError
from spdl_nodes.io._buffers import map_file
from spdl_nodes.io._zip import END, START, index_zip, read_zip_member

MEMBERS = [("a.txt", b"text " * 999), ("empty", b""), ("d/画像.bin", noise(70_000))]
METHODS = [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA]
#: Where a directory entry holds each of these, and in which format.
FIELDS = {"flags": (8, "H"), "method": (10, "H"), "crc": (16, "I"), "size": (24, "I")}


def read(source, **options):
    index = index_zip(source)
    return [
        (index.name(i), read_zip_member(source, entry, index.name(i), **options))
        for i, entry in enumerate(index.entries)
    ]


def with_fields(file, **fields):
    file = bytearray(file)
    for name, value in fields.items():
        offset, code = FIELDS[name]
        struct.pack_into(f"<{code}", file, file.rindex(b"PK\1\2") + offset, value)
    return bytes(file)


@pytest.mark.parametrize("write", [zip_of, zip64_of])
@pytest.mark.parametrize("method", METHODS)
def test_members_come_back(write, method):
    file = write([("d/", b""), *MEMBERS], method)
    assert read(file) == read(io.BytesIO(file)) == read(b"#!/bin/sh\n" + file) == MEMBERS
    assert is_view_of(read(file)[0][1], file) == (method == zipfile.ZIP_STORED)
    entry = index_zip(file).entries[2]
    part = file[entry[START] : entry[END]]
    assert read_zip_member(part, entry, "", base=int(entry[START])) == MEMBERS[2][1]


@pytest.mark.parametrize(("method", "codec"), [(93, "zstd"), (95, "xz")])
def test_methods_that_zipfile_lacks(method, codec):
    name, data = MEMBERS[0]
    file = zip_of([(name, COMPRESSORS[codec](data))])
    assert (
        read(with_fields(file, method=method, crc=zlib.crc32(data), size=len(data))) == MEMBERS[:1]
    )


def test_the_end_record_is_found():
    inner = zip_of([("inner", b"x")])
    members = [("nested.zip", inner)]
    for comment in b"", b"c" * 65535, b"PK\5\6" + bytes(18) + b"in a comment":
        assert read(zip_of(members, comment=comment)) == members
    assert read(zip_of(members) + bytes(1000)) == read(zip_of(members) + b"junk\n") == members
    with pytest.raises(FormatError, match="cut off"):
        read(zip_of(members)[:-5])


def test_a_directory_longer_than_the_tail():
    members = [(f"{i:0200}", b"%d" % i) for i in range(400)]
    assert read(io.BytesIO(zip_of(members))) == members


def test_names_without_the_utf8_flag():
    for stored, name in (b"\xc3\xa9e", "ée"), (b"\x82t\x82", "été"):
        assert read(zip_of([("XYZ", b"")]).replace(b"XYZ", stored)) == [(name, b"")]
    info = zipfile.ZipInfo("__")
    info.extra = struct.pack("<HHBI6s", 0x7075, 11, 1, zlib.crc32(b"__"), "画像".encode())
    assert read(zip_of([(info, b"")])) == [("画像", b"")]


def test_offsets_past_4_gib(tmp_path):
    with open(tmp_path / "big.zip", "wb") as file:
        file.seek(2**32 + 5)
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr(*MEMBERS[0])
    assert read(map_file(tmp_path / "big.zip")) == MEMBERS[:1]


@pytest.mark.skipif(not shutil.which("zip"), reason="needs zip")
def test_what_the_zip_command_writes(tmp_path):
    def run(*arguments):
        return subprocess.check_output(["zip", "-q", *arguments], cwd=tmp_path, input=b"piped")

    (tmp_path / "é.txt").write_bytes(b"text " * 99)
    (tmp_path / "link").symlink_to("é.txt")
    assert read(run("-", "é.txt")) == [("é.txt", b"text " * 99)]
    assert read(run("-", "-")) == [("-", b"piped")]
    run("--symlinks", "a.zip", "link")
    with pytest.raises(FormatError, match="'link' is a symbolic link"):
        read((tmp_path / "a.zip").read_bytes())


DEFLATED = zip_of(MEMBERS[:1], zipfile.ZIP_DEFLATED)


@pytest.mark.parametrize(
    ("file", "message"),
    [
        (b"", "not a ZIP"),
        (spoiled(zip_of(MEMBERS), 100), "'a.txt' at offset 0 has a bad checksum"),
        (spoiled(zip_of(MEMBERS), 0), "'a.txt' has no header at offset 0"),
        (spoiled(zip_of(MEMBERS), 29), "overlaps the next"),
        (zip_of(MEMBERS).replace(b"PK\1\2", b"PK\1\3"), r"directory is damaged at offset \d+"),
        (spoiled(DEFLATED, len(DEFLATED) - 18), "split archive"),
        (with_fields(DEFLATED, size=10**6), "does not inflate to its 1000000 bytes"),
        (with_fields(DEFLATED, size=2**31), "inflates past the limit"),
        (with_fields(DEFLATED, flags=1), "encrypted"),
        (with_fields(DEFLATED, method=9), "Deflate64"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_say_what_is_wrong(file, message):
    with pytest.raises(FormatError, match=message):
        read(file)


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2])
def test_an_understated_size_stops_the_inflation(method):
    file = with_fields(zip_of([("bomb", bytes(2**23))], method), size=10)
    tracemalloc.start()
    try:
        with pytest.raises(FormatError, match="does not inflate to its 10 bytes"):
            read(file)
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()
