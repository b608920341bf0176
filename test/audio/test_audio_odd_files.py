"""Files that have been joined, cut or converted, and whose timestamps therefore mislead."""

import numpy as np
import pytest
import torch
from audio_samples import RATE, SECONDS, ffmpeg

import spdl_nodes as sn
from spdl_nodes import media


def by_ffmpeg(path):
    return np.frombuffer(ffmpeg("-i", path, "-f f32le -"), "<f4").reshape(-1, 2).T


def window(path, first, last, **options):
    """Load a range of samples."""
    head = next(media.stream_audio(path, 1))
    start, stop = ((head.pts + at) * head.time_base for at in (first, last))
    return media.load_audio(path, start=start, stop=stop, **options).data


@pytest.mark.parametrize(
    ("name", "between"),
    [("a.mp3", b""), ("plain.mp3", b""), ("plain.mp3", b"TAG".ljust(128))],
    ids=["xing", "id3v2", "id3v1"],
)
def test_a_window_after_the_join_of_two_mp3_files(recordings, tmp_path, name, between):
    one = (recordings / name).read_bytes()
    (path := tmp_path / name).write_bytes(
        one + between + one[one.index(b"\xff") if between else 0 :]
    )
    first = (SECONDS + 2) * RATE
    expected = by_ffmpeg(path)[:, first : first + 2000]
    np.testing.assert_allclose(window(path, first, first + 2000), expected, atol=1e-6)


def test_windows_of_a_chained_ogg_file(recordings, tmp_path):
    second = ffmpeg("-i", recordings / "a.ogg", "-t 1 -c copy -f ogg -")
    (path := tmp_path / "chain.ogg").write_bytes((recordings / "a.ogg").read_bytes() + second)
    expected = by_ffmpeg(path)
    for first in (3 * RATE, int((SECONDS + 0.5) * RATE)):
        got = window(path, first, first + 2000)
        np.testing.assert_allclose(got, expected[:, first : first + 2000], atol=1e-6)


def test_windows_of_an_ogg_file_with_matroskas_rounded_timestamps(recordings, tmp_path):
    ffmpeg("-i", recordings / "a.wav", "-c copy", tmp_path / "a.mka")
    ffmpeg("-i", tmp_path / "a.mka", "-c:a libvorbis", path := tmp_path / "a.ogg")
    expected = by_ffmpeg(path)
    for first in range(2 * RATE, SECONDS * RATE, RATE):
        got = window(path, first, first + 2000)
        np.testing.assert_allclose(got, expected[:, first : first + 2000], atol=1e-6)


def test_what_a_cut_ogg_file_has_before_time_zero_is_dropped_every_way(recordings, tmp_path):
    ffmpeg("-ss 1.5 -i", recordings / "a.ogg", "-c copy", path := tmp_path / "cut.ogg")
    expected = by_ffmpeg(recordings / "a.ogg")[:, int(1.5 * RATE) :][:, : 3 * RATE]
    stepwise = media.convert_audio(media.decode_audio(media.demux(path).audio))
    for audio in (media.load_audio(path), next(media.stream_audio(path, 3 * RATE)), stepwise):
        assert audio.pts == 0
        np.testing.assert_allclose(audio.data[:, : 3 * RATE], expected, atol=1e-6)
    for start in (0.5, 2.5):
        packets = media.demux(path, start=start, stop=3).audio
        stepwise = media.convert_audio(media.decode_audio(packets))
        for audio in (media.load_audio(path, start=start, stop=3), stepwise):
            np.testing.assert_allclose(audio.data, expected[:, int(start * RATE) :], atol=1e-6)


def test_windows_of_adpcm_whose_header_misstates_its_byte_rate(recordings):
    path = recordings / "adpcm.wav"
    expected = by_ffmpeg(path)[:, 3 * RATE : 4 * RATE]
    stepwise = media.convert_audio(media.decode_audio(media.demux(path, start=3, stop=4).audio))
    for audio in (media.load_audio(path, start=3, stop=4, exact=False), stepwise):
        np.testing.assert_allclose(audio.data, expected, atol=1e-6)


@pytest.mark.parametrize("how", ["-ar 8000", "-t 1", "-c:a adpcm_ms"])
def test_wav_fields_that_do_not_stack_point_to_decode_audio(recordings, how):
    files = [ffmpeg("-i", recordings / "a.wav", each, "-f wav -") for each in ("-vn", how)]
    batches = sn.source([{"wav": data} for data in files]).batch(2)
    with pytest.raises(ValueError, match=r"wav=\[media\.DecodeAudio\("):
        list(batches.fields())
    (batch,) = batches.fields(wav=[media.DecodeAudio(8000, 1), media.PadAudio()])
    assert batch["wav"].dtype == torch.float32 and batch["wav_lengths"][0] == 8000 * SECONDS
