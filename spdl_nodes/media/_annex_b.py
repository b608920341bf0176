"""H.264 and HEVC packets in the form that NVDEC parses: each NAL unit after a start code."""

from spdl_nodes.io import FormatError

_START = b"\0\0\0\1"
_IDR = {"h264": (5,), "hevc": (19, 20)}
_DELIMITER = {"h264": 9, "hevc": 35}


class AnnexB:
    """MP4 and Matroska put a length before each unit, and the parameter sets in `extradata`."""

    def __init__(self, codec: str, extradata: bytes) -> None:
        self._codec = codec
        if not extradata or extradata.startswith((_START, _START[1:])):
            self._length_bytes, self.parameter_sets = 0, _split(extradata)
            return
        try:
            read = _read_avcc if codec == "h264" else _read_hvcc
            self._length_bytes, self.parameter_sets = read(extradata)
        except IndexError:
            raise FormatError(f"the {codec} stream's header is cut off") from None

    def units(self, packet: bytes) -> list[bytes]:
        if not self._length_bytes:
            return _split(packet)
        units, at = [], 0
        while at < len(packet):
            start = at + self._length_bytes
            at = start + int.from_bytes(packet[at:start], "big")
            if at > len(packet):
                raise FormatError(f"a packet of the {self._codec} stream is damaged or cut off")
            if at > start:
                units.append(packet[start:at])
        return units

    def is_idr(self, units: list[bytes]) -> bool:
        """Whether no picture after this one refers to any before it."""
        return any(self._kind(unit) in _IDR[self._codec] for unit in units)

    def joined(self, units: list[bytes], with_parameter_sets: bool) -> bytes:
        if with_parameter_sets:
            at = int(bool(units) and self._kind(units[0]) == _DELIMITER[self._codec])
            units = [*units[:at], *self.parameter_sets, *units[at:]]
        return _START.join([b"", *units])

    def _kind(self, unit: bytes) -> int:
        return unit[0] & 0x1F if self._codec == "h264" else unit[0] >> 1 & 0x3F


def _split(data: bytes) -> list[bytes]:
    # No unit ends in a zero, so those belong to the next start code.
    return [unit for part in data.split(_START[1:])[1:] if (unit := part.rstrip(b"\0"))]


def _read_units(data: bytes, at: int, count: int, units: list[bytes]) -> int:
    for _ in range(count):
        start = at + 2
        at = start + (data[at] << 8 | data[at + 1])
        if at > len(data):
            raise IndexError
        units.append(data[start:at])
    return at


def _read_avcc(data: bytes) -> tuple[int, list[bytes]]:
    units: list[bytes] = []
    at = _read_units(data, 6, data[5] & 0x1F, units)
    _read_units(data, at + 1, data[at], units)
    return (data[4] & 3) + 1, units


def _read_hvcc(data: bytes) -> tuple[int, list[bytes]]:
    units: list[bytes] = []
    at = 23
    for _ in range(data[22]):
        at = _read_units(data, at + 3, data[at + 1] << 8 | data[at + 2], units)
    return (data[21] & 3) + 1, units
