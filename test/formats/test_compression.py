import gzip
import io
import zlib

import pytest
from format_samples import COMPRESSORS, Pipe, is_view_of, noise, spoiled, zstd

from spdl_nodes.cli import doctor
from spdl_nodes.io import FormatError, _compression
from spdl_nodes.io._compression import Decompressed, decompress, detect_compression

TEXT = b"".join(b"line %d\n" % i for i in range(3000))
DATA = TEXT + noise(100_000) + bytes(600_000)


@pytest.fixture(params=[*COMPRESSORS, "gzip without isal"])
def codec(request, monkeypatch):
    if request.param == "gzip without isal":
        monkeypatch.setattr(_compression, "zlib", zlib)
    return request.param.split()[0]


def test_streams_come_back_in_reads_of_any_size(codec):
    file = COMPRESSORS[codec](DATA)
    assert detect_compression(file[:512]) == codec
    assert decompress(file) == DATA
    for step, size in (100, 10**6), (10**6, 333), (5000, 70_000):
        stream = Decompressed(Pipe(file, step))
        pieces = list(iter(lambda: stream.read(size), b""))  # noqa: B023
        assert b"".join(pieces) == DATA and max(map(len, pieces)) <= size
        assert stream.read(1) == b""
    lines = io.BufferedReader(Decompressed(Pipe(COMPRESSORS[codec](TEXT))))
    assert list(lines) == TEXT.splitlines(True)


def test_joined_and_padded_streams(codec):
    compress = COMPRESSORS[codec]
    file = compress(TEXT) + compress(b"") + compress(b"x") + bytes(8) + compress(TEXT) + bytes(2000)
    for step in 1, 3, 10**6:
        assert Decompressed(Pipe(file, step)).read() == TEXT + b"x" + TEXT


def test_a_cut_anywhere_is_an_error(codec):
    first = COMPRESSORS[codec](TEXT[:200])
    file = first * 2
    for size in set(range(10, len(file))) - {len(first)}:
        with pytest.raises(FormatError, match=f"{codec} data is cut off at offset {size}"):
            decompress(file[:size])


def test_damage_is_an_error(codec):
    file = COMPRESSORS[codec](DATA)
    for damaged in spoiled(file, len(file) // 2), spoiled(file, len(file) - 3), file + b"junk" * 9:
        with pytest.raises(FormatError, match=f"{codec} data is damaged before offset"):
            decompress(damaged)


def test_inflation_is_limited(codec, monkeypatch):
    file = COMPRESSORS[codec](DATA)
    assert decompress(file, max_bytes=len(DATA)) == DATA
    with pytest.raises(FormatError, match=f"max_bytes={len(DATA) - 1}"):
        decompress(file, max_bytes=len(DATA) - 1)
    monkeypatch.setattr(_compression, "MAX_INFLATED_BYTES", 1000)
    assert decompress(file) == DATA  # It is large, but inflates only sevenfold.
    with pytest.raises(FormatError, match="100 times its compressed size"):
        decompress(COMPRESSORS[codec](bytes(10**6)))


def test_plain_data_passes_through():
    for data in b"", b"\x1f", b"BZh is how this text starts", TEXT:
        assert Decompressed(Pipe(data, 3)).read() == decompress(data) == data
    assert is_view_of(decompress(TEXT), TEXT)


def test_gzip_headers_and_skippable_frames():
    with gzip.GzipFile("name" * 300, "wb", fileobj=(file := io.BytesIO())) as writer:
        writer.write(TEXT)
    assert Decompressed(Pipe(file.getvalue(), 5)).read() == TEXT
    skippable = b"\x50\x2a\x4d\x18\4\0\0\0size"
    assert decompress((skippable + zstd.compress(TEXT)) * 2) == TEXT * 2


def test_skipping():
    stream = Decompressed(Pipe(gzip.compress(DATA)))
    stream.skip(20_000)
    assert (stream.tell(), stream.read()) == (20_000, DATA[20_000:])
    with pytest.raises(FormatError, match="has changed or is cut off"):
        stream.skip(1)


def test_doctor_says_when_inflation_is_slow(monkeypatch):
    monkeypatch.setattr(_compression, "zlib", zlib)
    finding = doctor._parsers()
    assert (finding.status, finding.fix) == ("off", "pip install isal")


def test_a_text_file_is_refused():
    with pytest.raises(TypeError, match="mode 'rb'"):
        Decompressed(io.StringIO("text"))
