"""Decodes the usual MP3 file whole, in one native call.

torchcodec spends a quarter of its time between frames. The decoder is its own, so the samples are
the same to the bit.
"""

import numpy as np

from spdl_nodes.io import _native_audio as native
from spdl_nodes.media._audio_headers import Header
from spdl_nodes.media._audio_recording import InMemory
from spdl_nodes.media._libav import torchcodec_library
from spdl_nodes.media._source import Source, require_ffmpeg

#: The tags of the encoders whose padding FFmpeg trims.
_ENCODERS = (b"LAME", b"Lavf", b"Lavc")
#: A Xing header with all four of its fields.
_ALL_FIELDS, _XING_BYTES = 15, 120
_DECODER_DELAY = 529
#: In a smaller file, FFmpeg may doubt the header.
_LEAST_FRAMES, _LEAST_BYTES = 16, 4096
_SMALLEST_FRAME = 24


def decode_mp3(source: Source, header: Header) -> InMemory | None:
    """Return None for a file that has no LAME tag, or that is in any way odd."""
    require_ffmpeg()
    size = source.size - header.start
    if not header.is_one_mp3 or size < _LEAST_BYTES or (library := torchcodec_library()) is None:
        return None
    head = bytes(source.read_at(header.start, 192))
    version, channels = head[1] >> 3 & 3, 1 if head[3] >> 6 == 3 else 2
    is_mpeg1 = version == 3
    xing = head[((13, 21), (21, 36))[is_mpeg1][channels - 1] :]
    frames, lame = int.from_bytes(xing[8:12]), xing[_XING_BYTES:]
    is_tagged = xing[:4] in (b"Xing", b"Info") and xing[7] == _ALL_FIELDS and lame[:4] in _ENCODERS
    if not is_tagged or not _LEAST_FRAMES <= frames <= size // _SMALLEST_FRAME:
        return None
    samples = np.empty((channels, frames * (1152 if is_mpeg1 else 576)), np.float32)
    if not native.decode_mp3(library, source.read_at(header.start, size), samples):
        return None
    before, after = divmod(int.from_bytes(lame[21:24]), 1 << 12)
    end = samples.shape[1] - max(after - _DECODER_DELAY, 0)
    rate = (44_100, 48_000, 32_000)[head[2] >> 2 & 3] >> (2, 0, 1, 0)[version]
    return InMemory(source.name, samples[:, before + _DECODER_DELAY : end], rate)
