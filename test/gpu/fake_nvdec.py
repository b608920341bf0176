"""The part of PyNvVideoCodec 3.0 that the package calls, over FFmpeg, with the real one's traps.

It parses only start codes, and forgets the parameter sets at the end of a stream. Its frames are
written late, on the decoder's stream, into buffers that the next call reuses. It scales every
picture to the size of its first, and hands out timestamps in sorted order, so that one lost
picture shifts them all. Asked for frames by index, it drops the repeated indices.
"""

import ctypes
import enum
import heapq
import io
import threading
from dataclasses import dataclass

import av
import numpy as np
from fake_gpu import GARBAGE

Codec = enum.Enum(
    "cudaVideoCodec", {"H264": "h264", "HEVC": "hevc", "VP9": "vp9", "AV1": "libdav1d"}
)
Chroma = enum.Enum("cudaVideoChromaFormat", ["Monochrome", "420", "422", "444"])
PixelFormat = enum.Enum("Pixel_Format", {"NV12": "nv12", "P016": "p010le"})


@dataclass(slots=True)
class PacketData:
    bsl_data: int = 0
    bsl: int = 0
    pts: int = 0


class DecodedFrame:
    def __init__(self, address, size, pixel_format, pts):
        self._address, self._size, self.format, self._pts = address, size, pixel_format, pts

    def GetPtrToPlane(self, plane, /):
        assert plane == 0
        return self._address

    def framesize(self):
        return self._size

    def getPTS(self):
        return self._pts


class PyNvDecoder:
    def __init__(self, codec, stream):
        self._codec, self._stream, self._buffers = codec, stream, []
        self._context = self._size = self._format = None
        self._freed = threading.Event()

    def __del__(self):
        for buffer in self._buffers:
            buffer[:] = GARBAGE
        # Its frames are freed under any work that is still queued. They stay mapped, so that such
        # work gives garbage rather than a crash.
        self._freed.set()
        self._stream.enqueue(self._buffers.clear)

    def GetWidth(self):
        return self._size[0]

    def GetHeight(self):
        return self._size[1]

    def Decode(self, packet, /):
        if self._context is None:
            self._context, self._times = av.CodecContext.create(self._codec.value, "r"), []
            self._context.thread_count = 1
        if packet.bsl:
            data = ctypes.string_at(packet.bsl_data, packet.bsl)
            assert self._codec.name in ("VP9", "AV1") or data.startswith((b"\0\0\1", b"\0\0\0\1"))
            heapq.heappush(self._times, packet.pts)
            try:
                pictures = self._context.decode(av.Packet(data))
            except av.InvalidDataError:
                pictures = []
        else:
            pictures, self._context = self._context.decode(None), None
        return self.hand_out([(picture, heapq.heappop(self._times)) for picture in pictures])

    def hand_out(self, timed_pictures):
        for buffer in self._buffers:
            self._stream.enqueue(lambda buffer=buffer: buffer.fill(GARBAGE))
        return [self._output(slot, *each) for slot, each in enumerate(timed_pictures)]

    def _output(self, slot, picture, pts):
        if self._size is None:
            self._size = picture.width, picture.height
            self._format = PixelFormat.P016 if "10" in picture.format.name else PixelFormat.NV12
        pixels = _packed(picture, *self._size, self._format)
        if slot == len(self._buffers):
            self._buffers.append(np.full_like(pixels, GARBAGE))
        buffer, freed = self._buffers[slot], self._freed
        self._stream.enqueue(lambda: freed.is_set() or np.copyto(buffer, pixels))
        return DecodedFrame(buffer.ctypes.data, buffer.size, self._format, pts)


class SimpleDecoder:
    """Takes a file's bytes. The package keeps away from it, for the dropped indices."""

    def __init__(self, data, stream):
        with av.open(io.BytesIO(data)) as container:
            self._pictures = list(container.decode(video=0))
        self._decoder = PyNvDecoder(None, stream)

    def get_batch_frames_by_index(self, indices):
        kept = [index for index in dict.fromkeys(indices) if 0 <= index < len(self._pictures)]
        return self._decoder.hand_out([(self._pictures[at], self._pictures[at].pts) for at in kept])


def _packed(picture, width, height, pixel_format):
    if (picture.width, picture.height) != (width, height):
        picture = picture.reformat(width, height)
    dtype, shift = (np.uint8, 0) if pixel_format is PixelFormat.NV12 else (np.uint16, 6)
    y, u, v = (
        np.frombuffer(plane, dtype).reshape(plane.height, -1)[:, : plane.width]
        for plane in picture.planes
    )
    return (np.concatenate([y.ravel(), np.dstack([u, v]).ravel()]) << shift).view(np.uint8)


class FakeNvdec:
    cudaVideoCodec, cudaVideoChromaFormat, PacketData = Codec, Chroma, PacketData

    def __init__(self, gpu):
        self._gpu = gpu

    def GetDecoderCaps(self, gpuid=0, codec=Codec.H264, chromaformat=Chroma["420"], bitdepth=8):
        return {
            "supported": int(bitdepth == 8 or codec is not Codec.H264),
            **{"width_min": 48, "height_min": 16, "width_max": 4096, "height_max": 4096},
            "mb_num_max": 65536,
        }

    def SimpleDecoder(self, enc_file_path, gpu_id=0, cuda_context=0, cuda_stream=0):
        return SimpleDecoder(enc_file_path, self._gpu.streams[cuda_stream])

    def CreateDecoder(
        self, gpuid=0, codec=Codec.H264, cudacontext=0, cudastream=0, usedevicememory=False
    ):
        assert usedevicememory and cudacontext == 0
        return PyNvDecoder(codec, self._gpu.streams[cudastream])
