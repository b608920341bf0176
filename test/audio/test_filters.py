import io
import itertools
import os
import pickle
import sys

import av
import numpy as np
import pytest
import torch
from audio_samples import RATE, ffmpeg, sound

import spdl_nodes as sn
from spdl_nodes import media
from spdl_nodes.media import FilterGraph

IMAGE = torch.randint(256, (3, 6, 8), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def test_audio_equals_the_ffmpeg_commands_whole_or_streamed(recordings):
    description = (
        "asplit[a][b];[a]highpass=f=300[c];[b]adelay=10|20,volume='min(1,0.5)'[d];[c][d]amix"
    )
    path, graph = recordings / "a.wav", pickle.loads(pickle.dumps(FilterGraph(description)))
    raw = ffmpeg("-i", path, f"-filter_complex aformat=flt,{description} -f f32le -")
    expected = np.frombuffer(raw, "<f4").reshape(-1, 2).T[:, : 4 * RATE]
    streamed = torch.cat([each.data for each in graph.stream(media.stream_audio(path, 9999))], 1)
    for data in (graph(media.load_audio(path)).data, streamed):
        np.testing.assert_allclose(data[:, : 4 * RATE], expected, atol=1e-4)


def test_filters_see_time_from_zero_and_results_keep_the_clock(recordings):
    late = media.load_audio(path := recordings / "late.mka")
    for given in (late, path, path.read_bytes()):
        part = FilterGraph("atrim=start_sample=22050:end=2")(given)
        assert part.pts_seconds == 4
        assert torch.equal(part.data[:, :20_000], late.data[:, RATE : RATE + 20_000])


def test_many_channels():
    for channels in (3, 8, 12):
        audio = media.Audio(torch.from_numpy(sound(0.01, channels=channels)), RATE)
        assert torch.equal(FilterGraph("volume=0.5")(audio).data, audio.data / 2)


def test_pixels_with_several_inputs_and_outputs():
    assert torch.equal(FilterGraph(" hflip , crop@x = 4:2:1:3 ")(IMAGE), IMAGE.flip(2)[:, 3:5, 1:5])
    graph = FilterGraph("[l][r]hstack,split[wide][x];[x]vflip[upside]")
    assert (graph.inputs, graph.outputs) == (("l", "r"), ("wide", "upside"))
    clip = torch.stack([IMAGE, 255 - IMAGE])
    result = graph(r=clip, l=clip.flip(0).numpy())
    assert torch.equal(result["wide"], torch.cat([clip.flip(0), clip], 3))
    assert torch.equal(result["upside"], result["wide"].flip(2))
    chunks = graph.stream({"l": image[None], "r": image[None]} for image in clip)
    wide = torch.cat([each["wide"] for each in chunks if "wide" in each])
    assert torch.equal(wide, clip.repeat(1, 1, 1, 2))


def test_a_last_format_filter_chooses_the_pixels():
    assert torch.equal(FilterGraph("format=bgr24")(IMAGE), IMAGE.flip(0))
    shapes = {"gray": (1, 6, 8), "yuv444p": (3, 6, 8), "nv12": (1, 9, 8), "rgba": (4, 6, 8)}
    assert {name: FilterGraph(f"format={name}")(IMAGE).shape for name in shapes} == shapes


def test_video_keeps_its_timestamps(recordings):
    clip = media.load_video(recordings / "film.mp4", start=0.5, stop=1.5)
    half = FilterGraph("fps=5:round=up,hflip")(clip)
    assert torch.equal(half.data, clip.data[::2].flip(3))
    assert [each * half.time_base for each in half.pts.tolist()] == [
        each * clip.time_base for each in clip.pts[::2].tolist()
    ]
    torch.testing.assert_close(half.pts_seconds, clip.pts_seconds[::2])
    planes = FilterGraph("format=yuv420p")(recordings / "film.mp4").data
    assert planes.numpy().tobytes() == ffmpeg("-i", recordings / "film.mp4", "-f rawvideo -")


def test_a_graph_without_inputs_and_one_without_end():
    assert FilterGraph("sine=r=8000:d=0.5")().data.shape == (1, 4000)
    with pytest.raises(ValueError, match="endless"):
        FilterGraph("anullsrc", max_bytes=1 << 16)()
    first, second = itertools.islice(FilterGraph("anullsrc=n=60000").stream([]), 2)
    assert second.pts == first.data.shape[1]


@pytest.mark.parametrize("text", ["a:b=c,d;[e]", "it's \\ '' \\'", " é%{pts} ", "x',hflip,null='"])
def test_quoted_text_stays_text(tmp_path, text):
    path = tmp_path / text
    graph = FilterGraph(f"split,psnr=stats_file={FilterGraph.quote(str(path))}")
    assert torch.equal(graph(IMAGE), IMAGE)
    assert os.listdir(tmp_path) == [text]


@pytest.mark.parametrize(
    ("description", "message"),
    [
        ("nosuch", "'nosuch' is not a filter"),
        ("scale=nosuch=1", "scale refuses 'nosuch=1'"),
        ("hflip,volume=2", "hflip gives video, but volume takes audio"),
        ("hflip,,vflip", "no filter's name at offset 6"),
        ("crop='1", "never closes the quote"),
        ("[a][b]hflip", "too many labels"),
        ("[a][a]hstack", r"uses \[a\] twice"),
        ("crop=100:100", "cannot run on.*8x6"),
        ("hstack", "takes the inputs"),
        ("volume=2", "takes audio, got video"),
        ("trim=start=9", "gave nothing"),
    ],
)
def test_mistakes_are_explained(description, message):
    with pytest.raises((ValueError, TypeError), match=message):
        FilterGraph(description)(IMAGE)


def test_without_pyav_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(ImportError, match=r"spdl_nodes\[av\]"):
        FilterGraph("hflip")


def pictures(path):
    raw = ffmpeg("-i", path, "-vsync passthrough -f rawvideo -")
    return np.frombuffer(raw, np.uint8).reshape(-1, 72, 64)


def test_remuxing_keeps_the_frames_and_text(recordings, tmp_path):
    film, title = recordings / "film.mp4", "a=b: 'é' \\ ;\n#"
    media.remux(tmp_path / "a.mkv", film.read_bytes(), metadata={"title": title})
    with av.open(tmp_path / "a.mkv") as container:
        assert container.metadata["title"] == title
        assert [each.type for each in container.streams] == ["video", "audio"]
    options = {"movflags": "faststart"}
    media.remux(tmp_path / "b.mp4", tmp_path / "a.mkv", streams="video", options=options)
    assert (data := (tmp_path / "b.mp4").read_bytes()).index(b"moov") < data.index(b"mdat")
    media.remux(tmp_path / "part.mp4", film, start=1.2, stop=1.5)
    expected, part = pictures(film), pictures(tmp_path / "part.mp4")
    np.testing.assert_array_equal(pictures(tmp_path / "b.mp4"), expected)
    np.testing.assert_array_equal(part[:3], expected[12:15])
    assert len(part) <= 5


def test_remuxing_joins_files_side_by_side(recordings):
    both = io.BytesIO()
    media.remux(both, recordings / "silent.mp4", recordings / "a.flac", format="mkv")
    assert torch.equal(media.load_audio(both).data, media.load_audio(recordings / "a.flac").data)
    assert torch.equal(
        media.load_video(both).data, media.load_video(recordings / "silent.mp4").data
    )


def test_a_failed_remux_leaves_no_file(recordings, tmp_path):
    film, out = recordings / "film.mp4", tmp_path / "a.mkv"
    with pytest.raises(sn.FormatError, match="cut off"):
        media.remux(out, film.read_bytes()[:-900])
    with pytest.raises(ValueError, match="does not support"):
        media.remux(tmp_path / "a.webm", film)
    with pytest.raises(ValueError, match="'nosuch' is unknown"):
        media.remux(out, film, bitstream_filters={"video": "nosuch"})
    with pytest.raises(ValueError, match="no packets from 9 s"):
        media.remux(out, film, start=9)
    assert os.listdir(tmp_path) == []


def test_bitstream_filters(recordings):
    packets = media.demux(film := recordings / "film.mp4")
    filtered = media.filter_packets(packets.video, "h264_mp4toannexb")
    joined = b"".join(each.data.numpy().tobytes() for each in filtered.packets)
    expected = ffmpeg("-i", film, "-c copy -bsf:v h264_mp4toannexb -f h264 -")
    assert joined.replace(b"\0\0\0\1", b"\0\0\1") == expected.replace(b"\0\0\0\1", b"\0\0\1")
    decoded = media.convert_video(media.decode_video(filtered))
    assert torch.equal(decoded.data, media.load_video(film).data)
    audio = media.convert_audio(media.decode_audio(media.filter_packets(packets.audio, "null")))
    assert torch.equal(audio.data, media.load_audio(film).data)
    marked = io.BytesIO()
    media.remux(marked, film, format="mp4", bitstream_filters={"video": "h264_metadata=level=4"})
    with av.open(io.BytesIO(marked.getvalue())) as container:
        assert container.streams.video[0].codec_context.level == 40
