"""Decoding packets on the GPU. Demuxing and the choice of frames are the CPU path's own."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Self

import torch

from spdl_nodes.io import FormatError
from spdl_nodes.io._gpu import Device, Gpu, find_gpu, hand_over
from spdl_nodes.io._nv12 import Surface, make_job
from spdl_nodes.media._annex_b import AnnexB
from spdl_nodes.media._nvdec_sessions import Kind, Session, give_back, kind_of, take_session
from spdl_nodes.media._pyav_packets import DISCARD, NEW_EXTRADATA


class GpuFrame(NamedTuple):
    """Borrowed from the decoder, until its next `decode`, `drain` or `reset`."""

    pts: int
    height: int
    width: int
    surface: Surface
    call: int


def open_decoder(parameters: Any, device: Device) -> "GpuDecoder | None":
    """Return a decoder for a stream with torchcodec's `parameters`, if NVDEC takes it."""
    gpu = find_gpu(device, "decoding video on a GPU")
    kind = kind_of(parameters, gpu)
    return None if kind is None else GpuDecoder(kind, gpu)


class GpuDecoder:
    """Like torchcodec's `VideoPacketDecoder`.

    The decoder writes its frames and the kernel reads them on one stream. So a frame is converted
    before its memory is reused, with no copy and no wait but the one in `finish`.
    """

    def __init__(self, kind: Kind, gpu: Gpu) -> None:
        self._gpu, self._codec = gpu, kind.codec
        has_units = kind.codec in ("h264", "hevc")
        self._annex_b = AnnexB(kind.codec, kind.extradata) if has_units else None
        self._session: Session | None = take_session(kind, gpu)
        self._stream = self._session.stream
        self._calls = 0
        self._begin_run()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def decode(self, packet: Any) -> list[GpuFrame]:
        if (pts := packet.pts) is None:
            raise FormatError("a packet has no timestamp, which NVDEC needs; use the device 'cpu'")
        data = self._bitstream(packet, pts)
        if not data:
            return []
        self._started = True
        self._pending[pts] = not packet.flags & DISCARD
        return self._frames(self._call(data, pts))

    def drain(self) -> list[GpuFrame]:
        frames = self._frames(self._call(b"")) if self._started else []
        # A packet of VP9 or AV1 need not show a frame.
        lost = len(self._pending) if self._annex_b else 0
        self._begin_run()
        if lost:
            self._open_session().reusable = False
            raise FormatError(f"NVDEC gave no picture for {lost} of its packets; it is damaged")
        return frames

    def reset(self) -> None:
        if self._started:
            self._call(b"")
        self._begin_run()

    def close(self) -> None:
        if (session := self._session) is None:
            return
        with suppress(Exception):  # The session then knows that it is not to be used again.
            self.reset()
        self._stream.synchronize()  # Dropping a session frees its frames.
        self._session = None
        give_back(session)

    def empty(self, count: int, height: int, width: int) -> torch.Tensor:
        """Return uint8 `(count, 3, height, width)` in channels-last memory, for `convert`."""
        with self._gpu.on(self._stream):
            return self._gpu.empty((count, height, width, 3)).permute(0, 3, 1, 2)

    def convert(
        self,
        frame: GpuFrame,
        out: torch.Tensor,
        *,
        matrix: str,
        full_range: bool,
        crop: Sequence[int] | None = None,
        quarter_turns: int = 0,
        flip: bool = False,
    ) -> None:
        """Queue the conversion of `frame` into `out`, one frame of what `empty` gave."""
        if frame.call != self._calls or self._session is None:
            raise RuntimeError("the decoder has reused this frame's memory; convert it earlier")
        job = make_job(frame.surface, out[None], matrix, full_range, crop, quarter_turns, flip)
        self._gpu.convert_nv12(job, self._stream)

    def finish(self, out: torch.Tensor) -> torch.Tensor:
        """Wait for the conversions, and return `out` for use on any stream."""
        self._stream.synchronize()
        hand_over(self._gpu, [out])
        return out

    def _begin_run(self) -> None:
        self._started = False
        #: For each picture that is still in the decoder, by its pts, whether it is to be shown.
        self._pending: dict[int, bool] = {}
        self._earliest: int | None = None

    def _bitstream(self, packet: Any, pts: int) -> bytes:
        data: bytes = packet.data.numpy().tobytes()
        if self._annex_b is None:
            return data
        if changed := packet.side_data.get(NEW_EXTRADATA):
            self._annex_b, self._open_session().reusable = AnnexB(self._codec, changed), False
        units = self._annex_b.units(data)
        if not self._started and not self._annex_b.is_idr(units):
            self._earliest = pts
        # An open group's leading pictures refer to the group before, which was not decoded.
        if not units or (self._earliest is not None and pts < self._earliest):
            return b""
        return self._annex_b.joined(units, with_parameter_sets=bool(changed) or not self._started)

    def _open_session(self) -> Session:
        if self._session is None:
            raise RuntimeError("the decoder is closed")
        return self._session

    def _call(self, data: bytes, pts: int = 0) -> list[tuple[int, Surface]]:
        self._calls += 1
        return self._open_session().decode(data, pts)

    def _frames(self, decoded: list[tuple[int, Surface]]) -> list[GpuFrame]:
        frames = []
        for pts, surface in decoded:
            if pts not in self._pending:
                self._open_session().reusable = False
                raise FormatError(
                    f"NVDEC gave a frame at pts {pts}, for which no packet is waiting"
                )
            if self._pending.pop(pts):
                frames.append(GpuFrame(pts, surface.height, surface.width, surface, self._calls))
        return frames
