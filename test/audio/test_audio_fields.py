import io
import pickle
import runpy
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from audio_samples import RATE, sound

import spdl_nodes as sn
from spdl_nodes import media as M
from spdl_nodes import vision as V


def ramp(count, rate=1000, format="FLAC", channels=1):
    """Each sample tells its own place."""
    file = io.BytesIO()
    samples = np.arange(1, count + 1, dtype=np.int16)[:, None].repeat(channels, 1)
    soundfile.write(file, samples, rate, format=format)
    return file.getvalue()


def batch_of(values, *steps, **options):
    samples = sn.source([{"audio": value} for value in values])
    with samples.batch(len(values)).fields(audio=list(steps), **options) as loader:
        return next(loader)


def places(batch):
    return (batch["audio"][:, 0] * 2**15).round().long()


def test_random_crops_are_seeded_uniform_and_the_same_with_any_workers():
    steps = M.DecodeAudio(1000, 1), M.RandomAudioCrop(0.1)
    values = [ramp(103)] * 200
    crops = places(batch_of(values, *steps))
    assert torch.equal(crops, crops[:, :1] + torch.arange(100))
    counts = crops[:, 0].bincount()
    assert len(counts) == 5 and counts[0] == 0 and counts[1:].min() > 30
    assert torch.equal(places(batch_of(values, *steps, workers=3)), crops)
    assert torch.equal(places(batch_of(values, steps[1])), crops)
    assert not torch.equal(places(batch_of(values, *steps, seed=1)), crops)


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.mp3", "plain.mp3", "a.ogg", "a.m4a"])
def test_a_centre_crop_is_the_middle_of_the_whole(recordings, name):
    whole = M.load_audio(recordings / name, sample_rate=8000).data
    values = [sn.File(recordings / name), (recordings / name).read_bytes()]
    batch = batch_of(values, M.CenterAudioCrop(0.25), M.Resample(8000))
    first = (whole.shape[1] - 2000) // 2
    expected = whole[:, first : first + 2000].expand(2, -1, -1)
    torch.testing.assert_close(batch["audio"], expected, atol=1e-5, rtol=0)


def test_a_crop_decodes_only_what_it_needs():
    data = bytearray(ramp(30_000))
    data[data.index(b"\xff\xf8") + 9] ^= 1
    with pytest.raises(sn.FormatError):
        batch_of([data], M.DecodeAudio())
    assert places(batch_of([data], M.CenterAudioCrop(0.002))).tolist() == [[15_000, 15_001]]


def test_padding_gives_lengths_also_after_skips():
    values, pad = (
        [ramp(3), b"junk", ramp(5, format="WAV")],
        pickle.loads(pickle.dumps(M.PadAudio())),
    )
    batch = batch_of(values, pad, on_error="skip", workers=2)
    assert places(batch).tolist() == [[1, 2, 3, 0, 0], [1, 2, 3, 4, 5]]
    assert batch["audio_lengths"].tolist() == [3, 5]
    batch = batch_of([ramp(3), ramp(8)], M.CenterAudioCrop(0.004), M.PadAudio(0.006, lengths="n"))
    assert places(batch).tolist() == [[1, 2, 3, 0, 0, 0], [3, 4, 5, 6, 0, 0]]
    assert batch["n"].tolist() == [3, 4]


def test_own_code_may_come_between_decoding_and_padding():
    steps = M.DecodeAudio(1000), V.PerSample(lambda x: 2 * x[:, 1:]), M.PadAudio()
    batch = batch_of([ramp(2), ramp(3)], *steps, lambda batch: -batch)
    assert places(batch).tolist() == [[-4, 0], [-4, -6]]
    assert batch["audio_lengths"].tolist() == [1, 2]


def test_views_and_unstacked_samples():
    views = V.Views([M.CenterAudioCrop(0.002)], [M.PadAudio(0.005)])
    batch = batch_of([ramp(4)], M.DecodeAudio(1000), views)
    assert [(view * 2**15).flatten().tolist() for view in batch["audio"]] == [
        [2, 3],
        [1, 2, 3, 4, 0],
    ]
    assert batch["audio_1_lengths"].tolist() == [4]
    batch = batch_of([ramp(2), ramp(3)], M.DecodeAudio(), stack=False)
    assert [each.shape for each in batch["audio"]] == [(1, 2), (1, 3)]


def test_decoded_values_and_hugging_faces():
    audio = M.load_audio(data := ramp(4))
    values = [audio, {"array": audio.data[0].numpy(), "sampling_rate": 1000}, {"bytes": data}]
    assert places(batch_of(values, M.CenterAudioCrop(0.002))).tolist() == [[2, 3]] * 3


def test_webdataset_members(tmp_path):
    samples = [{"__key__": f"{n}", "flac": ramp(n, 500 * n, channels=n)} for n in (1, 2)]
    sn.write_webdataset(str(tmp_path / "s-%d.tar"), samples)
    shards = sn.read_webdataset(str(tmp_path / "*.tar")).batch(2)
    batch = next(shards.fields(flac=[M.DecodeAudio(2000, 1), M.PadAudio()]))
    assert batch["flac"].shape == (2, 1, 4) and batch["flac_lengths"].tolist() == [4, 4]


@pytest.mark.parametrize(
    ("values", "steps", "message"),
    [
        ([ramp(4), ramp(4, 2000)], [M.PadAudio()], "1000 and 2000 Hz; add Resample"),
        ([ramp(4), ramp(4, channels=2)], [M.PadAudio()], "1 and 2 channels"),
        ([ramp(4), ramp(5)], [M.DecodeAudio()], "4 and 5 samples; add a crop or PadAudio"),
        ([ramp(4)], [M.DecodeAudio(1000, 1), M.RandomAudioCrop(1)], r"add PadAudio\(1\)"),
        ([ramp(4)], [M.PadAudio(0.003)], "more than PadAudio's"),
        ([ramp(4)], [M.PadAudio(), V.PerSample(abs)], "must be the last per-sample step"),
        ([ramp(4)], [M.PadAudio(lengths="audio")], "already has one"),
        ([ramp(4)], [M.PadAudio(), M.Resample(8000)], "cannot follow PadAudio"),
        ([ramp(4)], [M.DecodeAudio(), V.Resize(4)], "not an audio operation"),
        ([ramp(4)], [V.PerSample(abs), M.PadAudio()], "needs to know the sample rate"),
        ([torch.zeros(4)], [M.PadAudio()], "bare samples have no rate"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mistakes_are_explained(values, steps, message):
    with pytest.raises((ValueError, TypeError, KeyError), match=message):
        batch_of(values, *steps)


def test_the_speech_example_learns(tmp_path, capsys):
    (folder := tmp_path / "1" / "2").mkdir(parents=True)
    for n in range(6):
        soundfile.write(folder / f"1-2-{n}.flac", sound(0.3 + n / 10, channels=1).T, RATE)
    (folder / "1-2.trans.txt").write_text("".join(f"1-2-{n} HI\n" for n in range(6)))
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "speech_batches.py"))
    example["main"]([str(tmp_path), "--epochs=3", "--batch-seconds=2", "--width=16", "--workers=2"])
    lines = capsys.readouterr().out.splitlines()
    losses = [float(line.split("loss ")[1].split(",")[0]) for line in lines]
    assert len(losses) == 3 and losses[-1] < losses[0]
    assert all("6 utterances" in line for line in lines)
