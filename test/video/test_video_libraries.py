"""Which libavcodec native code calls, and that the choice changes no frame."""

import ctypes
import shutil
import subprocess
import sys

import pytest
import torch
from numbered_videos import COUNT, video

from spdl_nodes import media
from spdl_nodes.io import _native_image
from spdl_nodes.media import _canvas, _libav


@pytest.fixture
def release(tmp_path):
    """Make a library that has nothing but version numbers."""
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler")

    def make(codec, util, micro=100):
        path = tmp_path / f"{codec}_{util}_{micro}.so"
        source = f"int avcodec_version(void) {{ return {codec << 16 | micro}; }}"
        source += f"int avutil_version(void) {{ return {util << 16 | micro}; }}"
        command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", path]
        subprocess.run(command, input=source, text=True, check=True)
        return ctypes.CDLL(path)._handle

    return make


def test_the_newest_known_release_is_chosen(release, monkeypatch):
    unknown = [release(57, 55), release(63, 61), release(62, 59), release(58, 56, micro=0)]
    oldest, newest = release(58, 56), release(62, 60)
    for present, chosen in (([], None), ([oldest], oldest), ([oldest, newest], newest)):
        monkeypatch.setattr(_libav, "libraries", (unknown + present).copy)
        assert _libav.newest_library.__wrapped__() == chosen


def test_a_library_that_lacks_functions_is_left_for_torchcodec(release, monkeypatch):
    expected = media.load_video(video("b_frames.mp4"), [9, 33]).data
    handle = release(62, 60)
    monkeypatch.setattr(_canvas, "newest_library", lambda: handle)
    assert torch.equal(media.load_video(video("b_frames.mp4"), [9, 33]).data, expected)


def test_pyav_is_optional(monkeypatch):
    torchcodecs = _libav.libraries()[:1]
    monkeypatch.setitem(sys.modules, "av", None)
    assert _libav.libraries() == torchcodecs


@pytest.mark.parametrize("name", ["open_gop.mp4", "refresh.mp4", "open_gop_hevc.mp4"])
def test_every_library_gives_the_frames_of_torchcodecs_decoder(name, monkeypatch):
    monkeypatch.setattr(_canvas, "newest_library", lambda: None)
    expected = media.load_video(video(name)).data
    for handle in filter(_native_image.libav_version, _libav.libraries()):
        monkeypatch.setattr(_canvas, "newest_library", lambda handle=handle: handle)
        for index in range(COUNT):
            assert torch.equal(media.load_video(video(name), [index]).data[0], expected[index])
