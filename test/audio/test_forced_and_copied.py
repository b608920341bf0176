"""Named demuxers and decoders, and packets that are written as they are, beside ffmpeg."""

import io
import json
import os
import pickle

import av
import numpy as np
import pytest
import torch
from audio_samples import RATE, ffmpeg, sound

import spdl_nodes as sn
from spdl_nodes import media
from spdl_nodes.media import Input

STEREO = {"sample_rate": RATE, "ch_layout": "stereo"}
YUV = {"video_size": "64x48", "pixel_format": "yuv420p", "framerate": 10}


def streams(path):
    """Return each stream's codec and header, and its packets with their times."""
    with av.open(path) as container:
        packets = [each for each in container.demux() if each.size]
        return [
            {
                "codec": (stream.codec_context.name, stream.codec_context.extradata),
                "packets": [
                    (bytes(each), round(float(each.pts * each.time_base), 3))
                    for each in packets
                    if each.stream is stream
                ],
            }
            for stream in container.streams
        ]


def timed(stream):
    return stream["packets"]


@pytest.mark.parametrize("format", ["s16le", "mulaw"])
def test_bare_samples_whole_in_windows_in_chunks_and_in_steps(format, tmp_path):
    # It starts like an MPEG-TS file that is cut off.
    data = b"G" * 400 + np.random.default_rng(0).bytes(4 * 3 * RATE)
    (path := tmp_path / "a.raw").write_bytes(data)
    expected = ffmpeg(f"-f {format} -ar {RATE} -ac 2 -i", path, "-f f32le -")
    expected = torch.frombuffer(bytearray(expected), dtype=torch.float32).view(-1, 2).T
    raw = pickle.loads(pickle.dumps(Input(path, format, STEREO)))
    assert torch.equal(media.load_audio(raw).data, expected)
    window = media.load_audio(Input(data, format, STEREO), start=2.4, stop=2.6)
    assert torch.equal(window.data, expected[:, window.pts : round(2.6 * RATE)])
    assert window.pts_seconds == 2.4
    assert torch.equal(
        torch.cat([each.data for each in media.stream_audio(raw, 9999)], 1), expected
    )
    packets = pickle.loads(pickle.dumps(media.demux(raw, start=2.4, stop=2.6)))
    assert torch.equal(media.convert_audio(media.decode_audio(packets)).data, window.data)
    assert torch.equal(media.FilterGraph("anull")(raw).data, expected)
    info = media.probe(raw).audio
    assert (info.sample_rate, info.num_channels) == (RATE, 2)
    assert info.duration_seconds == pytest.approx(expected.shape[1] / RATE)
    (batch,) = sn.source([{"a": raw}]).batch(1).fields(a=[media.DecodeAudio()])
    assert torch.equal(batch["a"][0], expected)


def test_bare_pixels_and_a_bare_bitstream(recordings):
    expected = media.load_video(film := recordings / "film.mp4")
    pixels = Input(ffmpeg("-i", film, "-f rawvideo -"), "rawvideo", YUV)
    coded = Input(ffmpeg("-i", film, "-c copy -f h264 -"), "h264")
    for raw in (pixels, coded):
        assert torch.equal(media.load_video(raw, [19, 3, 3]).data, expected.data[[19, 3, 3]])
        window = media.load_video(raw, start=1.2, stop=1.5)
        assert torch.equal(window.data, expected.data[12:15])
        assert window.pts_seconds.tolist() == pytest.approx([1.2, 1.3, 1.4])
        (chunk,) = media.stream_video(raw, 9, start=1.2, stop=1.5)
        assert torch.equal(chunk.data, window.data)
    with pytest.raises(sn.FormatError, match="has no audio stream"):
        media.load_audio(pixels)


def test_a_named_decoder_and_its_options_are_used(recordings):
    film = recordings / "film.mp4"
    unfiltered = ffmpeg("-skip_loop_filter all -i", film, "-f rawvideo -")
    expected = media.load_video(Input(unfiltered, "rawvideo", YUV)).data
    assert not torch.equal(expected, media.load_video(film).data)
    forced = Input(film, decoder="h264", decoder_options={"skip_loop_filter": "all", "threads": 2})
    assert torch.equal(media.load_video(forced, [17, 2]).data, expected[[17, 2]])
    packets = pickle.loads(pickle.dumps(media.demux(forced, start=1)))
    assert torch.equal(media.convert_video(media.decode_video(packets)).data, expected[10:])
    assert torch.equal(media.load_audio(forced).data, media.load_audio(film).data)

    # The fixed-point decoder gives whole numbers, and the usual one floats.
    fixed = Input(mp3 := recordings / "a.mp3", decoder="mp3")
    expected = np.frombuffer(ffmpeg("-c:a mp3 -i", mp3, "-f s16le -"), np.int16).reshape(-1, 2).T
    np.testing.assert_array_equal(media.load_audio(fixed).data * 2**15, expected)
    np.testing.assert_array_equal(media.FilterGraph("anull")(fixed).data * 2**15, expected)
    assert media.decode_audio(media.demux(fixed)).data.dtype == torch.int16


@pytest.mark.parametrize(
    ("message", "arguments"),
    [
        ("must give.*ch_layout", {"format": "s16le", "options": {"sample_rate": 8, "channels": 2}}),
        ("format must be a demuxer", {"format": "nosuch"}),
        ("format must be a demuxer", {"format": "lavfi"}),
        ("cannot be read as s16le", {"format": "s16le", "options": {**STEREO, "ch_layout": "x"}}),
        ("cannot be read as wav", {"format": "wav"}),
        ("decoder must be", {"decoder": "nosuch"}),
        ("no option 'x'", {"decoder": "aac", "decoder_options": {"x": 1}}),
        ("name it with decoder=", {"decoder_options": {"threads": 1}}),
        ("film.mp4.*the decoder vorbis", {"decoder": "vorbis"}),
    ],
)
def test_a_wrong_name_or_option_is_explained(recordings, message, arguments):
    with pytest.raises(ValueError, match=message):
        media.load_audio(Input(recordings / "film.mp4", **arguments))


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_packets_are_written_as_ffmpeg_copies_them(recordings, tmp_path, name):
    ffmpeg("-i", film := recordings / "film.mp4", "-c copy", copied := tmp_path / f"their_{name}")
    media.remux(tmp_path / name, pickle.loads(pickle.dumps(media.demux(film))))
    for ours, theirs in zip(streams(tmp_path / name), streams(copied), strict=True):
        assert ours["codec"] == theirs["codec"] and timed(theirs)
        assert timed(ours) == [(data, pytest.approx(at, abs=0.0011)) for data, at in timed(theirs)]


@pytest.mark.parametrize("name", ["a.opus", "a.webm", "a.mp3", "a.m4a"])
def test_written_packets_keep_the_priming_and_padding_hidden(recordings, name):
    media.remux(copy := io.BytesIO(), media.demux(recordings / name), format=name[2:])
    assert torch.equal(media.load_audio(copy).data, media.load_audio(recordings / name).data)


def test_a_window_of_flac_does_not_promise_the_whole_length(recordings):
    whole = media.load_audio(flac := recordings / "a.flac").data
    media.remux(of_file := io.BytesIO(), flac, stop=2, format="flac")
    media.remux(of_packets := io.BytesIO(), media.demux(flac, start=1, stop=2), format="flac")
    for file, start in ((of_file, 0), (of_packets, 1)):
        part = media.load_audio(file)
        assert start - 0.25 < part.pts_seconds <= start
        assert 2 <= part.pts_seconds + part.duration_seconds < 2.25
        assert torch.equal(part.data, whole[:, part.pts :][:, : part.data.shape[1]])


def test_a_codec_whose_block_size_would_be_lost_is_refused(recordings):
    with pytest.raises(sn.FormatError, match="holds adpcm_ms"):
        media.load_audio(Input(recordings / "adpcm.wav", "wav"))
    with pytest.raises(ValueError, match="cannot be written from packets"):
        media.remux(io.BytesIO(), media.demux(recordings / "adpcm.wav"), format="wav")


def test_a_filtered_window_of_packets_keeps_its_frames_sound_and_rotation(recordings, tmp_path):
    tags = "-metadata:s:v rotate=90 -colorspace bt709 -color_primaries bt709 -color_trc bt709"
    ffmpeg("-i", recordings / "film.mp4", "-c copy", tags, film := tmp_path / "film.mp4")
    window = media.demux(film, start=1.2, stop=1.6)
    video = media.filter_packets(window.video, "h264_metadata=level=4")
    media.remux(part := tmp_path / "part.mp4", video, window.audio)
    written = json.loads(ffmpeg("-show_streams -of json", part, program="ffprobe"))["streams"][0]
    assert (written["level"], written["color_space"]) == (40, "bt709")
    assert written["side_data_list"][0]["rotation"] == 90
    frames = media.load_video(part, stop=0.4).data
    assert torch.equal(frames, media.load_video(film, start=1.2, stop=1.6).data)
    heard, expected = media.load_audio(part), media.load_audio(film, start=1.2, stop=1.6).data
    assert heard.duration_seconds < 0.5
    assert (heard.data[:, : expected.shape[1]] - expected).abs().mean() < 0.02
    with pytest.raises(ValueError, match="give the window to demux"):
        media.remux(io.BytesIO(), window, start=1, format="mp4")


def test_copied_and_encoded_streams_share_a_file(recordings, tmp_path):
    film, samples = recordings / "film.mp4", sound(2)
    frames, packets = media.load_video(film).data, media.demux(film)
    with media.Writer(dubbed := tmp_path / "a.mov", options={"movflags": "faststart"}) as writer:
        writer.add_packets(packets.video)
        track = writer.add_audio(RATE, 2, codec="pcm_f32le")
        track.write(samples[:, :999]), track.write(samples[:, 999:])
    original = streams(film)
    assert timed(streams(dubbed)[0]) == timed(original[0]) and len(timed(original[0])) == 20
    assert ffmpeg("-i", dubbed, "-f f32le -") == samples.T.tobytes()
    assert dubbed.read_bytes().index(b"moov") < dubbed.read_bytes().index(b"mdat")

    with media.Writer(redrawn := tmp_path / "a.mp4") as writer:
        writer.add_packets(packets.audio)
        writer.add_video((48, 64), 10, crf=1, pixel_format="yuv444p").write(255 - frames)
    audio, video = streams(redrawn)
    assert timed(audio) == timed(original[1])
    assert sorted(time for _, time in timed(video)) == [index / 10 for index in range(20)]
    shown = np.frombuffer(ffmpeg("-i", redrawn, "-f rawvideo -pix_fmt rgb24 -"), np.uint8)
    assert np.abs(shown - (255 - frames.int()).permute(0, 2, 3, 1).numpy().ravel()).mean() < 1


def test_a_video_takes_an_audio_codec(tmp_path):
    frames, audio = torch.zeros(5, 3, 16, 16, dtype=torch.uint8), media.Audio(sound(0.5), RATE)
    media.save_video(path := tmp_path / "a.mkv", frames, 10, audio=audio, audio_codec="pcm_f32le")
    assert [each["codec"][0] for each in streams(path)] == ["h264", "pcm_f32le"]
    assert ffmpeg("-i", path, "-f f32le -") == audio.data.T.tobytes()
    for codec, message in (("nosuch", "no encoder 'nosuch'"), ("libopus", "libopus at 22050")):
        with pytest.raises(ValueError, match=rf"b\.mkv.*{message}"):
            media.save_video(tmp_path / "b.mkv", frames, 10, audio=audio, audio_codec=codec)
    assert os.listdir(tmp_path) == ["a.mkv"]
