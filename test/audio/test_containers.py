"""What a container cannot carry is refused, and what it can is as ffmpeg reads it."""

import os

import av
import numpy as np
import pytest
import torch
from audio_samples import ffmpeg

from spdl_nodes import media

FRAMES = 70
SOURCES = {
    "vorbis.ogg": "-map 1 -c:a libvorbis",
    "aac.m4a": "-map 1",
    "mp2.mka": "-map 1 -c:a mp2",
    "vp8.mkv": "-map 0 -map 1 -t 0.2 -c:v libvpx -deadline realtime -c:a mp2",
    "mpeg4.mp4": "-map 0 -t 0.2 -c:v mpeg4",
    "raw.avi": "-map 0 -t 0.2 -c:v rawvideo",
    "h264.avi": "-map 0 -c:v libx264 -g 30 -x264-params b-adapt=0",
    "mpeg4.avi": "-map 0 -c:v mpeg4 -bf 2",
    "h264.mp4": "-map 0 -map 1 -t 0.3 -c:v libx264",
    "h264.ts": "-map 0 -map 1 -t 0.3 -c:v libx264 -c:a mp2 -vf setpts=PTS+2 -vsync passthrough",
}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("codecs")
    inputs = f"-f lavfi -i testsrc=s=64x48:d={FRAMES / 25},format=yuv420p -f lavfi -i sine=d=0.3"
    ffmpeg(inputs, *(each for name, how in SOURCES.items() for each in (how, folder / name)))
    return folder


def shown(path):
    """Return the frames' times, in frames from the first, and their pixels."""
    with av.open(path) as container:
        frames = list(container.decode(video=0))
    times = [round((each.time - frames[0].time) * 25) for each in frames if each.pts is not None]
    return times, np.stack([each.to_ndarray() for each in frames])


@pytest.mark.parametrize("as_packets", [False, True])
@pytest.mark.parametrize(
    ("name", "format", "stream"),
    [
        ("vorbis.ogg", "ts", "vorbis audio"),
        ("vorbis.ogg", "wav", "vorbis audio"),
        ("vp8.mkv", "ts", "vp8 video"),
        ("vp8.mkv", "mpg", "vp8 video"),
        ("aac.m4a", "ogg", "aac audio"),
        ("aac.m4a", "webm", "aac audio"),
    ],
)
def test_a_copy_that_would_be_lost_is_refused(sources, tmp_path, name, format, stream, as_packets):
    (out := tmp_path / f"a.{format}").write_bytes(b"old")
    message = rf"write {stream} \([^)]*{name}'\) to .*a\.{format}' as .*choose another format"
    with pytest.raises(ValueError, match=message):
        media.remux(out, media.demux(sources / name) if as_packets else sources / name)
    assert os.listdir(tmp_path) == [out.name] and out.read_bytes() == b"old"


def test_an_encoded_stream_that_would_be_lost_is_refused(tmp_path):
    frames = torch.from_numpy(
        np.random.default_rng(0).integers(256, size=(3, 3, 64, 64), dtype="u1")
    )
    with pytest.raises(ValueError, match=r"flac audio \(stream 0\) .* as mpegts"):
        media.save_audio(tmp_path / "a.ts", torch.zeros(1, 800), 8000, codec="flac")
    for codec, format in (("mjpeg", "ts"), ("rawvideo", "mov"), ("mjpeg", "ogg")):
        with pytest.raises(ValueError, match=rf"{codec} video \(stream 0\) .*another format"):
            media.save_video(tmp_path / f"a.{format}", frames, 25, codec=codec)
    assert not os.listdir(tmp_path)
    media.save_video(tmp_path / "a.ts", frames, 25, codec="libx264")
    assert len(shown(tmp_path / "a.ts")[1]) == 3


def test_what_is_carried_is_read_by_ffprobe(sources, tmp_path):
    out, given = tmp_path / "a.ts", [sources / name for name in ("mpeg4.mp4", "aac.m4a", "mp2.mka")]
    with pytest.raises(ValueError, match=r"write mpeg4 video \([^)]*\) to .*filter dump_extra"):
        media.remux(out, *given)
    media.remux(out, *given, bitstream_filters={"video": "dump_extra"})
    found = ffmpeg(
        "-count_frames -show_entries stream=nb_read_frames -of csv", out, program="ffprobe"
    )
    assert found.split()[-3:] == [b"stream,5", b"stream,14", b"stream,12"]


def test_uncompressed_video_keeps_its_pixel_format(sources, tmp_path):
    media.remux(tmp_path / "a.avi", sources / "raw.avi")
    assert np.array_equal(shown(tmp_path / "a.avi")[1], shown(sources / "raw.avi")[1])


@pytest.mark.parametrize("format", ["mkv", "ts", "mp4"])
@pytest.mark.parametrize("name", ["h264.avi", "mpeg4.avi"])
def test_b_frames_from_avi_get_their_times(sources, tmp_path, name, format):
    path, out = sources / name, tmp_path / f"a.{format}"
    wanted = shown(path)[1]
    for source in (path, media.demux(path), media.stream_packets(path, 16)):
        media.remux(out, source)
        times, pixels = shown(out)
        assert times == list(range(FRAMES)) and np.array_equal(pixels, wanted)


@pytest.mark.parametrize("name", ["h264.avi", "mpeg4.avi"])
def test_a_window_of_avi_packets_starts_at_the_windows_frame(sources, tmp_path, name):
    media.remux(out := tmp_path / "a.mp4", media.demux(sources / name, start=1.6))
    assert torch.equal(media.load_video(out).data, media.load_video(sources / name, start=1.6).data)


def test_the_filter_is_named_only_for_video_that_needs_it(sources, tmp_path):
    out = tmp_path / "a.avi"
    for source in (sources / "h264.mp4", media.demux(sources / "h264.mp4")):
        with pytest.raises(ValueError, match=r"write h264 video .*filter h264_mp4toannexb"):
            media.remux(out, source)
    with pytest.raises(ValueError, match="choose another format") as caught:
        media.remux(out, sources / "h264.ts", options={"reserve_index_space": "x"})
    assert "bitstream filter" not in str(caught.value)


def starts(path):
    found = ffmpeg("-show_entries stream=start_time -of csv=p=0", path, program="ffprobe")
    return [float(each.strip(b",")) for each in found.split()]


@pytest.mark.parametrize("how", ["files", "demuxed", "streams", "chunks", "writer"])
def test_each_source_starts_at_0_with_its_streams_in_step(sources, tmp_path, how):
    late, sound, out = sources / "h264.ts", sources / "mp2.mka", tmp_path / "a.mkv"
    assert min(starts(late)) > 1
    packets, other = media.demux(late), media.demux(sound).audio
    if how == "writer":
        with media.Writer(out) as writer:
            for each in (packets.video, packets.audio, other):
                writer.add_packets(each)
    else:
        given = {
            "files": [late, sound],
            "demuxed": [packets, sound],
            "streams": [packets.video, packets.audio, other],
            "chunks": [media.stream_packets(late, 4), other],
        }
        media.remux(out, *given[how])
    ffmpeg("-i", late, "-i", sound, "-map 0 -map 1 -c copy", theirs := tmp_path / "b.mkv")
    assert starts(theirs)[0] > 0.05  # The pictures start after their own sound.
    assert starts(out) == pytest.approx(starts(theirs), abs=0.002)


def test_a_window_before_the_clock_starts_says_where_that_is(sources, tmp_path):
    with pytest.raises(ValueError, match=r"no packets from 0 s to 1; its clock starts at 1\.4"):
        media.remux(tmp_path / "a.mp4", sources / "h264.ts", start=0, stop=1)
