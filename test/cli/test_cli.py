import os
import re
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import spdl_nodes as sn
from spdl_nodes.cli import main
from spdl_nodes.cli.demo import samples, speed, training
from spdl_nodes.io._extras import pillow_stands_in
from spdl_nodes.media._source import require_ffmpeg


def run_cli(folder, *arguments, hidden=()):
    """Run `python -m spdl_nodes` in `folder`, with the `hidden` modules failing to import."""
    program = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({list(hidden)}));"
        "runpy.run_module('spdl_nodes', run_name='__main__')"
    )
    return subprocess.run(
        [sys.executable, "-c", program, *arguments],
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=110,
    )


def write_photos(folder, count, suffix=".jpg"):
    folder.mkdir(parents=True, exist_ok=True)
    for index in range(count):
        pixels = np.random.default_rng(index).integers(0, 128, (40, 60, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"{index}{suffix}")


@pytest.fixture
def photos(tmp_path, monkeypatch):
    """The folder to give to a demo that is cut short and runs in this process."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(training, "STEPS", 3)
    monkeypatch.setattr(speed, "TIMED_SECONDS", 0.05)
    (tmp_path / "my photos").mkdir()
    return tmp_path / "my photos"


def test_the_demo_needs_neither_pillow_nor_torchvision(tmp_path):
    process = run_cli(tmp_path, "demo", hidden=["PIL", "torchvision"])
    assert process.returncode == 0, process.stderr
    first, last = re.search(r"loss went from (\S+) to (\S+)", process.stdout).groups()
    assert float(last) < 0.8 * float(first)
    assert "all 6 batches equal the uninterrupted run's" in process.stdout
    assert re.search(r"spdl_nodes +[\d,]+ images/s", process.stdout)
    assert "pip install torchvision" in process.stdout
    assert os.listdir(tmp_path) == ["spdl_nodes_demo.png"]
    with Image.open(tmp_path / "spdl_nodes_demo.png") as picture:
        assert picture.size == (8 * 224, 4 * 224)
        assert np.asarray(picture).std() > 20


def test_the_demo_names_damaged_files_and_compares_with_torch(photos, capsys):
    write_photos(photos / "cats", 3)
    write_photos(photos / "dogs", 2, ".png")
    (photos / "cats" / "cut.jpg").write_bytes((photos / "cats" / "0.jpg").read_bytes()[:-300])
    assert main(["demo", str(photos)]) == 0
    output = capsys.readouterr().out
    assert "cut.jpg" in output
    assert "Using 5 of the 6 image(s) found, in 2 class(es)" in output
    assert re.search(r"torch DataLoader +[\d,]+ images/s", output)


@pytest.mark.parametrize("place", [".", "only class"])
def test_the_demo_runs_on_one_image_without_classes(photos, capsys, place):
    write_photos(photos / place, 1)
    (photos / "notes.txt").write_text("not an image")
    assert main(["demo", str(photos)]) == 0
    output = capsys.readouterr().out
    assert "Using 1 of the 1 image(s)" in output
    assert "an image from its negative" in output


def test_a_big_folder_is_cut_down(photos, monkeypatch):
    monkeypatch.setattr(samples, "MAX_IMAGES", 150)
    for label in range(12):
        write_photos(photos / f"{label:02}", 20)
    chosen, classes = samples.choose_samples(photos)
    assert {sample["label"] for sample in chosen} == set(range(classes)) == set(range(10))
    assert len({sample["image"] for sample in chosen}) == 150


@pytest.mark.parametrize(
    ("name", "problem"),
    [("absent", "does not exist"), ("bad/0.jpg", "is not a folder")]
    + [(name, "holds no image that can be decoded") for name in ("empty", "bad")],
)
def test_an_unusable_folder_is_one_clear_message(photos, capsys, name, problem):
    (photos / "empty").mkdir()
    (photos / "bad").mkdir()
    (photos / "bad" / "0.jpg").write_text("not an image")
    assert main(["demo", str(photos / name)]) == 1
    assert capsys.readouterr().err.startswith(f"spdl-nodes: {photos / name} {problem}.")


def test_the_demo_notices_a_wrong_resume(photos, capsys, monkeypatch):
    write_photos(photos, 2)
    monkeypatch.setattr(sn.Node, "load_state_dict", lambda node, state: None)
    assert main(["demo", str(photos)]) == 1
    assert "after the resume differs" in capsys.readouterr().err


def test_doctor_reports_the_active_paths(capsys):
    from spdl_nodes.io._image import native_info

    assert main(["doctor"]) == 0
    output = capsys.readouterr().out
    assert f"native code  {native_info()['simd']} resize" in output
    assert all(part in output for part in ("torchcodec", "JPEG", "FFmpeg", "CUDA"))


def test_doctor_says_how_to_get_libjpeg_and_ffmpeg(capsys, monkeypatch):
    monkeypatch.setattr("spdl_nodes.io._native_image.LIBJPEG_VERSION", None)
    monkeypatch.setattr("torchcodec.ffmpeg_major_version", None)
    assert main(["doctor"]) == 0
    output = capsys.readouterr().out
    assert re.search(r"off +JPEG .*\n +Fix: .*jpeg", output)
    assert re.search(r"off +FFmpeg .*\n +Fix: .*ffmpeg", output)


def test_doctor_works_without_torch_and_the_native_module(tmp_path):
    hidden = ["torch", "spdl_nodes.io._native_image"]
    process = run_cli(tmp_path, "doctor", hidden=hidden)
    assert (process.returncode, process.stderr) == (1, "")
    assert re.search(r"broken +torch .*\n +Fix: pip install", process.stdout)
    assert re.search(r"broken +native code .*\n +Fix: to build", process.stdout)
    assert re.search(r"ok +numpy", process.stdout)
    assert "spdl-nodes doctor" in run_cli(tmp_path, "demo", hidden=hidden).stderr


def test_a_torchcodec_for_cuda_beside_a_cpu_only_torch(photos, capsys, monkeypatch, request):
    def import_module(name):
        if name == "torchcodec":
            raise OSError("Could not load this library")
        return sys.modules.get(name) or __import__(name)

    write_photos(photos, 2)
    monkeypatch.setattr("spdl_nodes.io._extras.import_module", import_module)
    monkeypatch.setattr("torch.version.cuda", None)
    for finding in (pillow_stands_in, require_ffmpeg):  # They remember whether it loaded.
        finding.cache_clear()
        request.addfinalizer(finding.cache_clear)
    assert main(["demo", str(photos)]) == 0
    assert "No comparison with torch's DataLoader" in capsys.readouterr().out
    assert main(["doctor"]) == 1
    assert re.search(r"broken +torchcodec .*CPU-only.*\n +Fix: .*/whl/cpu", capsys.readouterr().out)
    with pytest.raises(ImportError, match="install its CPU build"):
        sn.media.save_video(photos / "a.mp4", np.zeros((1, 3, 16, 16), np.uint8), 1)
