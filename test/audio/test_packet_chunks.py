"""Chunks of packets give what one call gives, through every function that takes them."""

import io
import pickle
import weakref
from itertools import tee

import av
import pytest
import torch
from audio_samples import RATE, ffmpeg, sound

import spdl_nodes as sn
from spdl_nodes import media


def contents(*chunks):
    return [(bytes(p.data.numpy()), p.pts, p.dts) for chunk in chunks for p in chunk.packets]


def stored(data):
    with av.open(io.BytesIO(data)) as container:
        packets = [(p.stream.index, p.pts, bytes(p)) for p in container.demux() if p.size]
    return sorted(packets, key=lambda packet: packet[0])


def remuxed(*sources, format="mp4"):
    media.remux(file := io.BytesIO(), *sources, format=format)
    return file.getvalue()


@pytest.mark.parametrize("size", [1, 7, 999])
def test_one_pass_gives_the_packets_frames_and_sound(recordings, size):
    whole = media.demux(film := recordings / "film.mp4")
    chunks = [pickle.loads(pickle.dumps(each)) for each in media.stream_packets(film, size)]
    assert {len(each.video) + len(each.audio) for each in chunks[:-1]} <= {size}
    assert contents(*(each.video for each in chunks)) == contents(whole.video)
    assert contents(*(each.audio for each in chunks)) == contents(whole.audio)
    pictures, sounds = tee(chunks)
    window = {"start": 0.5, "stop": 1.7}
    clips, video = list(media.stream_video(pictures, 5, **window)), media.load_video(film, **window)
    assert torch.equal(torch.cat([each.data for each in clips]), video.data)
    assert torch.equal(torch.cat([each.pts for each in clips]), video.pts)
    heard = torch.cat([each.data for each in media.stream_audio(sounds, 9999)], 1)
    assert torch.equal(heard, media.load_audio(film).data)
    assert stored(remuxed(chunks)) == stored(remuxed(whole))


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.mp3", "a.opus", "a.ogg", "late.ts"])
def test_audio_chunks_decode_and_resample_as_the_file_does(recordings, name):
    for options in ({}, {"start": 2, "stop": 3, "sample_rate": 16_000, "channels": 1}):
        chunks = media.stream_packets(recordings / name, 3)
        parts = list(media.stream_audio(chunks, 9999, **options))
        expected = media.load_audio(recordings / name, **options)
        assert parts[0].pts == expected.pts
        assert torch.equal(torch.cat([each.data for each in parts], 1), expected.data)
    with pytest.raises(ValueError, match=r"no audio from 99 s.* to [56]"):
        next(media.stream_audio(media.stream_packets(recordings / name, 3), 9, start=99))


def test_a_filter_keeps_its_state_and_its_last_packet(recordings):
    film = recordings / "film.mp4"
    # setts counts packets, and holds each until it has seen the next.
    for description in ("setts=pts=N*9:dts=N*9", "h264_mp4toannexb"):
        whole = media.filter_packets(media.demux(film).video, description)
        chunks = list(media.filter_packets(media.stream_packets(film, 3, audio=False), description))
        assert contents(*chunks) == contents(whole) and len(whole) == 20
    assert remuxed(chunks, format="h264") == ffmpeg("-i", film, "-c copy -f h264 -")
    (clip,) = media.stream_video(chunks, 99)
    assert torch.equal(clip.data, media.load_video(film).data)


def test_a_writer_reads_chunks_as_it_goes_and_lets_them_go(recordings):
    film, samples, alive, most = recordings / "film.mp4", sound(2), weakref.WeakSet(), 0

    def watched():
        nonlocal most
        for chunk in media.stream_packets(film, 1, audio=False):
            alive.update(chunk.video.packets)
            most = max(most, len(alive))
            yield chunk

    with media.Writer(file := io.BytesIO(), format="mov") as writer:
        writer.add_packets(watched())
        writer.add_audio(RATE, 2, codec="pcm_f32le").write(samples)
    assert [each for each in stored(file.getvalue()) if not each[0]] == stored(
        remuxed(media.demux(film).video)
    )
    assert torch.equal(media.load_audio(file).data, torch.from_numpy(samples))
    remuxed(watched())
    assert 0 < most <= 6  # Of 20.


def test_chunks_alone_or_out_of_turn_are_refused(recordings):
    chunks = list(media.stream_packets(film := recordings / "film.mp4", 9))
    for use in (media.decode_video, media.decode_audio, remuxed):
        with pytest.raises(TypeError, match="cannot be used alone"):
            use(chunks[1])
    with pytest.raises(TypeError, match="cannot be used alone"):
        media.filter_packets(chunks[1].video, "null")
    other = list(media.stream_packets(recordings / "a.m4a", 9))
    for wrong in (chunks[1:], chunks[::2], chunks * 2, [chunks[0], other[1]]):
        with pytest.raises(ValueError, match="every chunk of one file in order"):
            list(media.stream_audio(wrong, 999))
    with pytest.raises(ValueError, match="got no chunks"):
        remuxed(iter(()))
    with pytest.raises(TypeError, match="takes the chunks of stream_packets"):
        media.stream_video([media.demux(film)], 4)
    with pytest.raises(TypeError, match="audio=False"):
        media.filter_packets(chunks, "null")


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.mp3", "a.ogg", "a.aiff", "a.m4a"])
def test_the_packets_of_a_file_that_is_cut_off_are_refused(recordings, name):
    data = (recordings / name).read_bytes()
    for read in (media.demux, lambda cut: list(media.stream_packets(cut, 99)), remuxed):
        with pytest.raises(sn.FormatError, match="cut off"):
            read(data[: len(data) * 2 // 3])
