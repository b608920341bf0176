import errno
import gc
import io
import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from fractions import Fraction

import numpy as np
import pytest
import soundfile
import torch
from audio_samples import RATE, ffmpeg, sound
from graphs import run_script
from PIL import Image

from spdl_nodes import media
from spdl_nodes.media._output import Output

LEVELS = 20 * torch.arange(12, dtype=torch.uint8)
FRAMES = torch.stack([LEVELS, 250 - LEVELS, 0 * LEVELS + 90], 1)[..., None, None].repeat(
    1, 1, 16, 32
)


def pixels(channels, dtype=np.uint8):
    return np.random.default_rng(0).integers(1, np.iinfo(dtype).max, (channels, 5, 7), dtype)


@pytest.mark.parametrize(
    ("format", "channels", "dtype"),
    [
        *(("png", channels, "uint8") for channels in (1, 3, 4)),
        *((format, 3, "uint8") for format in ("tif", "bmp", "webp")),
        *((format, 1, "uint16") for format in ("png", "tif")),
    ],
)
def test_lossless_images_are_what_pillow_reads(tmp_path, format, channels, dtype):
    media.save_image(tmp_path / f"a.{format}", image := pixels(channels, dtype))
    with Image.open(tmp_path / f"a.{format}") as read:
        np.testing.assert_array_equal(np.atleast_3d(read).transpose(2, 0, 1), image)


def test_jpeg_equals_pillows_at_that_quality():
    image, ours, theirs = pixels(3), io.BytesIO(), io.BytesIO()
    media.save_image(ours, torch.from_numpy(image), format="jpg", quality=60)
    Image.fromarray(image.transpose(1, 2, 0)).save(theirs, "jpeg", quality=60)
    np.testing.assert_array_equal(Image.open(ours), Image.open(theirs))


@pytest.mark.parametrize(
    ("name", "options", "error"),
    [
        ("a.wav", {}, 2**-16),
        ("a.flac", {}, 2**-16),
        ("a.wav", {"codec": "pcm_f32le"}, 0),
        ("a.flac", {"codec": "flac", "options": {"compression_level": 0}}, 2**-16),
        ("a.mp3", {"bit_rate": 160_000}, 0.02),
    ],
)
def test_audio_is_what_soundfile_reads(tmp_path, name, options, error):
    media.save_audio(tmp_path / name, samples := sound(0.3), RATE, **options)
    read, rate = soundfile.read(tmp_path / name, dtype="float32")
    assert rate == RATE and read.T.shape == samples.shape
    assert np.abs(read.T - samples).mean() <= error


def test_video_with_audio_is_what_ffmpeg_reads(tmp_path):
    audio, path = media.Audio(torch.from_numpy(sound(2)), RATE), tmp_path / "a.mp4"
    media.save_video(path, FRAMES, Fraction(6000, 1001), audio=audio, crf=10, preset="ultrafast")
    raw = ffmpeg("-i", path, "-f rawvideo -pix_fmt rgb24 -")
    read = np.frombuffer(raw, np.uint8).reshape(-1, 16, 32, 3).transpose(0, 3, 1, 2)
    np.testing.assert_allclose(read.astype(int), FRAMES.int(), atol=4)
    video, heard = json.loads(ffmpeg("-show_streams -of json", path, program="ffprobe"))["streams"]
    assert (video["r_frame_rate"], video["pix_fmt"]) == ("6000/1001", "yuv420p")
    assert float(heard["duration"]) == pytest.approx(2, abs=0.05)
    assert (media.load_audio(path, stop=2).data - audio.data).abs().mean() < 0.02


def test_pieces_make_the_same_file_as_one_call_and_it_appears_at_the_end(tmp_path):
    media.save_video(whole := io.BytesIO(), FRAMES, 10, format="avi", codec="ffv1")
    with media.Writer(tmp_path / "a.avi") as writer:
        video = writer.add_video((16, 32), 10, codec="ffv1")
        for piece in (FRAMES[0], FRAMES[1:1], FRAMES[1:].numpy()):
            video.write(piece)
        assert not list(tmp_path.glob("*.avi"))
    assert (tmp_path / "a.avi").read_bytes() == whole.getvalue()
    assert os.listdir(tmp_path) == ["a.avi"]


def scheduling():
    return os.sched_getscheduler(0), os.sched_getparam(0), os.getpriority(os.PRIO_PROCESS, 0)


def on_a_new_thread(function, *arguments):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *arguments).result()


@pytest.mark.skipif(not hasattr(os, "SCHED_BATCH"), reason="Linux's scheduling policies")
@pytest.mark.parametrize("options", [None, {"movflags": "faststart"}], ids=["torchcodec", "av"])
@pytest.mark.parametrize("refused", [False, True])
def test_av1_does_not_leave_its_caller_a_real_time_thread(tmp_path, options, refused):
    try:
        on_a_new_thread(os.sched_setscheduler, 0, os.SCHED_FIFO, os.sched_param(99))
    except PermissionError:
        pytest.skip("SVT-AV1 cannot take real-time priority here")

    def encode():
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        os.nice(3)
        before, frames = scheduling(), FRAMES.repeat(1, 1, 4, 2)
        settings = {"preset": 12, "options": {"svtav1-params": f"tile-rows={99 * refused}"}}
        with (
            pytest.raises(ValueError, match="cannot encode") if refused else nullcontext(),
            media.Writer(tmp_path / "a.mp4", options=options) as writer,
        ):
            writer.add_video((64, 64), 25, codec="libsvtav1", **settings).write(frames)
            assert scheduling() == before
        assert scheduling() == before

    on_a_new_thread(encode)


@pytest.mark.parametrize("options", [None, {"movflags": "faststart"}], ids=["torchcodec", "av"])
@pytest.mark.parametrize("fails", [False, True])
def test_an_encoders_threads_end_with_its_file_and_not_at_a_collection(tmp_path, options, fails):
    # In a process of its own, where nothing else starts threads.
    counts = run_script(f"""
        import contextlib, gc, time, psutil, torch
        from spdl_nodes import media
        gc.disable()
        torch.set_num_threads(1)
        threads, frames = psutil.Process().num_threads, torch.zeros(4, 3, 64, 64).byte()
        writer = media.Writer({str(tmp_path / "a.mp4")!r}, options={options})
        video, before = writer.add_video((64, 64), 25, codec="libsvtav1", preset=12), threads()
        with contextlib.suppress(ValueError), writer:
            video.write(frames)
            print(threads() - before)
            video.write(frames[..., :32] if {fails} else frames)
        deadline = time.monotonic() + 10
        while threads() > before and time.monotonic() < deadline:
            time.sleep(0.01)
        print(threads() - before)
    """)
    started, left = map(int, counts.split())
    assert started > 5 and left == 0
    assert (tmp_path / "a.mp4").exists() != fails


def test_a_failed_write_leaves_nothing_and_keeps_the_old_file(tmp_path):
    (path := tmp_path / "a.mp3").write_bytes(b"old")
    for dst in (path, buffer := io.BytesIO()):
        with pytest.raises(KeyboardInterrupt), media.Writer(dst, format="mp3") as writer:
            writer.add_audio(RATE, 2).write(sound(0.2))
            raise KeyboardInterrupt
    writer = media.Writer(path)
    (track := writer.add_audio(RATE, 2)).write(sound(0.2))
    with pytest.raises(ValueError, match="has 2 channels"):
        track.write(sound(0.1, channels=1))
    with pytest.raises(ValueError, match="was not written"):
        writer.close()
    media.Writer(path).add_audio(RATE, 2).write(sound(0.2))
    gc.collect()
    assert (path.read_bytes(), buffer.getvalue(), os.listdir(tmp_path)) == (b"old", b"", ["a.mp3"])


@pytest.mark.parametrize("seconds", [0.01, 8], ids=["at the end", "midway"])
def test_a_full_disk_is_reported(tmp_path, monkeypatch, seconds):
    def full(data):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Output, "write", lambda self, data: self._watched(full, data))
    with pytest.raises(OSError, match="No space"):
        media.save_audio(tmp_path / "a.wav", sound(seconds), RATE)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("name", ["concat:1", "12:30 100%d", "-y é '|,;"])
def test_a_name_is_only_a_name(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    media.save_audio(f"{name}.wav", sound(0.01), RATE, codec="pcm_s16le")
    media.save_image(f"{name}.png", pixels(3))
    media.remux(f"{name}.mka", f"{name}.wav")
    assert sorted(os.listdir()) == [f"{name}.{end}" for end in ("mka", "png", "wav")]
    assert torch.equal(media.load_audio(f"{name}.mka").data, media.load_audio(f"{name}.wav").data)


@pytest.mark.parametrize(
    ("message", "save"),
    [
        ("permute channels", lambda: media.save_image("a.png", pixels(3).transpose(1, 2, 0))),
        ("scale floats", lambda: media.save_video("a.mp4", FRAMES / 255, 10)),
        ("neither alpha", lambda: media.save_image("a.jpg", pixels(4))),
        ("pass format=", lambda: media.save_image(io.BytesIO(), pixels(3))),
        ("transpose it", lambda: media.save_audio("a.wav", sound(0.1).T, RATE)),
        ("need a sample_rate", lambda: media.save_audio("a.wav", sound(0.1))),
        ("NaN", lambda: media.save_audio("a.wav", np.full(9, np.nan), RATE)),
        ("nothing in it", lambda: media.save_audio("a.wav", np.zeros((1, 0)), RATE)),
        (r"a\.opus.*22050", lambda: media.save_audio("a.opus", sound(0.1), RATE)),
        (r"a\.xyz", lambda: media.save_audio("a.xyz", sound(0.1), RATE)),
        ("no option", lambda: media.save_audio("a.flac", [0.0], 8, codec="flac", options={"x": 1})),
        ("nosuch", lambda: media.save_video("a.mp4", FRAMES, 10, codec="nosuch")),
        ("even", lambda: media.save_video("a.mp4", FRAMES[..., :15, :], 10)),
        ("does not make one file", lambda: media.save_video("a.m3u8", FRAMES, 10)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mistakes_are_explained_and_leave_no_file(tmp_path, monkeypatch, message, save):
    monkeypatch.chdir(tmp_path)
    with pytest.raises((TypeError, ValueError), match=message):
        save()
    assert os.listdir() == []
