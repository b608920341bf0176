"""PyNvVideoCodec's decoders: which streams they take, and each thread's cache of them."""

import threading
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from spdl_nodes.io._extras import require
from spdl_nodes.io._gpu import Gpu
from spdl_nodes.io._nv12 import Surface

_CODECS = {"h264": "H264", "hevc": "HEVC", "vp9": "VP9", "av1": "AV1"}
_BITS = {"yuv420p": 8, "yuvj420p": 8, "yuv420p10le": 10, "yuv420p12le": 12}
_INTERLACED = ("tt", "bb", "tb", "bt")  # NVDEC would deinterlace these, and the CPU does not.
_KEPT = 8


class Kind(NamedTuple):
    """A decoder serves only streams of one kind.

    Given another size it would scale to its first, and given more reference frames it would keep
    its first number of surfaces, both in silence. The parameter sets in `extradata` fix the latter.
    """

    gpu_index: int
    codec: str
    bits: int
    height: int
    width: int
    extradata: bytes


def library() -> Any:
    try:
        return require("PyNvVideoCodec", "nvdec", "decoding video on a GPU")
    except RuntimeError as error:
        raise RuntimeError(
            "PyNvVideoCodec cannot load the driver's video libraries, libnvcuvid and "
            "libnvidia-encode. In a container, add 'video' to NVIDIA_DRIVER_CAPABILITIES; "
            "or use the device 'cpu'."
        ) from error


def kind_of(parameters: Any, gpu: Gpu) -> Kind | None:
    """Return None for a stream that this GPU cannot decode to the CPU's frames."""
    nvc = library()
    codec, bits = parameters.codec, _BITS.get(parameters.pixel_format)
    height, width = parameters.height or 0, parameters.width or 0
    if codec not in _CODECS or not bits or parameters.field_order in _INTERLACED:
        return None
    limits = _limits(nvc, gpu.index, codec, bits)
    fits = (
        limits["supported"]
        and height % 2 == width % 2 == 0
        and limits["height_min"] <= height <= limits["height_max"]
        and limits["width_min"] <= width <= limits["width_max"]
        and -(-height // 16) * -(-width // 16) <= limits["mb_num_max"]
    )
    return (
        Kind(gpu.index, codec, bits, height, width, parameters.extradata or b"") if fits else None
    )


@cache
def _limits(nvc: Any, gpu_index: int, codec: str, bits: int) -> Any:
    return nvc.GetDecoderCaps(
        gpuid=gpu_index,
        codec=getattr(nvc.cudaVideoCodec, _CODECS[codec]),
        chromaformat=getattr(nvc.cudaVideoChromaFormat, "420"),
        bitdepth=bits,
    )


class Session:
    """One decoder, and the stream on which it writes its frames."""

    def __init__(self, kind: Kind, gpu: Gpu) -> None:
        self.kind, self.stream, self._nvc = kind, gpu.side_stream(), library()
        #: False once it may hold something that the next file would inherit.
        self.reusable = bool(kind.extradata) or kind.codec in ("vp9", "av1")
        self._decoder = self._nvc.CreateDecoder(
            gpuid=kind.gpu_index,
            codec=getattr(self._nvc.cudaVideoCodec, _CODECS[kind.codec]),
            cudacontext=0,  # The primary context, which is torch's.
            cudastream=self.stream.cuda_stream,
            usedevicememory=True,
        )

    def decode(self, data: bytes, pts: int = 0) -> list[tuple[int, Surface]]:
        """Return frames that the next call overwrites, in stream order. No data ends a stream."""
        packet = self._nvc.PacketData()
        if data:
            packet.bsl_data = np.frombuffer(data, np.uint8).ctypes.data
            packet.bsl, packet.pts = len(data), pts
        try:
            return [
                (frame.getPTS(), self._surface(frame)) for frame in self._decoder.Decode(packet)
            ]
        except BaseException:
            self.reusable = False
            raise

    def _surface(self, frame: Any) -> Surface:
        height, width = self._decoder.GetHeight(), self._decoder.GetWidth()
        self.reusable &= (height, width) == (self.kind.height, self.kind.width)
        # Rows are packed. The strides that it reports for 16-bit frames are not to be trusted.
        pitch = width * {"NV12": 1, "P016": 2}.get(frame.format.name, 0)
        if height % 2 or width % 2 or frame.framesize() != pitch * height * 3 // 2:
            raise RuntimeError(
                f"NVDEC gave a {width}x{height} {frame.format.name} frame of {frame.framesize()} "
                "bytes, which is not packed 4:2:0; use the device 'cpu' for this file"
            )
        luma, bits = frame.GetPtrToPlane(0), 8 if pitch == width else self.kind.bits
        return Surface(luma, luma + height * pitch, 0, pitch, bits, height, width)


class _Idle(threading.local):
    def __init__(self) -> None:
        self.sessions: list[Session] = []


_idle = _Idle()


def take_session(kind: Kind, gpu: Gpu) -> Session:
    """Making a decoder costs more than decoding a clip, so the thread's idle ones come first."""
    for session in reversed(_idle.sessions):
        if session.kind == kind:
            _idle.sessions.remove(session)
            return session
    return Session(kind, gpu)


def give_back(session: Session) -> None:
    """Its stream must have ended, and nothing may still be reading its frames."""
    if session.reusable:
        _idle.sessions.append(session)
        if len(_idle.sessions) > _KEPT:
            del _idle.sessions[0]
