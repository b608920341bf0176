"""The native MP3 loop gives torchcodec's samples to the bit, or leaves the file to it."""

import pytest
import torch
from audio_samples import ffmpeg
from torchcodec.decoders import AudioDecoder

import spdl_nodes as sn
from spdl_nodes import media
from spdl_nodes.media._audio_headers import read_header
from spdl_nodes.media._audio_mp3 import decode_mp3
from spdl_nodes.media._source import open_source

KINDS = {
    "stereo": "-ar 44100",
    "mono, variable": "-ar 48000 -ac 1 -q:a 2",
    "mpeg-2, tagged at both ends": "-ar 24000 -write_id3v1 1 -metadata title=a",
    "mpeg-2.5": "-ar 8000 -ac 1 -b:a 32k",
}


@pytest.fixture(scope="module")
def files(recordings, tmp_path_factory):
    paths = {kind: tmp_path_factory.mktemp("mp3") / "a.mp3" for kind in KINDS}
    outputs = [
        part for kind in KINDS for part in ("-compression_level 9", KINDS[kind], paths[kind])
    ]
    ffmpeg("-t 1.3 -i", recordings / "a.wav", *outputs)
    return {kind: path.read_bytes() for kind, path in paths.items()}


def natively(data):
    source = open_source(data)
    return decode_mp3(source, read_header(source, allow_truncated=False))


@pytest.mark.parametrize("kind", KINDS)
def test_the_samples_are_torchcodecs(files, kind):
    ours, theirs = natively(files[kind]), AudioDecoder(files[kind]).get_all_samples()
    assert ours.rate == theirs.sample_rate
    assert torch.equal(torch.from_numpy(ours.read(0, None)), theirs.data)


def test_odd_files_are_left_to_ffmpeg(files):
    data = files["stereo"]
    count = data.index(b"Info") + 8
    frame = data.index(data[count - 44 : count - 42], len(data) // 2)
    miscounted = data[: count + 3] + bytes([data[count + 3] - 1]) + data[count + 4 :]
    other_rate = data[: frame + 2] + bytes([data[frame + 2] ^ 4]) + data[frame + 3 :]
    for odd in (miscounted, other_rate, data[:-50], data + bytes(50), data + data):
        assert natively(odd) is None
    with pytest.raises(sn.FormatError, match="cut off"):
        media.load_audio(data[:-5000])
