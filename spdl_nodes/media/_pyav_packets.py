"""Between torchcodec's packets and codec parameters, which `Packets` holds, and PyAV's."""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from typing import Any

from spdl_nodes.io import FormatError

#: FFmpeg's flags of a packet.
KEY, CORRUPT, DISCARD = 1, 2, 4
NEW_EXTRADATA = "New Extradata"
#: FFmpeg's numbers for the side data that changes what a packet decodes to.
_SIDE_DATA = {"Palette": 0, NEW_EXTRADATA: 1, "Skip Samples": 11, "Matroska BlockAdditional": 15}
#: By torchcodec's field: PyAV's attribute, and FFmpeg's names in the order of their numbers.
_COLORS = {
    "color_range": ("color_range", "- tv pc"),
    "color_space": (
        "colorspace",
        "gbr bt709 - - fcc bt470bg smpte170m smpte240m ycgco bt2020nc bt2020c smpte2085 "
        "chroma-derived-nc chroma-derived-c ictcp",
    ),
    "color_primaries": (
        "color_primaries",
        "- bt709 - - bt470m bt470bg smpte170m smpte240m film bt2020 smpte428 smpte431 smpte432",
    ),
    "color_transfer_characteristic": (
        "color_trc",
        "- bt709 - - bt470m bt470bg smpte170m smpte240m linear log100 log316 iec61966-2-4 bt1361e "
        "iec61966-2-1 bt2020-10 bt2020-12 smpte2084 smpte428 arib-std-b67",
    ),
}
_BLOCK_CODECS = ("adpcm", "atrac", "cook", "gsm_ms", "ra_", "sipr", "wma")
_ANY_STREAM = {
    "audio": ("u8", {}),
    "video": ("rawvideo", {"video_size": "1x1", "pixel_format": "gray"}),
}


def media_type(parameters: Any) -> str:
    return "video" if hasattr(parameters, "width") else "audio"


def has_blocks(codec: str) -> bool:
    """Whether it needs a block size, which PyAV neither tells nor takes."""
    return codec.startswith(_BLOCK_CODECS) and codec != "adpcm_g722"


def display_matrix(parameters: Any) -> tuple[int, ...] | None:
    for label, data in (parameters.coded_side_data or {}).items():
        if "matrix" in label.lower() and len(data) == 36:
            return struct.unpack("=9i", data)
    return None


def to_pyav(av: Any, packet: Any) -> Any:
    """Of the flags, PyAV can be given only `KEY`."""
    copy = av.Packet(packet.data.numel())  # Its own memory has the padding that FFmpeg reads.
    copy.update(packet.data.numpy())
    copy.pts, copy.dts, copy.duration = packet.pts, packet.dts, packet.duration
    copy.is_keyframe = bool(packet.flags & KEY)
    for label, data in packet.side_data.items():
        if label in _SIDE_DATA and data:
            side_data = av.packet.PacketSideData(_SIDE_DATA[label], len(data))
            side_data.update(data)
            copy.set_sidedata(side_data)
    return copy


def from_pyav(packet: Any, index: int, is_hidden: bool) -> Any:
    from torchcodec.decoders import Packet

    return Packet.from_bytes(
        bytes(packet),
        pts=packet.pts,
        dts=packet.dts,
        duration=packet.duration or 0,
        flags=KEY * packet.is_keyframe | CORRUPT * packet.is_corrupt | DISCARD * is_hidden,
        side_data={
            each.data_desc: bytes(each)
            for each in packet.iter_sidedata()
            if each.data_desc in _SIDE_DATA
        },
        stream_index=index,
    )


def colors_of(holder: Any) -> dict[str, Any]:
    """Return torchcodec's names for the colours of PyAV's frame or codec context."""
    colors = {}
    for field, (attribute, names) in _COLORS.items():
        name = dict(enumerate(names.split())).get(int(getattr(holder, attribute)), "-")
        colors[field] = None if name == "-" else name
    return colors


def parameters_of(stream: Any, name: str) -> Any:
    """Return torchcodec's parameters for a stream that PyAV reads from the file `name`."""
    from torchcodec.decoders import AudioCodecParameters, VideoCodecParameters

    context = stream.codec_context
    codec = context.codec.canonical_name
    if has_blocks(codec):
        raise FormatError(
            f"{name} holds {codec}, which only the usual demuxer can read; drop Input"
        )
    shared = {
        "time_base": Fraction(stream.time_base),
        "extradata": context.extradata,
        "bit_rate": context.bit_rate,
    }
    with suppress(UnicodeError):
        shared["codec_tag"] = int.from_bytes(context.codec_tag.encode(), "little") or None
    if stream.type == "audio":
        layout = context.layout.name
        return AudioCodecParameters(
            codec, sample_rate=context.sample_rate, channel_layout=layout, **shared
        )
    rate = stream.guessed_rate
    return VideoCodecParameters(
        codec,
        width=context.width,
        height=context.height,
        pixel_format=context.pix_fmt,
        bits_per_coded_sample=context.bits_per_coded_sample or None,
        r_frame_rate=Fraction(rate) if rate else None,
        video_delay=context.reorder_depth,
        **colors_of(context),
        **shared,
    )


def configure(context: Any, parameters: Any) -> None:
    """Tell PyAV's codec context what torchcodec's parameters say."""
    context.extradata, context.bit_rate = parameters.extradata, parameters.bit_rate or 0
    if media_type(parameters) == "audio":
        context.sample_rate, context.layout = parameters.sample_rate, parameters.channel_layout
        return
    context.width, context.height = parameters.width or 1, parameters.height or 1
    context.bits_per_coded_sample = parameters.bits_per_coded_sample or 0
    context.reorder_depth = parameters.video_delay or 0
    if parameters.pixel_format:
        context.pix_fmt = parameters.pixel_format
    if parameters.sample_aspect_ratio:
        context.sample_aspect_ratio = parameters.sample_aspect_ratio
    for field, (attribute, names) in _COLORS.items():
        if (name := getattr(parameters, field)) in names.split():
            setattr(context, attribute, names.split().index(name))


@contextmanager
def stream_like(av: Any, parameters: Any) -> Iterator[Any]:
    """Yield a PyAV stream with these parameters, from which a bitstream filter can read them."""
    # PyAV makes a stream that opens no encoder only from another, so start from any.
    format, options = _ANY_STREAM[media_type(parameters)]
    with (
        av.open(io.BytesIO(b"\0"), "r", format, container_options=options) as unused,
        av.open(io.BytesIO(), "w", "null") as holder,
    ):
        stream = holder.add_stream_from_template(unused.streams[0], opaque=True)
        av.BitStreamFilterContext("null", parameters.codec, stream)
        configure(stream.codec_context, parameters)
        if matrix := display_matrix(parameters):
            stream.set_display_matrix(matrix)
        holder.start_encoding()  # Only this copies a stream's settings to where a filter looks.
        stream.time_base = parameters.time_base
        yield stream
