"""`load_video`, `stream_video` and clips give on a GPU what they give on the CPU."""

import sys

import pytest
import torch
from torchcodec.decoders import VideoDecoder

import spdl_nodes as sn
from spdl_nodes import media
from spdl_nodes import vision as V

pytest.importorskip("av")
from gpu_videos import FRAMES, stamped_in_decoding_order, video

INDICES = [23, 7, 7, 0, 15, 8, 7, 1, 9]
FILES = {
    "h264": video,
    "open groups": lambda: video("h264 open"),
    "transport stream": lambda: video("h264 ts"),
    "hevc": lambda: video("hevc open"),
    "10 bits": lambda: video("hevc 10"),
    "vp9": lambda: video("vp9"),
    "uneven rate": lambda: video(first_pts=50, uneven=True),
    "edit list": lambda: video(first_pts=-3),
    "turned": lambda: video(rotation=90),
    "upside down": lambda: video(rotation=180),
    "bt709 full": lambda: video(colorspace="bt709", color_range="pc"),
    "bt2020": lambda: video(colorspace="bt2020nc"),
}
BY_THE_CPU = {
    "4:4:4": lambda: video("h264 444"),
    "no timestamps": lambda: video("h264 avi"),
    "stamped in decoding order": stamped_in_decoding_order,
}


def assert_near(frames, expected):
    """The CPU rounds resized planes to bytes. Neighbouring frames are 9 levels apart in blue."""
    assert frames.shape == expected.shape and frames.dtype == expected.dtype
    assert (frames.cpu().float() - expected).abs().max() <= 3


@pytest.mark.parametrize("name", FILES | BY_THE_CPU)
def test_load_video(gpu, made, name):
    data = (FILES | BY_THE_CPU)[name]()
    for options in (
        {
            "indices": [min(index, 20) for index in INDICES],
            "crop": (3, 7, 101, 90),
            "size": (30, 41),
        },
        {"indices": [1, 9]},
        {"fps": 40, "size": (16, 16)},
    ):
        result, expected = (media.load_video(data, **options, device=d) for d in ("cuda", "cpu"))
        assert gpu.holds(result.data) and torch.equal(result.pts, expected.pts)
        assert_near(result.data, expected.data)
    assert name in BY_THE_CPU or len(made) == 1


def test_repeated_and_unsorted_indices_which_the_library_would_drop(gpu, made):
    data, stream = video(), gpu.side_stream()
    simple = sys.modules["PyNvVideoCodec"].SimpleDecoder(data, cuda_stream=stream.cuda_stream)
    given = [frame.getPTS() for frame in simple.get_batch_frames_by_index(INDICES)]
    stream.synchronize()
    result = media.load_video(data, INDICES, device="cuda")
    assert len(made) == 1 and gpu.holds(result.data)
    assert_near(result.data, VideoDecoder(data).get_frames_at(INDICES).data)
    assert len(given) == len(set(INDICES)) < len(result)
    assert list(dict.fromkeys(result.pts.tolist())) == given


@pytest.mark.parametrize("options", [{}, {"start": 0.4, "fps": 60}], ids=["all", "window"])
def test_streaming_in_fixed_chunks(gpu, made, options):
    data = video("h264 open")
    expected = media.load_video(data, size=(20, 24), **options).data
    chunks = media.stream_video(data, 5, (20, 24), device="cuda", **options)
    seen = [gpu.slow_clone(chunk.data) for chunk in chunks]
    gpu.synchronize()
    assert {len(chunk) for chunk in seen[:-1]} == {5} and len(made) == 1
    assert_near(torch.cat(seen), expected)


def test_streams_that_are_open_together_or_abandoned_share_nothing(made):
    data = video()
    expected = media.load_video(data).data
    first, second = (media.stream_video(data, 4, device="cuda") for _ in range(2))
    for start in 0, 4:
        for chunks in first, second:
            assert_near(next(chunks).data, expected[start : start + 4])
    del first, second, chunks
    assert_near(media.load_video(data, INDICES, device="cuda").data, expected[INDICES])
    assert len(made) == 2


def test_a_slow_step_reads_the_clip_that_it_was_given(gpu, made):
    numbers = range(0, FRAMES, 4)
    seen = [gpu.slow_clone(media.load_video(video(), [n], device="cuda").data) for n in numbers]
    gpu.synchronize()
    assert_near(torch.cat(seen), media.load_video(video(), numbers).data)


def test_clips_make_the_same_draws(made):
    def clips(device):
        steps = [V.RandomResizedCrop(24), V.RandomHorizontalFlip(), V.RandomVerticalFlip()]
        samples = sn.source([{"clip": video()}, {"clip": video(rotation=90)}] * 3).batch(3)
        clip = media.RandomClip(4, stride=3, device=device)
        with samples.fields(clip=[clip, *steps], workers=2) as node:
            return torch.cat([batch["clip"] for batch in node])

    assert_near(clips("cuda"), clips("cpu"))
    assert 1 <= len(made) <= 4


def test_a_missing_gpu_is_one_clear_error():
    with pytest.raises(RuntimeError, match=r"cannot find here.*spdl-nodes doctor"):
        media.load_video(video(), device="cuda:99")
