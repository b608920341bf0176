"""A recording, whatever its format: frames that are counted from 0, and read in any range."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from fractions import Fraction

import numpy as np

from spdl_nodes.io import FormatError
from spdl_nodes.io import _native_audio as native
from spdl_nodes.io._wav import parse_wav, wav_frames
from spdl_nodes.media._audio_convert import Samples

#: Frames that a stream decodes at a time.
BLOCK = 1 << 16


class Recording(ABC):
    name: str
    rate: int
    channels: int
    #: The time of frame 0, in seconds.
    origin = Fraction(0)

    @abstractmethod
    def length(self) -> int:
        """Return the exact number of frames."""

    @abstractmethod
    def read(self, first: int, last: int | None) -> Samples:
        """Return the frames from `first` to before `last`, or as many of them as there are."""

    def blocks(self, first: int) -> Iterator[Samples]:
        """Yield the frames from `first` to the end, a few at a time."""
        for start in range(first, self.length(), BLOCK):
            yield self.read(start, start + BLOCK)


def joined(blocks: Iterable[Samples], channels: int) -> Samples:
    parts = [block for block in blocks if block.shape[1]]
    if len(parts) == 1:
        return parts[0]
    return np.concatenate(parts, axis=1) if parts else np.empty((channels, 0), np.float32)


class InMemory(Recording):
    """Holds the frames from `offset` on."""

    def __init__(
        self, name: str, frames: Samples, rate: int, origin: Fraction = Fraction(0), offset: int = 0
    ) -> None:
        self.name, self.rate, self.channels, self.origin = name, rate, len(frames), origin
        self._frames, self._offset = frames, offset

    def length(self) -> int:
        return self._offset + int(self._frames.shape[1])

    def read(self, first: int, last: int | None) -> Samples:
        if first < self._offset:
            raise ValueError(
                f"the packets of {self.name} start at "
                f"{float(self.origin) + self._offset / self.rate:g} s, too late for their window"
            )
        return self._frames[:, first - self._offset : last and last - self._offset]


class _InBuffer(Recording):
    #: The file's bytes, if they are a mapping that we made.
    mapping: memoryview | None = None

    def blocks(self, first: int) -> Iterator[Samples]:
        for block in super().blocks(first):
            yield block
            if self.mapping is not None:  # Or the whole file would count as this process's memory.
                native.release_pages(self.mapping)


class Wav(_InBuffer):
    def __init__(self, name: str, data: memoryview, allow_truncated: bool) -> None:
        header = parse_wav(data, allow_truncated=allow_truncated)
        self.name, self.rate, self.channels = name, header.sample_rate, header.num_channels
        self._data, self._header = data, header

    def length(self) -> int:
        return self._header.num_frames

    def read(self, first: int, last: int | None) -> Samples:
        last = self.length() if last is None else min(last, self.length())
        return wav_frames(self._data, min(first, last), last, allow_truncated=True).T


class Flac(_InBuffer):
    """A FLAC file of up to 24 bits whose header tells its length."""

    def __init__(self, name: str, info: memoryview, frames: memoryview) -> None:
        packed = int.from_bytes(info[10:18])
        self.name, self.rate, self.channels = name, packed >> 44, (packed >> 41 & 7) + 1
        self._bits, self._length = (packed >> 36 & 31) + 1, packed & (1 << 36) - 1
        self._block_size, self._frames = int.from_bytes(info[2:4]), frames

    @classmethod
    def open(cls, name: str, data: memoryview) -> "Flac | None":
        """Return None for a file that is left to FFmpeg. `data` starts at the magic number."""
        at, is_last = 4, False
        while not is_last:
            if at + 4 > len(data):
                raise FormatError(f"{name} is cut off inside its header; fetch it again")
            is_last, at = data[at] >= 0x80, at + 4 + int.from_bytes(data[at + 1 : at + 4])
        flac = cls(name, data[8:42], data[at:])
        # A file that was cut out of another without decoding keeps that one's numbers.
        starts_at_zero = at + 5 > len(data) or data[at + 4] == 0
        if not (flac._length and flac.rate and flac._bits <= 24 and starts_at_zero):
            return None
        _, end = flac._decode(flac._length - 1, flac._length)
        has_more_frames = bytes(flac._frames[end : end + 2]) in (b"\xff\xf8", b"\xff\xf9")
        return None if has_more_frames else flac

    def length(self) -> int:
        return self._length

    def read(self, first: int, last: int | None) -> Samples:
        return self._decode(first, self._length if last is None else min(last, self._length))[0]

    def _decode(self, first: int, last: int) -> tuple[Samples, int]:
        out = np.empty((self.channels, max(last - first, 0)), np.int32)
        written, end = native.decode_flac(self._frames, self._bits, self._block_size, first, out)
        if written < out.shape[1]:
            raise FormatError(
                f"{self.name} is cut off or damaged: its header promises {self._length} samples, "
                f"but the frame with sample {first + written} is missing or fails its checksum; "
                "fetch it again"
            )
        if bytes(self._frames[end : end + 4]) == b"fLaC":
            raise FormatError(f"{self.name} is several files end to end; join them with ffmpeg")
        return out, end
