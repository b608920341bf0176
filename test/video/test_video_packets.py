"""Which packets count as spare. FFmpeg's encoders write few of these, so they are put together."""

import pytest
from numbered_videos import X264, encode, frames

from spdl_nodes import media
from spdl_nodes.media._nal import Bitstream, Role

NON_REFERENCE, REFERENCE = b"\x01\x9e\x40", b"\x21\x9e\x40"


def annex_b(*units):
    return b"".join(b"\0\0\0\1" + unit for unit in units)


def hevc(kind, temporal_layer=0, layer=0, payload=b"\x80"):
    return (kind << 9 | layer << 3 | temporal_layer + 1).to_bytes(2) + payload


@pytest.mark.parametrize(
    ("units", "role"),
    [
        ([NON_REFERENCE], Role.SPARE),
        ([b"\x09\x50", b"\x06\x01\x01\x32\x80", NON_REFERENCE, NON_REFERENCE], Role.SPARE),
        ([b"\x06\x04\x04\xb5\x00\x31\x47\x80", NON_REFERENCE], Role.SPARE),  # Captions.
        ([REFERENCE], Role.NEEDED),
        ([NON_REFERENCE, REFERENCE], Role.NEEDED),
        ([b"\x68\xeb\xe3", NON_REFERENCE], Role.NEEDED),  # A picture parameter set.
        ([b"\x06\x01\x01\x32\x13\x01\x40\x80", NON_REFERENCE], Role.NEEDED),  # Film grain.
        ([NON_REFERENCE, b"\x0a"], Role.NEEDED),  # The end of a sequence.
        ([NON_REFERENCE, b"\x14\x80"], Role.NEEDED),  # A second view.
        ([b"\x09\x50"], Role.NEEDED),
        ([b"\x65\x88"], Role.START),
        ([b"\x41\x88"], Role.START),  # An I slice.
        ([b"\x41\x9a"], Role.NEEDED),  # A P slice.
    ],
)
def test_h264(units, role):
    assert Bitstream("h264", None).role(annex_b(*units)) is role
    for length_bytes in (1, 2, 4):
        bitstream = Bitstream("h264", bytes([1, 100, 0, 10, 0xFB + length_bytes, 0xE0, 0]))
        packet = b"".join(len(unit).to_bytes(length_bytes) + unit for unit in units)
        assert bitstream.role(packet) is role
        assert bitstream.role(packet + b"\x09") is Role.NEEDED
        assert bitstream.is_spare(packet) == (role is Role.SPARE)
        assert not bitstream.is_spare(packet + b"\x09")


@pytest.mark.parametrize(
    ("top_layer", "units", "role"),
    [
        (0, [hevc(0)], Role.SPARE),
        (0, [hevc(35), hevc(8)], Role.SPARE),
        (0, [hevc(1)], Role.NEEDED),
        (0, [hevc(34), hevc(0)], Role.NEEDED),
        (0, [hevc(0), hevc(0, layer=1)], Role.NEEDED),
        (0, [hevc(21)], Role.START),
        (2, [hevc(2, 2)], Role.SPARE),
        (2, [hevc(2, 1)], Role.NEEDED),  # The layer above may refer to it.
        (2, [hevc(0)], Role.NEEDED),
        (None, [hevc(0)], Role.NEEDED),
    ],
)
def test_hevc(top_layer, units, role):
    sps = None if top_layer is None else annex_b(hevc(33, payload=bytes([top_layer << 1 | 1])))
    assert Bitstream("hevc", sps).role(annex_b(*units)) is role


def test_fields_are_found_in_every_kind_of_parameter_set():
    kinds = [":bframes=0", ":cqm=jvt", ":cqm4=" + ",".join(map(str, range(9, 25)))]
    kinds += [" -profile:v main", " -pix_fmt yuv444p"]
    recipes = {
        f"sps{n}_{interlaced}.mkv": f"{X264}:interlaced={interlaced}{kind}"
        for n, kind in enumerate(kinds)
        for interlaced in (0, 1)
    }
    for path in encode(recipes, frames(1)):
        bitstream = Bitstream(
            "h264", media.demux(path, audio=False).video.codec_parameters.extradata
        )
        assert bitstream.has_fields == path.stem.endswith("1"), path
        spare = bitstream.role(len(NON_REFERENCE).to_bytes(4) + NON_REFERENCE) is Role.SPARE
        assert spare != bitstream.has_fields
