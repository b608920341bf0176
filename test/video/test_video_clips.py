"""Clips as field operations, `video_folder` and the example."""

import re
import runpy
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
from numbered_videos import COUNT, numbers, video

import spdl_nodes as sn
from spdl_nodes import media
from spdl_nodes import vision as V


def batch_of(steps, name="b_frames.mp4", count=2, **options):
    samples = sn.source([{"video": sn.File(video(name))}] * count)
    with samples.batch(count).fields(video=steps, **options) as node:
        return next(node)["video"]


@pytest.fixture(scope="module")
def classes(tmp_path_factory):
    root = tmp_path_factory.mktemp("videos")
    for split in ("train", "val"):
        for label, name in [("dive", "b_frames.mp4"), ("dive", "vp9.webm"), ("run", "mjpeg.avi")]:
            (root / split / label).mkdir(parents=True, exist_ok=True)
            shutil.copy(video(name), root / split / label / name.upper())
        (root / split / "run" / "notes.txt").touch()
    return root


def test_a_random_clip_starts_anywhere_that_it_fits():
    clips = batch_of([media.RandomClip(4, stride=12)], count=24)
    assert clips.shape == (24, 4, 3, 48, 64) and clips.dtype == torch.uint8
    assert {tuple(clip) for clip in numbers(clips)} == {
        (n, n + 12, n + 24, n + 36) for n in range(4)
    }


def test_clips_follow_from_the_seed_alone():
    steps = [media.RandomClip(3, 2), V.RandomResizedCrop(16), V.RandomHorizontalFlip()]
    inline = batch_of(steps, count=4)
    assert torch.equal(inline, batch_of(steps, count=4, workers=2))
    assert not torch.equal(inline, batch_of(steps, count=4, seed=1))


@pytest.mark.parametrize(
    ("clip", "name", "expected"),
    [
        (media.CenterClip(4, 3), "b_frames.mp4", [15, 18, 21, 24]),
        (media.CenterClip(4, 15), "b_frames.avi", [0, 15, 30, 39]),
        (media.CenterClip(3, fps=5), "late.mkv", [14, 19, 24]),
        (media.UniformClip(4), "open_gop.ts", [5, 15, 25, 35]),
        (media.UniformClip(2 * COUNT), "vp9.webm", [n // 2 for n in range(2 * COUNT)]),
        (media.UniformClip(2), "uneven.mp4", [11, 27]),
    ],
)
def test_clips_that_draw_nothing(clip, name, expected):
    assert numbers(batch_of([clip], name, count=1)[0]) == expected


@pytest.mark.parametrize(
    "steps",
    [
        [V.RandomResizedCrop(20), V.RandomHorizontalFlip(), V.RandomVerticalFlip()],
        [V.RandomHorizontalFlip(), V.RandomCrop((31, 45)), V.Resize(21), V.RandomCrop(17)],
        [V.Resize(30, interpolation="bicubic"), V.Pad(3), V.RandomRotation(30)],
        [V.Resize(19, interpolation="nearest"), V.Grayscale()],
    ],
    ids=range(4),
)
def test_each_frame_gets_what_an_image_would_with_the_same_draws(steps):
    clips = batch_of([media.CenterClip(2, 9), *steps], count=6)
    for place, frame in enumerate(media.load_video(video("b_frames.mp4"), [15, 24]).data):
        images = next(sn.source([{"video": frame}] * 6).batch(6).fields(video=steps))["video"]
        assert (clips[:, place].int() - images).abs().max() <= 4


def test_normalised_views_and_steps_on_each_clip():
    plain = batch_of([media.CenterClip(3)])
    normalised = batch_of([media.CenterClip(3), V.CenterCrop(48), V.Normalize([0.5] * 3, [2] * 3)])
    torch.testing.assert_close(normalised, (plain[..., 8:56] / 255 - 0.5) / 2)
    backwards = V.PerSample(lambda clip: clip.flip(0))
    cropped, flipped = batch_of(
        [media.CenterClip(3), backwards, V.Views([V.CenterCrop(48)], [V.RandomHorizontalFlip(1)])]
    )
    assert torch.equal(cropped, plain.flip(1)[..., 8:56])
    assert torch.equal(flipped, plain.flip(1, 4))


def test_webdataset_members_and_a_bad_one_skipped(tmp_path):
    (tmp_path / "1.mp4").write_bytes(video("b_frames.mp4").read_bytes()[:2000])
    with tarfile.open(tmp_path / "shard.tar", "w") as tar:
        for n, path in enumerate([video("b_frames.mp4"), tmp_path / "1.mp4", video("late.mp4")]):
            tar.add(path, f"{n}.mp4")
    node = sn.read_webdataset(tmp_path / "shard.tar", indexed=False).batch(3)
    node = node.fields(mp4=[media.CenterClip(2, 9), V.Resize((24, 32))], on_error="skip")
    (batch,) = node
    assert batch["__key__"] == ["0", "2"] and numbers(batch["mp4"]) == [[15, 24]] * 2
    assert len(node.failures()) == 1


def test_video_folder(classes):
    folder = sn.video_folder(classes / "train")
    assert folder.classes == ["dive", "run"]
    assert [(Path(each["video"]).suffix, each["label"]) for each in folder] == [
        *((".MP4", 0), (".WEBM", 0), (".AVI", 1))
    ]
    with pytest.raises(FileNotFoundError, match="no videos"):
        sn.video_folder(classes / "train" / "run")


def test_mistakes_show_when_the_graph_is_built():
    for arguments, options in [((0,), {}), ((4, 0), {}), ((4, 2), {"fps": 5}), ((4,), {"fps": 0})]:
        with pytest.raises(ValueError, match=r"num_frames|stride|fps"):
            media.RandomClip(*arguments, **options)
    with pytest.raises(ValueError, match="first"):
        sn.source([]).batch(1).fields(video=[V.Resize(8), media.RandomClip(2)])


def test_the_example_trains_and_validates(classes, capsys, monkeypatch):
    import torchvision.models.video as models

    # R3D-18 itself, with thinner layers.
    layer = models.resnet.VideoResNet._make_layer
    monkeypatch.setattr(
        models.resnet.VideoResNet,
        "_make_layer",
        lambda net, block, conv, planes, *rest, **options: layer(
            net, block, conv, 512 if planes == 512 else 8, 1, **options
        ),
    )
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "video_classifier.py"))
    example["main"]([str(classes), "--epochs=1", "--batch-size=2", "--frames=4", "--size=16"])
    assert re.search(r"epoch 1: loss \d+\.\d", capsys.readouterr().out)
