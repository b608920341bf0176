"""Audio and video. See docs/video.md and docs/audio.md."""

from spdl_nodes.media._audio import (
    Audio,
    RawAudio,
    convert_audio,
    decode_audio,
    load_audio,
    stream_audio,
)
from spdl_nodes.media._audio_fields import (
    CenterAudioCrop,
    DecodeAudio,
    PadAudio,
    RandomAudioCrop,
    Resample,
)
from spdl_nodes.media._chunks import stream_packets
from spdl_nodes.media._clips import CenterClip, RandomClip, UniformClip
from spdl_nodes.media._demux import Demuxed, Packets, demux
from spdl_nodes.media._encode import save_audio, save_image, save_video
from spdl_nodes.media._filter import FilterGraph
from spdl_nodes.media._input import Input
from spdl_nodes.media._probe import AudioInfo, MediaInfo, VideoInfo, probe
from spdl_nodes.media._remux import filter_packets, remux
from spdl_nodes.media._video import RawVideo, Video, convert_video, decode_video, load_video
from spdl_nodes.media._video_stream import stream_video
from spdl_nodes.media._writer import Writer

__all__ = [
    "Audio",
    "AudioInfo",
    "CenterAudioCrop",
    "CenterClip",
    "DecodeAudio",
    "Demuxed",
    "FilterGraph",
    "Input",
    "MediaInfo",
    "Packets",
    "PadAudio",
    "RandomAudioCrop",
    "RandomClip",
    "RawAudio",
    "RawVideo",
    "Resample",
    "UniformClip",
    "Video",
    "VideoInfo",
    "Writer",
    "convert_audio",
    "convert_video",
    "decode_audio",
    "decode_video",
    "demux",
    "filter_packets",
    "load_audio",
    "load_video",
    "probe",
    "remux",
    "save_audio",
    "save_image",
    "save_video",
    "stream_audio",
    "stream_packets",
    "stream_video",
]
