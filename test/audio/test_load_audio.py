import io
import pickle
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import scipy.signal
import servers
import soundfile
import torch
from audio_samples import ENCODINGS, RATE, SECONDS, ffmpeg, sound

import spdl_nodes as sn
from spdl_nodes import media

NAMES = ["a.wav", *ENCODINGS]
#: Where a window's packets tell their place to the sample.
SEEKING = ["a.wav", "a.flac", "a.mp3", "plain.mp3", "a.opus", "a.ogg", "a.aiff"]


def written(samples, rate=RATE, format="WAV", **options):
    file = io.BytesIO()
    soundfile.write(file, samples.T, rate, format=format, **options)
    return file.getvalue()


def by_soundfile(data):
    return soundfile.read(io.BytesIO(data), dtype="float32", always_2d=True)[0].T


@pytest.fixture
def no_ffmpeg(monkeypatch):
    monkeypatch.delattr("spdl_nodes.media._source.Source.handle")


def test_whole_files_equal_the_ffmpeg_commands_samples(recordings, tmp_path):
    inputs = [part for name in NAMES for part in ("-i", recordings / name)]
    outputs = [
        part for n, name in enumerate(NAMES) for part in (f"-map {n} -f f32le", tmp_path / name)
    ]
    ffmpeg(*inputs, *outputs)
    for name in NAMES:
        expected = np.fromfile(tmp_path / name, "<f4").reshape(-1, 2).T
        audio = media.load_audio(recordings / name)
        np.testing.assert_allclose(audio.data, expected, atol=1e-6, err_msg=name)
        assert audio.data.dtype == torch.float32 and audio.data.is_contiguous()
        assert audio.sample_rate == (48_000 if name in ("a.opus", "a.webm") else RATE)


def test_timestamps_are_the_files_own_and_priming_is_no_time(recordings):
    late = media.load_audio(recordings / "late.mka")
    assert (late.pts * late.time_base, late.pts_seconds, late.duration_seconds) == (3, 3, SECONDS)
    assert media.load_audio(recordings / "late.mka", start=1, stop=4).data.shape == (2, RATE)
    for name in ("a.mp3", "a.m4a", "a.opus", "a.ogg"):
        audio = media.load_audio(recordings / name, stop=1, sample_rate=RATE)
        lags = scipy.signal.correlate(audio.data[0], sound(1)[0], method="fft")
        assert (audio.pts, lags.argmax()) == (0, RATE - 1), name


@pytest.mark.parametrize("name", NAMES)
def test_a_window_and_a_streams_chunks_equal_slices_of_the_whole(recordings, name):
    path = recordings / name
    for format in ({}, {"sample_rate": 16_000, "channels": 1}):
        whole = media.load_audio(path, **format)
        rate, total = whole.sample_rate, whole.data.shape[1]
        for first, last in [(1, 300), (rate * 5 // 2 + 7, 3 * rate), (total - 999, total + 50)]:
            start, stop = (Fraction(whole.pts + each, rate) for each in (first, last))
            part = media.load_audio(path, start=start, stop=float(stop), **format)
            assert part.pts == whole.pts + first
            torch.testing.assert_close(part.data, whole.data[:, first:last], atol=1e-5, rtol=0)
    chunks = list(media.stream_audio(path, 7001, **format))
    assert torch.equal(torch.cat([each.data for each in chunks], 1), whole.data)
    assert [each.pts - whole.pts for each in chunks] == list(range(0, total, 7001))


@pytest.mark.parametrize("name", ["plain.mp3", "a.ogg", "a.m4a", "late.mka"])
def test_late_windows_seek(recordings, name, monkeypatch):
    from torchcodec.decoders import AudioPacketDecoder

    whole, counts, decode = media.load_audio(recordings / name), [], AudioPacketDecoder.decode

    def counting(self, packet):
        frames = decode(self, packet)
        counts.extend(frame.num_samples for frame in frames)
        return frames

    monkeypatch.setattr(AudioPacketDecoder, "decode", counting)
    start = whole.pts_seconds + 4
    part = media.load_audio(recordings / name, start=start, stop=start + 0.5, exact=name in SEEKING)
    assert 0 < sum(counts) < 3.5 * RATE
    lags = scipy.signal.correlate(whole.data[0], part.data[0], "valid", method="fft")
    assert abs(lags.argmax() - 4 * RATE) <= (RATE // 1000 if name == "late.mka" else 0)


@pytest.mark.parametrize("name", [*SEEKING, "late.mka"])
def test_the_steps_apart_give_what_one_call_does(recordings, name):
    for times in [{}, {"start": 0.5, "stop": 4}, {"start": 3.25, "stop": 3.5}]:
        packets = pickle.loads(pickle.dumps(media.demux(recordings / name, **times).audio))
        raw = pickle.loads(pickle.dumps(media.decode_audio(packets)))
        audio = media.convert_audio(raw, sample_rate=8000, channels=1)
        expected = media.load_audio(recordings / name, sample_rate=8000, channels=1, **times)
        assert audio.pts == expected.pts
        torch.testing.assert_close(audio.data, expected.data, atol=1e-5, rtol=0)
    assert raw.data.shape[1] in (raw.sample_rate // 4, raw.sample_rate // 4 + 1)


@pytest.mark.parametrize(
    "subtype", ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW", "ALAW"]
)
def test_wav_needs_no_ffmpeg_and_equals_soundfile(subtype, no_ffmpeg):
    for channels, endian in [(1, "LITTLE"), (3, "BIG")]:
        data = written(sound(0.1, channels=channels), subtype=subtype, endian=endian)
        unaligned = memoryview(b"." + data)[1:]
        np.testing.assert_array_equal(media.load_audio(unaligned).data, by_soundfile(data))
        part = media.load_audio(data, start=0.02, stop=0.06)
        np.testing.assert_array_equal(part.data, by_soundfile(data)[:, 441:1323])


@pytest.mark.parametrize("subtype", ["PCM_S8", "PCM_16", "PCM_24"])
def test_flac_needs_no_ffmpeg_and_equals_soundfile(subtype, no_ffmpeg):
    rng, tone = np.random.default_rng(0), sound(0.4, channels=8)
    noise = rng.uniform(-1, 1, tone.shape)
    alike = tone[:1] + 0.01 * noise
    # Predicted, verbatim, constant, with wasted bits, and with each kind of stereo.
    parts = [
        tone,
        noise,
        0 * tone + 0.25,
        np.round(tone * 16) / 16,
        alike,
        alike * 0.5 ** np.arange(8)[:, None],
    ]
    for channels, level in [(1, 0), (2, 0.2), (2, 1), (8, 0.6)]:
        samples = np.concatenate(parts, axis=1)[:channels]
        data = written(samples, format="FLAC", subtype=subtype, compression_level=level)
        expected = by_soundfile(data)
        np.testing.assert_array_equal(media.load_audio(data).data, expected)
        for first in [4095, 4096, *rng.integers(0, expected.shape[1], 10).tolist()]:
            part = media.load_audio(data, start=first / RATE, stop=(first + 99) / RATE)
            np.testing.assert_array_equal(part.data, expected[:, first : first + 99])


def test_flac_of_other_shapes(recordings, tmp_path):
    ways = [
        "-min_prediction_order 30 -max_prediction_order 32 -frame_size 1000",
        "-ch_mode right_side -frame_size 200",
        "-ch_mode left_side -lpc_type fixed",
        "-ch_mode mid_side -frame_size 65535",
    ]
    outputs = [part for n, way in enumerate(ways) for part in (way, tmp_path / f"{n}.flac")]
    piped = ffmpeg("-i", recordings / "a.wav", *outputs, "-f flac -")
    files = [(tmp_path / f"{n}.flac").read_bytes() for n in range(len(ways))]
    tagged = b"ID3\4\0\0\0\0\1\2" + bytes(130) + files[0] + b"TAG" + bytes(125)
    expected = media.load_audio(recordings / "a.wav").data
    for data in [*files, piped, tagged]:
        assert torch.equal(media.load_audio(data).data, expected)
        assert torch.equal(media.load_audio(data, start=4).data, expected[:, 4 * RATE :])


def test_any_damaged_byte_of_a_flac_frame_raises():
    data, rng = written(sound(0.5), format="FLAC"), np.random.default_rng(0)
    frames = data.index(b"\xff\xf8")
    for place in rng.integers(frames + 5, len(data), 200):
        damaged = bytearray(data)
        damaged[place] ^= rng.integers(1, 256)
        with pytest.raises(sn.FormatError, match="checksum"):
            media.load_audio(damaged)


@pytest.mark.parametrize(("given", "wanted"), [(44_100, 16_000), (8000, 48_000), (44_100, 16_001)])
def test_resampling_keeps_tones_and_drops_what_would_alias(given, wanted):
    def tone(pitch, rate):
        return np.sin(2 * np.pi * pitch * np.arange(rate // 4) / rate)

    def resampled(samples):
        return media.convert_audio(media.Audio(samples, given), sample_rate=wanted).data[0].numpy()

    for pitch in (100, 0.38 * min(given, wanted)):
        result = resampled(tone(pitch, given))
        assert len(result) == len(scipy.signal.resample_poly(tone(pitch, given), wanted, given))
        inner = slice(200, wanted // 4 - 200)
        np.testing.assert_allclose(result[inner], tone(pitch, wanted)[inner], atol=2e-4)
    if wanted < given:
        assert np.abs(resampled(tone(0.6 * wanted, given))[200:-200]).max() < 1e-4


def test_resampling_agrees_with_ffmpeg(recordings):
    raw = ffmpeg("-i", recordings / "a.wav", "-af aformat=flt,aresample=16000 -f f32le -")
    ours = media.load_audio(recordings / "a.wav", sample_rate=16_000).data.numpy()
    theirs = np.frombuffer(raw, "<f4").reshape(-1, 2).T
    assert ours.shape == theirs.shape
    # At the ends FFmpeg mirrors the recording, where we take silence.
    np.testing.assert_allclose(ours[:, 20:-20], theirs[:, 20:-20], atol=1e-4)


def test_channels():
    six = sound(0.01, channels=6)
    data = written(six, subtype="FLOAT")
    np.testing.assert_allclose(media.load_audio(data, channels=1).data[0], six.mean(0), atol=1e-6)
    right = (six[1] + 0.5**0.5 * (six[2] + six[5])) / (1 + 2**0.5)
    np.testing.assert_allclose(media.load_audio(data, channels=2).data[1], right, atol=1e-6)
    copied = media.convert_audio(media.Audio(six[0], RATE), channels=2)
    np.testing.assert_array_equal(copied.data, six[[0, 0]])
    with pytest.raises(ValueError, match=r"6 channels.*make 3"):
        media.load_audio(data, channels=3)


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.mp3", "a.m4a"])
def test_every_kind_of_source(recordings, name):
    data = (path := recordings / name).read_bytes()
    expected = media.load_audio(str(path), stop=0.1).data
    tensor = torch.frombuffer(bytearray(data), dtype=torch.uint8)
    with servers.serve({name: data}) as server, path.open("rb") as file:
        for src in [sn.File(path), data, memoryview(data), tensor, file, f"{server.url}/{name}"]:
            assert torch.equal(media.load_audio(src, stop=0.1).data, expected)


@pytest.mark.parametrize("name", [n for n in NAMES if n not in ("plain.mp3", "a.aac")])
def test_a_cut_off_file_is_named_whatever_the_window(recordings, tmp_path, name):
    data = (recordings / name).read_bytes()
    for size in (11, len(data) // 2 + 1, len(data) - 301):
        (tmp_path / name).write_bytes(data[:size])
        for stop in (None, 0.1):
            with pytest.raises(sn.FormatError, match=name):
                media.load_audio(tmp_path / name, stop=stop)


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.mp3", "a.ogg"])
def test_allow_truncated_gives_what_is_there(recordings, name):
    data = (recordings / name).read_bytes()
    part = media.load_audio(data[: len(data) * 3 // 4], allow_truncated=True).data[:, :-1200]
    assert part.shape[1] > 2 * RATE
    assert torch.equal(part, media.load_audio(data).data[:, : part.shape[1]])


def test_bad_input(recordings):
    with pytest.raises(sn.FormatError, match=r"silent\.mp4' has no audio stream"):
        media.load_audio(recordings / "silent.mp4")
    with pytest.raises(sn.FormatError, match=r"film\.mp4' has no audio stream with the index 0"):
        media.load_audio(recordings / "film.mp4", stream=0)
    with pytest.raises(sn.FormatError, match="the buffer of 900 bytes"):
        media.load_audio(b"no sound " * 100)
    for name in ("a.wav", "a.flac", "a.mp3"):
        with pytest.raises(ValueError, match="from 7 s to its end, only from 0 s to 5 s"):
            media.load_audio(recordings / name, start=7)
        with pytest.raises(ValueError, match="no audio from 1e"):
            next(media.stream_audio(recordings / name, 10, start=1e30))
    for wrong in ({"sample_rate": 0}, {"channels": 0}, {"start": 2, "stop": 1}):
        with pytest.raises(ValueError, match=next(iter(wrong))):
            media.stream_audio(recordings / "a.wav", 100, **wrong)


def test_a_format_that_changes_midway_is_refused(recordings):
    other = ffmpeg(
        "-i", recordings / "a.wav", "-t 1 -ar 44100 -write_xing 0 -id3v2_version 0 -f mp3 -"
    )
    with pytest.raises(sn.FormatError, match=f"changes from {RATE} Hz"):
        media.load_audio((recordings / "plain.mp3").read_bytes() + other)


def test_flac_files_end_to_end_are_refused(recordings):
    with pytest.raises(sn.FormatError, match="end to end"):
        media.load_audio((recordings / "a.flac").read_bytes() * 2)


def test_a_window_finds_the_bytes_that_a_thin_mp3_borrows(recordings, tmp_path):
    ffmpeg("-i", recordings / "a.wav", "-ar 24000 -b:a 8k", path := tmp_path / "thin.mp3")
    whole = media.load_audio(path).data
    for start in (2, 3, 4):
        assert torch.equal(media.load_audio(path, start=start).data, whole[:, start * 24_000 :])


def test_an_mp3_may_end_with_an_unknown_tag(recordings):
    data = (recordings / "plain.mp3").read_bytes()
    tagged = media.load_audio(data + b"LYRICSBEGIN" + b"la " * 400 + b"LYRICS200")
    assert torch.equal(tagged.data, media.load_audio(data).data)


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="needs /proc")
def test_streaming_an_hour_keeps_memory_flat(tmp_path):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096

    size, header = 3600 * 8000 * 2, written(np.zeros((1, 0)), 8000)
    with (path := tmp_path / "hour.wav").open("wb") as file:
        file.write(header[:40] + size.to_bytes(4, "little"))
        file.truncate(44 + size)
    before, most, count = resident(), 0, 0
    for chunk in media.stream_audio(path, 80_000):
        most, count = max(most, resident()), count + chunk.data.shape[1]
    assert count == size // 2 and most - before < size // 4
