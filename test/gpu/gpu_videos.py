"""Small videos whose frames all differ, made by PyAV: a GPU machine may have no ffmpeg command."""

import io
from fractions import Fraction
from functools import cache

import av
import numpy as np

from spdl_nodes.media._scheduling import scheduling_restored

FRAMES, GROUP = 24, 8
_X264 = f"keyint={GROUP}:min-keyint={GROUP}:scenecut=0:bframes=3:b-adapt=0"
_X265 = f"{_X264}:rc-lookahead=4:log-level=none:pools=none:frame-threads=1"
_HEVC = {"preset": "ultrafast", "x265-params": _X265}
#: The container, the encoder, the pixel format and the encoder's options.
KINDS = {
    "h264": ("mp4", "libx264", "yuv420p", {"x264-params": _X264}),
    "h264 open": ("mp4", "libx264", "yuv420p", {"x264-params": f"{_X264}:open-gop=1"}),
    "h264 ts": ("mpegts", "libx264", "yuv420p", {"x264-params": _X264}),
    "hevc open": ("mp4", "libx265", "yuv420p", _HEVC),
    "hevc 10": ("matroska", "libx265", "yuv420p10le", _HEVC),
    "vp9": ("webm", "libvpx-vp9", "yuv420p", {"g": str(GROUP), "deadline": "realtime"}),
    "av1": ("mp4", "libsvtav1", "yuv420p", {"g": str(GROUP), "preset": "12"}),
    "h264 refs": ("mp4", "libx264", "yuv420p", {"x264-params": f"{_X264}:ref=7"}),
    "h264 444": ("mp4", "libx264", "yuv444p", {}),
    "h264 interlaced": ("mp4", "libx264", "yuv420p", {"flags": "+ildct+ilme"}),
    "h264 avi": ("avi", "libx264", "yuv420p", {"x264-params": _X264}),
    "mpeg4": ("mp4", "mpeg4", "yuv420p", {}),
}


@cache
def video(kind="h264", height=144, width=160, rotation=0, first_pts=0, uneven=False, **colors):
    container_format, encoder, pixel_format, options = KINDS[kind]
    y, x = np.mgrid[:height, :width]
    file = io.BytesIO()
    with scheduling_restored(), av.open(file, "w", format=container_format) as container:
        stream = container.add_stream(encoder, 25, options | colors)
        stream.height, stream.width, stream.pix_fmt = height, width, pixel_format
        stream.thread_count = 1
        if rotation:
            stream.set_display_rotation(rotation)
        for number in range(FRAMES):
            pixels = np.dstack([30 + x, 30 + y, np.full_like(x, 20 + 9 * number)]).astype(np.uint8)
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts = first_pts + number + uneven * number**2 // 8
            frame.time_base = Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


def stamped_in_decoding_order():
    """B-frames in an MP4 that does not say so, as some cameras and remuxers write it."""
    source = av.open(io.BytesIO(video()))
    with source, av.open(file := io.BytesIO(), "w", format="mp4") as container:
        stream = container.add_stream_from_template(source.streams.video[0])
        for number, packet in enumerate(each for each in source.demux() if each.size):
            packet.stream, packet.pts = stream, number * packet.duration
            packet.dts = packet.pts
            container.mux(packet)
    return file.getvalue()
