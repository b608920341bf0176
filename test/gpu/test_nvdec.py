"""Video on the GPU. torchcodec's CPU decoder is the reference."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from torchcodec.decoders import Demuxer, Packet, VideoDecoder

import spdl_nodes as sn
from spdl_nodes.media import _nvdec_sessions
from spdl_nodes.media._nvdec import open_decoder

pytest.importorskip("av")
from gpu_videos import FRAMES, GROUP, video

ON_NVDEC = ["h264", "h264 open", "h264 ts", "hevc open", "hevc 10", "vp9", "av1"]
stand_in_only = pytest.mark.parametrize("gpu", ["stand-in"], indirect=True)


def demux(data):
    demuxer = Demuxer(data)
    return demuxer.streams[0].codec_parameters, list(demuxer)


def decode(parameters, packets, drain=True):
    with open_decoder(parameters, "cuda") as decoder:
        out, times = decoder.empty(len(packets), parameters.height, parameters.width), []
        for packet in [*packets, *[None] * drain]:
            for frame in decoder.decode(packet) if packet else decoder.drain():
                decoder.convert(frame, out[len(times)], matrix="bt601", full_range=False)
                times.append(frame.pts)
        return decoder.finish(out)[: len(times)], times


def assert_same_frames(frames, expected):
    """Neighbouring frames are 3 levels apart."""
    assert frames.shape == expected.shape
    assert (frames.cpu().float() - expected).abs().mean((1, 2, 3)).max() < 1.5


@pytest.mark.parametrize("kind", ON_NVDEC)
def test_every_frame_and_time_from_each_keyframe(gpu, made, kind):
    parameters, packets = demux(video(kind))
    expected = VideoDecoder(video(kind.removesuffix(" ts")))[:]  # torchcodec mis-seeks in a TS.
    every_time = sorted(packet.pts for packet in packets)
    keyframes = [at for at, packet in enumerate(packets) if packet.flags & 1]
    for start in reversed(keyframes):
        frames, times = decode(parameters, packets[start:])
        first = every_time.index(packets[start].pts)
        assert gpu.holds(frames) and times == every_time[first:]
        assert_same_frames(frames, expected[first:])
    assert len(keyframes) == FRAMES // GROUP and len(made) == 1


def test_a_decoder_serves_only_its_own_kind_of_stream_and_keeps_nothing(made):
    files = [video(), video(height=160, width=144), video("h264 refs"), video(first_pts=50)]
    for data in files * 2:
        parameters, packets = demux(data)
        decode(parameters, packets[GROUP : GROUP + 5], drain=False)
        assert_same_frames(decode(parameters, packets)[0], VideoDecoder(data)[:])
    assert len(made) == 3


def test_the_cache_is_bounded(made, monkeypatch):
    monkeypatch.setattr(_nvdec_sessions, "_KEPT", 1)
    for kind in "h264", "h264 refs", "h264":
        decode(*demux(video(kind)))
    assert len(made) == 3


def test_each_thread_has_its_own_decoder_and_stream(made):
    together, data = threading.Barrier(2, timeout=30), video()

    def twice(_):
        first = decode(*demux(data))[0]
        together.wait()
        return first, decode(*demux(data))[0]

    with ThreadPoolExecutor(2) as pool:
        for frames in sum(pool.map(twice, range(2)), ()):
            assert_same_frames(frames, VideoDecoder(data)[:])
    assert len({call["cudastream"] for call in made}) == len(made) == 2


def test_a_frame_is_refused_once_its_memory_is_reused(made):
    parameters, packets = demux(video())
    with open_decoder(parameters, "cuda") as decoder:
        first, *_ = [frame for packet in packets for frame in decoder.decode(packet)]
        with pytest.raises(RuntimeError, match="reused this frame's memory"):
            decoder.convert(first, decoder.empty(1, 8, 8)[0], matrix="bt601", full_range=False)


def test_a_result_is_ready_at_finish_and_a_dropped_decoder_outlives_its_kernels(
    gpu, made, monkeypatch
):
    monkeypatch.setattr(_nvdec_sessions, "_KEPT", 0)
    parameters, packets = demux(video())
    expected = VideoDecoder(video())[:1]
    with open_decoder(parameters, "cuda") as decoder:
        (frame,) = decoder.decode(packets[0]) + decoder.drain()
        first, second = (decoder.empty(1, frame.height, frame.width) for _ in range(2))
        decoder.convert(frame, first[0], matrix="bt601", full_range=False)
        assert_same_frames(decoder.finish(first), expected)
        decoder.convert(frame, second[0], matrix="bt601", full_range=False)
    gpu.synchronize()
    assert_same_frames(second, expected)


@pytest.mark.parametrize("kind", ["h264 444", "h264 interlaced", "mpeg4"])
def test_streams_that_are_left_to_the_cpu(made, kind):
    assert open_decoder(demux(video(kind))[0], "cuda") is None
    assert open_decoder(demux(video(height=16, width=16))[0], "cuda") is None and not made


@stand_in_only
def test_damage_is_an_error_and_the_next_file_is_right(made):
    parameters, packets = demux(video())
    whole = packets[3].data.numpy().tobytes()
    for data, words in (
        (whole[:-1], "damaged or cut off"),
        (b"\0\0\0\2\x09\xf0", "no picture for 1"),
    ):
        damaged = [*packets[:3], Packet.from_bytes(data, pts=packets[3].pts), *packets[4:]]
        with pytest.raises(sn.FormatError, match=words):
            decode(parameters, damaged)
        assert_same_frames(decode(parameters, packets)[0], VideoDecoder(video())[:])


def test_without_the_drivers_libraries_there_is_one_clear_error(fake_gpu, tmp_path, monkeypatch):
    parameters, _ = demux(video())
    (tmp_path / "PyNvVideoCodec.py").write_text("raise RuntimeError('libnvidia-encode.so.1')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "PyNvVideoCodec", raising=False)
    with pytest.raises(RuntimeError, match="NVIDIA_DRIVER_CAPABILITIES"):
        open_decoder(parameters, "cuda")
    monkeypatch.setitem(sys.modules, "PyNvVideoCodec", None)
    with pytest.raises(ModuleNotFoundError, match=r"spdl_nodes\[nvdec\]"):
        open_decoder(parameters, "cuda")
