"""Where videos come from, what `probe` and `demux` say of them, and bad input."""

import io
import mmap
import os
import random
import re
from fractions import Fraction
from functools import cache

import numpy as np
import pytest
import servers
import torch
from numbered_videos import NAMES, ffmpeg, folder, numbers, video

import spdl_nodes as sn
from spdl_nodes import media
from spdl_nodes.media import _source


@cache
def with_sound():
    tone = "-f lavfi -i sine=r=8000:d=6.4"
    ffmpeg(
        f"-stream_loop 3 -i {video('no_b_frames.mp4')} {tone} -c:v copy sound.mp4 -c:v copy "
        "-c:a flac sound.mkv -map 1 -map 0 -frames:v 1 -c:v png "
        "-disposition:v attached_pic song.flac"
    )
    return folder()


class Unseekable(io.BytesIO):
    def seekable(self):
        return False


@pytest.mark.parametrize("name", ["b_frames.mp4", "open_gop.mkv"])
def test_every_kind_of_source(name, tmp_path, monkeypatch):
    data = video(name).read_bytes()
    monkeypatch.chdir(tmp_path)
    odd_names = ["12:30 é.mp4", os.fsdecode(b"\xff.mp4")]
    for odd in odd_names:
        (tmp_path / odd).write_bytes(data)
    with open(video(name), "rb") as file:
        sources = [
            *(*odd_names, video(name), sn.File(video(name)), file),
            *(data, bytearray(data), memoryview(b"x" + data)[1:], np.frombuffer(data, np.uint8)),
            *(torch.frombuffer(bytearray(data), dtype=torch.uint8), io.BytesIO(data)),
            *(Unseekable(data), mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)),
        ]
        for source in sources:
            assert numbers(media.load_video(source, [30, 2]).data) == [30, 2], type(source)


@pytest.mark.parametrize("whole_up_to", [0, 1 << 20], ids=["in ranges", "whole"])
def test_urls(whole_up_to, monkeypatch):
    monkeypatch.setattr(_source, "_DOWNLOADED_WHOLE", whole_up_to)
    files = {name: video(name).read_bytes() for name in ("b_frames.mp4", "open_gop.mkv")}
    with servers.serve(files) as server:
        for name in files:
            assert numbers(media.load_video(f"{server.url}/{name}", [30, 2]).data) == [30, 2]
        with pytest.raises(FileNotFoundError):
            media.load_video(f"{server.url}/gone.mp4")


def test_a_file_objects_own_error_is_raised_as_itself():
    class Failing(io.BytesIO):
        def read(self, count):
            if count > 1000:
                raise TimeoutError("the disk is asleep")
            return super().read(count)

    with pytest.raises(TimeoutError, match="asleep"):
        media.load_video(Failing(video("open_gop.mkv").read_bytes()))


def test_probe():
    info = media.probe(with_sound() / "sound.mp4")
    assert info.streams == (info.video, info.audio)
    assert (info.video.codec, info.video.height, info.video.width) == ("h264", 48, 64)
    assert (info.video.fps, info.video.num_frames, info.video.duration_seconds) == (25, 160, 6.4)
    assert (info.audio.index, info.audio.sample_rate, info.audio.num_channels) == (1, 8000, 1)
    assert media.probe(video("late.mkv")).video.start_seconds == 5
    assert media.probe(video("late.mkv")).audio is None


@pytest.mark.parametrize("name", ["sound.mp4", "sound.mkv"])
def test_demux_reads_only_around_the_window_for_both_streams(name):
    both = media.demux(with_sound() / name, start=4, stop=Fraction(21, 5))
    assert numbers(media.convert_video(media.decode_video(both)).data) == [20, 21, 22, 23, 24]
    assert len(both.video) <= 9 + 4
    times = [p.pts * both.audio.codec_parameters.time_base for p in both.audio.packets]
    assert 2.7 < times[0] <= 3 and 5.2 <= times[-1] < 5.5
    assert media.demux(with_sound() / name, audio=False).audio is None
    assert media.demux(video("vp9.webm")).audio is None


def test_a_missing_stream_names_the_file():
    song = with_sound() / "song.flac"
    assert media.probe(song).video is None and media.demux(song).video is None
    for load in (media.load_video, lambda src: media.stream_video(src, 4)):
        with pytest.raises(sn.FormatError, match=r"song\.flac' has no video stream"):
            load(song)
    for stream in (1, 7):
        with pytest.raises(sn.FormatError, match=f"no video stream with the index {stream}"):
            media.load_video(with_sound() / "sound.mp4", stream=stream)


@pytest.mark.parametrize("name", [name for name in NAMES if not name.endswith((".mpg", ".h264"))])
def test_a_cut_off_file_is_refused_by_name(name, tmp_path):
    data = video(name).read_bytes()
    for size in (30, len(data) // 2 | 1, len(data) * 9 // 10 | 1):
        (tmp_path / name).write_bytes(data[:size])
        with pytest.raises(sn.FormatError, match=re.escape(name)):
            media.load_video(tmp_path / name, [0])


def test_a_damaged_index_gives_frames_or_a_clear_error():
    data, rng = video("b_frames.mp4").read_bytes(), random.Random(0)
    outcomes = set()
    for _ in range(40):
        damaged = bytearray(data)
        damaged[rng.randrange(data.rindex(b"moov"), len(data))] = rng.choice([0, 1, 127, 255])
        try:
            outcomes.add(len(media.load_video(damaged, [0, 13], (8, 8))))
        except (sn.FormatError, IndexError) as error:
            assert "the buffer of" in str(error)
    assert outcomes == {2}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"indices": [40]}, IndexError, "b_frames.mp4' has 40 frames, so no frame 40"),
        ({"indices": [-41]}, IndexError, "no frame -41"),
        ({"indices": [1.5]}, TypeError, "frame numbers"),
        ({"indices": 3}, TypeError, "frame numbers"),
        ({"indices": [1], "fps": 3}, ValueError, "not both"),
        ({"start": 2}, ValueError, "only from 0 s to 1.6 s"),
        ({"start": 1, "stop": 1}, ValueError, "after start"),
        ({"start": float("nan")}, ValueError, "finite"),
        ({"fps": 0}, ValueError, "above 0"),
        ({"size": 112}, TypeError, "height, width"),
        ({"size": (0, 4)}, ValueError, "height, width"),
        ({"crop": (0, 1, 48, 64)}, ValueError, "reaches outside"),
        ({"device": "meta"}, ValueError, "CUDA"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        media.load_video(video("b_frames.mp4"), **options)


def test_no_indices_give_no_frames():
    assert media.load_video(video("b_frames.mp4"), [], (4, 6)).data.shape == (0, 3, 4, 6)


def test_what_is_no_video(tmp_path):
    for source, error in [(b"", sn.FormatError), (b"text" * 99, sn.FormatError), (7, TypeError)]:
        with pytest.raises(error):
            media.load_video(source)
    with pytest.raises(FileNotFoundError):
        media.load_video(tmp_path / "gone.mp4")


def test_one_clear_error_without_ffmpeg(monkeypatch):
    path = video("b_frames.mp4")
    monkeypatch.setattr("torchcodec.ffmpeg_major_version", None)
    _source.require_ffmpeg.cache_clear()
    for call in (media.load_video, media.probe, media.demux):
        with pytest.raises(RuntimeError, match="need FFmpeg's shared libraries"):
            call(path)
