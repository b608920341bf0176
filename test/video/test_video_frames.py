"""`load_video`, the steps apart and the stream give exactly the frames asked for."""

import ctypes
import pickle
import random
from fractions import Fraction
from functools import cache

import pytest
import torch
from numbered_videos import COUNT, NAMES, X264, X265, encode, ffmpeg, folder, frames, numbers, video
from torchcodec.decoders import VideoPacketDecoder

from spdl_nodes import media
from spdl_nodes.io import _native_image
from spdl_nodes.media import _canvas, _decoding, _libav
from spdl_nodes.media._mp4 import open_mp4
from spdl_nodes.media._source import open_source
from spdl_nodes.media._tracks import ScannedTrack

#: Their timestamps are missing or false, so ours only rise.
UNTIMED = ("b_frames.avi", "mpeg2.mpg", "raw.h264", "false_stamps.mp4")
TIMED = [name for name in NAMES if name not in UNTIMED]


def streamed(path, *arguments, **options):
    chunks = list(media.stream_video(path, *arguments, **options))
    return media.Video(
        torch.cat([chunk.data for chunk in chunks]),
        pts=torch.cat([chunk.pts for chunk in chunks]),
        time_base=chunks[0].time_base,
        duration_seconds=torch.cat([chunk.duration_seconds for chunk in chunks]),
    )


def stepwise(path, fps=None, **window):
    packets = pickle.loads(pickle.dumps(media.demux(path, **window))).video
    return media.convert_video(pickle.loads(pickle.dumps(media.decode_video(packets, fps=fps))))


@cache
def whole(name):
    """Every packet, decoded in order, with no seek."""
    return streamed(video(name), COUNT)


def assert_frames(got, reference, indices):
    assert numbers(got.data) == numbers(reference.data[indices])
    assert torch.equal(got.data, reference.data[indices])
    assert torch.equal(got.pts, reference.pts[indices])
    assert got.time_base == reference.time_base


@pytest.mark.parametrize("name", NAMES)
def test_indices_give_the_same_pixels_as_decoding_everything(name, monkeypatch):
    if name not in (*UNTIMED, "interlaced.mp4", "hidden_vp8.webm"):
        # The last resort would hide a fault of the quick way.
        monkeypatch.delattr(_decoding, "_by_counting")
    assert numbers(whole(name).data) == list(range(COUNT))
    assert (whole(name).pts.diff() > 0).all()
    rng = random.Random(name)
    cases = [range(COUNT), [39, 0, 11, 11, 12, -1, 23], [1], [10], [22, 25], range(2, COUNT, 4)]
    for indices in [*cases, rng.choices(range(COUNT), k=3)]:
        assert_frames(media.load_video(video(name), indices), whole(name), list(indices))


@pytest.mark.parametrize("name", TIMED)
def test_timestamps_are_the_real_ones(name):
    n = torch.arange(COUNT)
    milliseconds = 40 * n + (n // 7 * 300 + n % 3 * 9 if "uneven" in name else 0)
    got = media.load_video(video(name))
    start = {"late.mp4": 5, "late.mkv": 5}.get(name, media.probe(video(name)).video.start_seconds)
    torch.testing.assert_close(got.pts_seconds, start + milliseconds.double() / 1000)
    torch.testing.assert_close(got.duration_seconds[:-1], got.pts_seconds.diff())
    assert float(int(got.pts[9]) * got.time_base) == got.pts_seconds[9]


@pytest.mark.parametrize("name", NAMES)
def test_a_window_is_the_same_in_one_call_in_steps_and_streamed(name):
    path, seconds = video(name), whole(name).pts_seconds.tolist()
    for first, last in [(0, 3), (11, 14), (22, 37), (37, 39)]:
        window = {"start": seconds[first], "stop": seconds[last]}
        for got in (
            media.load_video(path, **window),
            stepwise(path, **window),
            streamed(path, 4, **window),
        ):
            assert_frames(got, whole(name), list(range(first, last)))


@pytest.mark.parametrize("name", ["uneven.mp4", "uneven.mkv", "late.mp4", "open_gop.ts"])
@pytest.mark.parametrize("fps", [Fraction(20, 3), 40])
def test_a_rate_gives_the_frames_that_are_on_screen(name, fps):
    reference = whole(name)
    stamps = [pts * reference.time_base for pts in reference.pts.tolist()]
    start, stop = stamps[13] + Fraction(1, 100), stamps[29] + Fraction(1, 100)
    moments = [t for k in range(200) if (t := start + k / Fraction(fps)) < stop]
    expected = [max(n for n, stamp in enumerate(stamps) if stamp <= t) for t in moments]
    options = {"start": start, "stop": stop, "fps": fps}
    path = video(name)
    for got in (
        media.load_video(path, **options),
        stepwise(path, **options),
        streamed(path, 3, **options),
    ):
        assert_frames(got, reference, expected)
        torch.testing.assert_close(got.duration_seconds, reference.duration_seconds[expected])


def test_a_rate_is_not_misled_by_timestamps_rounded_to_milliseconds():
    how = f"{X264} -vf settb=1/30,setpts=N -r 30"
    (path,) = encode({"thirty.mkv": how})
    assert numbers(media.load_video(path, fps=30).data) == list(range(COUNT))
    assert numbers(media.load_video(path, fps=15).data) == list(range(0, COUNT, 2))
    assert numbers(media.load_video(path, start=1 / 30, stop=5 / 30).data) == [1, 2, 3, 4]


def test_a_window_is_cut_to_the_video():
    got = media.load_video(video("late.mp4"), start=0, stop=100, fps=5)
    assert numbers(got.data) == list(range(0, COUNT, 5))


def test_chunks_have_the_set_length():
    chunks = list(media.stream_video(video("b_frames.mp4"), 16, (24, 32)))
    assert [tuple(chunk.data.shape) for chunk in chunks] == [(n, 3, 24, 32) for n in (16, 16, 8)]
    assert numbers(chunks[0].data) == list(range(16))


@pytest.mark.parametrize("name", ["b_frames.mp4", "open_gop.mp4", "open_gop_hevc.mp4"])
def test_an_edit_list_hides_frames(name):
    ffmpeg(f"-ss 0.68 -i {video(name)} -c copy trimmed.mp4")
    path = folder() / "trimmed.mp4"
    assert torch.equal(media.load_video(path).data, whole(name).data[17:])
    assert numbers(media.load_video(path, [0, 9, 3]).data) == [17, 26, 20]
    assert numbers(media.load_video(path, stop=0.08).data) == [17, 18]
    assert numbers(streamed(path, 5, start=0.04, stop=0.12).data) == [18, 19]


def test_a_broadcast_that_starts_between_keyframes_starts_at_its_first_whole_frame():
    data = video("open_gop.ts").read_bytes()
    recorded = data[len(data) // 188 // 6 * 188 :]
    assert numbers(streamed(recorded, 8).data) == list(range(12, COUNT))
    assert torch.equal(media.load_video(recorded).data, whole("open_gop.ts").data[12:])
    assert numbers(media.load_video(recorded, [0, 20]).data) == [12, 32]


@pytest.mark.parametrize("name", [name for name in NAMES if name.endswith(".mp4")])
def test_our_reading_of_an_mp4_index_equals_ffmpegs(name):
    source = open_source(video(name))
    ours, theirs = open_mp4(source), ScannedTrack(source, None)
    assert (ours is None) == (name in ("late.mp4", "fragments.mp4"))
    if ours is not None:
        index = theirs.index()
        assert ours.index().pts.tolist() == index.pts.tolist()
        assert set(ours.index().keys) == set(index.keys)
        assert [(p.pts, bytes(p.data)) for p in ours.packets()] == [
            (p.pts, bytes(p.data)) for p in theirs.packets()
        ]


@pytest.mark.parametrize(
    "name", ["b_frames.mp4", "open_gop.ts", "open_gop_hevc.mp4", "layers_hevc.ts"]
)
def test_frames_that_nothing_needs_are_not_decoded(name, monkeypatch):
    fed, decode = [], VideoPacketDecoder.decode
    stamps = whole(name).pts.tolist()
    monkeypatch.setattr(_canvas, "newest_library", lambda: None)
    monkeypatch.setattr(VideoPacketDecoder, "decode", lambda d, p: fed.append(p) or decode(d, p))
    assert numbers(media.load_video(video(name), [9, 33]).data) == [9, 33]
    decoded = {stamps.index(packet.pts) for packet in fed}
    assert {9, 33} <= decoded and not decoded & {*range(13, 21), *range(37, COUNT)}
    assert len(decoded & set(range(9))) <= 5


@pytest.mark.parametrize("library", ["torchcodec's", "PyAV's, a later release"])
@pytest.mark.parametrize("name", ["b_frames.mp4", "ten_bits.mp4", "open_gop_hevc.mp4"])
def test_a_plain_mp4_is_decoded_in_one_native_call(name, library, monkeypatch):
    reference = whole(name)
    if library != "torchcodec's":
        handle = ctypes.CDLL(pytest.importorskip("av.codec.codec").__file__)._handle
    else:
        handle = _libav.libraries()[0]
    if not _native_image.libav_version(handle):
        pytest.skip("this release of FFmpeg is left to torchcodec")
    monkeypatch.setattr(_canvas, "newest_library", lambda: handle)
    monkeypatch.delattr(VideoPacketDecoder, "decode")
    assert_frames(media.load_video(video(name), [33, 9, 9, 22]), reference, [33, 9, 9, 22])


@pytest.mark.parametrize("encoder", [X264, X265], ids=["h264", "hevc"])
def test_a_stream_that_changes_size_keeps_its_first(encoder):
    (large,) = encode({"large.ts": encoder}, frames(24)[:12])
    (small,) = encode({"small.ts": f"{encoder} -s 32x32"}, frames(24)[12:])
    (folder() / "parts.txt").write_text(f"file {large.name}\nfile {small.name}\n")
    ffmpeg("-f concat -i parts.txt -c copy both.ts -c copy both.mkv -c copy both.mp4")
    for name in ("both.ts", "both.mkv", "both.mp4"):
        got = media.load_video(folder() / name)
        assert numbers(got.data) == list(range(24))
        assert got.data.shape[2:] in ((48, 64), (32, 32))
        assert_frames(media.load_video(folder() / name, [15, 2]), got, [15, 2])
        assert numbers(streamed(folder() / name, 5, (24, 40)).data) == list(range(24))
    # Joined byte for byte, its clock starts twice.
    joined = media.load_video(large.read_bytes() + small.read_bytes(), [23, 0, 13])
    assert numbers(joined.data) == [23, 0, 13]
