"""The files that mutation starts from."""

import struct
import tarfile
import zipfile
import zlib
from collections.abc import Callable

import numpy as np

from fuzz import writers as w


def wav_seeds() -> list[bytes]:
    samples = bytes(range(120))
    data = w.chunk(b"data", samples)
    kinds = [(1, 8), (1, 16), (1, 24), (1, 40), (3, 32), (6, 8), (7, 8)]
    return [
        *(w.riff(w.wav_format(tag, 1, bits), data) for tag, bits in kinds),
        w.riff(w.wav_format(1, 2, 24, extensible=True), w.chunk(b"odd ", b"abc"), data),
        w.riff(
            w.wav_format(bits=24, order=">"), w.chunk(b"data", samples, order=">"), kind=b"RIFX"
        ),
        w.riff(w.wav_format(), w.chunk(b"data", samples, 2**32 - 1)),
        w.riff(w.chunk(b"data", b""), w.wav_format(), w.chunk(b"LIST", b"INFO")),
        w.rf64(w.wav_format(), samples),
        b"ID3\4\0\0\0\0\0\2xx" + w.riff(w.wav_format(), data),
    ]


def tar_seeds() -> list[bytes]:
    long_name = "é/" * 40 + "name"
    plain = [("a.txt", b"abc"), (long_name, b"x" * 513)]
    links = [
        ("d/a", b"abc"),
        w.tar_entry("d", type=tarfile.DIRTYPE),
        w.hard_link("b", "./d/a"),
        w.symbolic_link("e", "d"),
        w.symbolic_link("d/c", "../e/a"),
    ]
    pax = {"size": "0", "GNU.sparse.name": "holes", "linkpath": "a"}
    formats = tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT
    archives = [
        *(w.tar(plain, format=format) for format in formats),
        w.tar([plain[1], w.hard_link("b", long_name)], format=tarfile.GNU_FORMAT),
        w.tar(links),
        w.tar([w.tar_entry("s", pax_headers=pax)], pax_headers={"comment": "global"}),
    ]
    # Most of a small archive is padding, on which mutations would be wasted.
    short = [data[: -(-len(data.rstrip(b"\0")) // 512) * 512 + 1024] for data in archives]
    huge = w.tar_entry("huge", size=2**34).tobuf(tarfile.GNU_FORMAT)
    return [*short, short[0] * 2, archives[0] + short[0], huge]


def npy_seeds() -> list[bytes]:
    nested = [("a", "<i4", (2,)), ("é'", [(("title", "b"), ">f8")])]
    return [
        w.npy(np.arange(6, dtype=np.uint8).reshape(2, 3).T),
        w.npy(np.float32(1), (2, 0)),
        w.npy(np.zeros(1, nested), (3, 0)),
        w.npy_with_header("{u'shape':(1L,),\"descr\":'<U1','fortran_order':False}", b"a\0\0\0"),
    ]


def zip_seeds() -> list[bytes]:
    members = [("a.npy", w.npy(np.arange(3))), ("d/", b""), ("é.npy", w.npy(True))]
    methods = zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA
    renamed = zipfile.ZipInfo("old")
    renamed.extra = struct.pack("<HHBI3s", 0x7075, 8, 1, zlib.crc32(b"old"), b"new")
    return [
        *(w.zip_of(members, method) for method in methods),
        w.zip64_of(members),
        b"prefix" + w.zip_of([(renamed, w.npy(1))], comment=b"comment"),
    ]


def tfrecord_seeds() -> list[bytes]:
    def field(number: int, body: bytes) -> bytes:
        return bytes([number << 3 | 2, len(body)]) + body

    lists = [
        field(1, field(1, b"abc") + field(1, b"")),
        field(2, field(1, bytes(8)) + b"\x0d" + bytes(4)),
        field(3, field(1, b"\x01" + b"\xff" * 9 + b"\x01") + b"\x08\x96\x01"),
    ]
    entries = [field(1, b"n%d" % i) + field(2, values) for i, values in enumerate(lists)]
    example = field(1, b"".join(field(1, entry) for entry in entries))
    return [example, w.tfrecord([example, b"", example]), w.tfrecord([bytes(range(256)) * 7])]


def text_seeds() -> list[bytes]:
    """Two bytes that choose the grammar, as `text_target` reads them, and then the text."""
    rows = 'id,text\r\n1,"a, ""b""\nc"\n\n,\n2, "é" \r3,5" disk\n4,"open'
    lines = '{"a": 1}\r\n \t\n[2]\n\n\n"é"\r{"b":\n'
    array = '{"a": [1, "]\\""]},\r\n "é", [], 4.5 ]\n'
    texts = {
        0: lines,
        16: lines,
        1: lines,
        2: rows,
        18: rows,
        146: rows,
        98: rows,
        3: array,
        4: array,
    }
    encodings = {1: "utf-8", 11: "utf-8", 66: "utf-16-le", 139: "utf-32-le"}
    return [
        bytes([rules, sizes]) + text.encode(encoding)
        for rules, text in texts.items()
        for sizes, encoding in encodings.items()
    ]


SEEDS: dict[str, Callable[[], list[bytes]]] = {
    "tar": tar_seeds,
    "zip": zip_seeds,
    "wav": wav_seeds,
    "npy": npy_seeds,
    "tfrecord": tfrecord_seeds,
    "text": text_seeds,
}
