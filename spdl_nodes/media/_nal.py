"""Reads just enough of H.264 and HEVC packets to know which a decoder can do without."""

import enum
import struct
from typing import TypeAlias

from spdl_nodes.io import FormatError
from spdl_nodes.media._annex_b import AnnexB

Data: TypeAlias = bytes | memoryview

_H264_SLICE, _H264_IDR, _H264_SEI, _H264_SPS = 1, 5, 6, 7
_H264_PADDING = (9, 12)  # A delimiter, and filler.
_H264_HIGH_PROFILES = (44, 83, 86, 100, 110, 118, 122, 128, 134, 135, 138, 139, 144, 244)
_LENGTH_AND_HEADER = struct.Struct(">IB")
_HEVC_SPS = 33
_HEVC_PADDING = (35, 38)
_HEVC_SEI = (39, 40)
#: Buffering, timing, filler and a checksum. Others, like film grain, can reach later frames.
_PASSING_MESSAGES = (0, 1, 3, 132)
_REGISTERED_MESSAGE, _CAPTIONS = 4, b"\xb5\x00\x31"


class Role(enum.Enum):
    #: If the container marks it as a keyframe, decoding can start at it.
    START = enum.auto()
    #: No other frame depends on it.
    SPARE = enum.auto()
    NEEDED = enum.auto()


class Bitstream:
    """Follows one stream. What it does not know or cannot parse, it never calls spare."""

    def __init__(self, codec: str, extradata: bytes | None) -> None:
        self._codec = codec
        self._splitter: AnnexB | None = None
        self._top_layer = -1
        self._is_usual_h264 = False
        #: A packet may hold half a frame, as in interlaced H.264.
        self.has_fields = False
        self.configure(extradata or b"")

    def configure(self, extradata: bytes) -> None:
        """Take the parameter sets that the container holds."""
        if self._codec not in ("h264", "hevc"):
            return
        try:
            self._splitter = AnnexB(self._codec, extradata)
            for unit in self._splitter.parameter_sets:
                self._role_of_unit(unit)
        except (IndexError, FormatError):
            self._splitter = None
        is_avcc = self._codec == "h264" and self._splitter is not None and extradata[:1] == b"\1"
        self._is_usual_h264 = is_avcc and extradata[4] & 3 == 3  # Lengths take four bytes.

    def is_spare(self, packet: Data) -> bool:
        """Whether its role is `SPARE`. The usual packet, of one slice, tells by one byte."""
        if self._is_usual_h264 and len(packet) > 4:
            size, header = _LENGTH_AND_HEADER.unpack_from(packet)
            if size == len(packet) - 4 and header & 31 in (_H264_SLICE, _H264_IDR):
                return header == _H264_SLICE and not self.has_fields
        return self.role(packet) is Role.SPARE

    def role(self, packet: Data) -> Role:
        if self._splitter is None:
            return Role.START
        try:
            roles = list(map(self._role_of_unit, self._splitter.units(bytes(packet))))
        except (IndexError, FormatError):
            return Role.NEEDED
        if Role.START in roles:
            return Role.START
        is_spare = Role.SPARE in roles and Role.NEEDED not in roles and not self.has_fields
        return Role.SPARE if is_spare else Role.NEEDED

    def starts_slowly(self, packet: Data) -> bool:
        """Whether a packet whose role is `START` opens an open group of H.264.

        FFmpeg 5 loses the frames just after one, if decoding starts there and soon ends.
        """
        splitter = self._splitter if self._codec == "h264" else None
        return splitter is not None and not splitter.is_idr(splitter.units(bytes(packet)))

    def _role_of_unit(self, unit: Data) -> Role | None:
        """None is for a unit that has no effect on any frame."""
        return self._h264(unit) if self._codec == "h264" else self._hevc(unit)

    def _h264(self, unit: Data) -> Role | None:
        kind = unit[0] & 31
        if kind == _H264_SLICE:
            if not unit[0] & 0xE0:  # nal_ref_idc
                return Role.SPARE
            header = _Bits(unit[1:9])
            # Gradual refresh marks keyframes too, but whole frames start with an I slice.
            return Role.START if header.golomb() == 0 and header.golomb() % 5 == 2 else Role.NEEDED
        if kind == _H264_IDR:
            return Role.START
        if kind == _H264_SPS:
            had_fields, self.has_fields = self.has_fields, True  # In case it does not parse.
            self.has_fields = _allows_fields(_Bits(unit[1:])) or had_fields
        passes = kind in _H264_PADDING or (kind == _H264_SEI and _only_passes(unit[1:]))
        return None if passes else Role.NEEDED

    def _hevc(self, unit: Data) -> Role | None:
        kind, temporal_layer = unit[0] >> 1, (unit[1] & 7) - 1
        if unit[0] & 1 or unit[1] >> 3:  # nuh_layer_id: alpha, or a second view.
            return Role.NEEDED
        if kind <= 8:
            # An even type promises only that its own temporal layer does not refer to it.
            is_spare = kind % 2 == 0 and temporal_layer == self._top_layer >= 0
            return Role.SPARE if is_spare else Role.NEEDED
        if 16 <= kind <= 21:
            return Role.START
        if kind == _HEVC_SPS:
            self._top_layer = max(self._top_layer, unit[2] >> 1 & 7)
        passes = kind in _HEVC_PADDING or (kind in _HEVC_SEI and _only_passes(unit[2:]))
        return None if passes else Role.NEEDED


def may_show_nothing(codec: str, packet: Data) -> bool:
    """Whether a packet of one of `HIDING_CODECS` might give no frame."""
    if codec == "vp8":
        return not packet or not packet[0] & 0x10  # show_frame
    return len(packet) < 20  # MPEG-4's "not coded" frame.


HIDING_CODECS = ("vp8", "mpeg4")


def _unescaped(payload: Data) -> bytes:
    return bytes(payload).replace(b"\0\0\3", b"\0\0")


def _only_passes(sei: Data) -> bool:
    messages, at = _unescaped(sei).rstrip(b"\0"), 0
    while at < len(messages) - 1:
        kind, size = messages[at], messages[at + 1]
        is_caption = kind == _REGISTERED_MESSAGE and messages.startswith(_CAPTIONS, at + 2)
        if size == 255 or not (kind in _PASSING_MESSAGES or is_caption):
            return False
        at += 2 + size
    return True


class _Bits:
    def __init__(self, payload: Data) -> None:
        data = _unescaped(payload[:1024])
        self._value, self._left = int.from_bytes(data), 8 * len(data)

    def read(self, count: int) -> int:
        if count > self._left:
            raise IndexError
        self._left -= count
        bits = self._value >> self._left
        self._value -= bits << self._left
        return bits

    def golomb(self) -> int:
        return self.read(2 * (self._left - self._value.bit_length()) + 1) - 1


def _allows_fields(sps: _Bits) -> bool:
    """Read an H.264 sequence parameter set up to frame_mbs_only_flag."""
    profile = sps.read(24) >> 16
    sps.golomb()
    if profile in _H264_HIGH_PROFILES:
        is_444 = sps.golomb() == 3
        sps.read(is_444), sps.golomb(), sps.golomb(), sps.read(1)
        for matrix in range((12 if is_444 else 8) if sps.read(1) else 0):
            scale = 8
            for _ in range((16 if matrix < 6 else 64) if sps.read(1) else 0):
                code = sps.golomb()
                if not (scale := (scale + (code + 1) // 2 * (1 if code % 2 else -1)) % 256):
                    break
    sps.golomb()
    order_type = sps.golomb()
    if order_type == 0:
        sps.golomb()
    elif order_type == 1:
        sps.read(1), sps.golomb(), sps.golomb()
        for _ in range(sps.golomb()):
            sps.golomb()
    sps.golomb(), sps.read(1), sps.golomb(), sps.golomb()
    return not sps.read(1)
