"""Writes small files of each format, for the fuzzer's seeds and for the tests."""

import io
import struct
import tarfile
import zipfile
from collections.abc import Iterable
from typing import Any

import numpy as np

PCM_GUID_TAIL = bytes.fromhex("00001000800000aa00389b71")


def chunk(name: bytes, body: bytes, size: int | None = None, order: str = "<") -> bytes:
    stated = len(body) if size is None else size
    return name + struct.pack(f"{order}I", stated) + body + bytes(len(body) % 2)


def wav_format(
    tag: int = 1, channels: int = 1, bits: int = 16, extensible: bool = False, order: str = "<"
) -> bytes:
    frame = channels * -(-bits // 8)
    numbers = 0xFFFE if extensible else tag, channels, 8000, 8000 * frame, frame, bits
    body = struct.pack(f"{order}HHIIHH", *numbers)
    if extensible:
        body += struct.pack(f"{order}HHII", 22, bits, 0, tag) + PCM_GUID_TAIL
    return chunk(b"fmt ", body, order=order)


def riff(*chunks: bytes, kind: bytes = b"RIFF", size: int | None = None) -> bytes:
    body = b"WAVE" + b"".join(chunks)
    stated = len(body) if size is None else size
    return kind + struct.pack(">I" if kind == b"RIFX" else "<I", stated) + body


def rf64(format_chunk: bytes, samples: bytes, size: int | None = None) -> bytes:
    sizes = struct.pack("<QQQI", 72 + len(samples), len(samples) if size is None else size, 0, 0)
    data = chunk(b"data", samples, 2**32 - 1)
    return riff(chunk(b"ds64", sizes), format_chunk, data, kind=b"RF64", size=2**32 - 1)


def tar_entry(name: str, **attributes: Any) -> tarfile.TarInfo:
    info = tarfile.TarInfo(name)
    for attribute, value in attributes.items():
        setattr(info, attribute, value)
    return info


def hard_link(name: str, target: str) -> tarfile.TarInfo:
    return tar_entry(name, type=tarfile.LNKTYPE, linkname=target)


def symbolic_link(name: str, target: str) -> tarfile.TarInfo:
    return tar_entry(name, type=tarfile.SYMTYPE, linkname=target)


def tar(members: Iterable[tuple[str, bytes] | tarfile.TarInfo], **options: Any) -> bytes:
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", **options) as archive:
        for member in members:
            if isinstance(member, tarfile.TarInfo):
                archive.addfile(member)
            else:
                archive.addfile(tar_entry(member[0], size=len(member[1])), io.BytesIO(member[1]))
    return file.getvalue()


def zip_of(
    members: Iterable[tuple[str | zipfile.ZipInfo, bytes]],
    method: int = zipfile.ZIP_STORED,
    comment: bytes = b"",
) -> bytes:
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.comment = comment
        for name, data in members:
            # A bare name would be stamped with the time.
            archive.writestr(zipfile.ZipInfo(name) if isinstance(name, str) else name, data, method)
    return file.getvalue()


def zip64_of(members: Iterable[tuple[str, bytes]], method: int = zipfile.ZIP_STORED) -> bytes:
    """Write the records that only archives of gigabytes need."""
    limit, zipfile.ZIP64_LIMIT = zipfile.ZIP64_LIMIT, -1
    try:
        return zip_of(members, method)
    finally:
        zipfile.ZIP64_LIMIT = limit


def npy(array: Any, version: tuple[int, int] | None = None) -> bytes:
    file = io.BytesIO()
    np.lib.format.write_array(file, np.asanyarray(array), version)
    return file.getvalue()


def npy_with_header(header: str, data: bytes = b"") -> bytes:
    return b"\x93NUMPY\2\0" + struct.pack("<I", len(header)) + header.encode("latin-1") + data


def _crc_of_byte(state: int) -> int:
    for _ in range(8):
        state = state >> 1 ^ (state & 1) * 0x82F63B78
    return state


_CRC_TABLE = [_crc_of_byte(byte) for byte in range(256)]


def masked_crc(data: bytes) -> bytes:
    state = 0xFFFFFFFF
    for byte in data:
        state = state >> 8 ^ _CRC_TABLE[(state ^ byte) & 255]
    crc = state ^ 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def tfrecord_header(size: int) -> bytes:
    length = struct.pack("<Q", size)
    return length + masked_crc(length)


def tfrecord(records: Iterable[bytes]) -> bytes:
    return b"".join(tfrecord_header(len(data)) + data + masked_crc(data) for data in records)
