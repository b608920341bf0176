"""`list_files` and `image_folder` over a URL."""

import pytest
import torch
from PIL import Image
from servers import serve

import spdl_nodes as sn
from spdl_nodes import vision as V


def test_a_remote_folder_gives_what_its_local_copy_gives(tmp_path):
    names = [
        "a/2.jpg",
        "a/z.png",
        "a/b/1.jpg",
        "a b/é#.jpg",
        "a/._2.jpg",
        "__MACOSX/3.jpg",
        "0.jpg",
    ]
    for number, name in enumerate(names):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("RGB", (4, 4), (30 * number, 0, 0)).save(tmp_path / name)
    with serve(tmp_path) as server:
        here, there = sn.image_folder(tmp_path), sn.image_folder(server.url)
        assert there.classes == here.classes == ["a", "a b"]
        assert server.gets("a/z.png") == []
        for steps in ([], [V.Resize((2, 2))]):
            ours, wanted = (list(node.batch(3).fields(image=steps)) for node in (there, here))
            torch.testing.assert_close(ours, wanted, rtol=0, atol=0)
        assert len(server.gets("a/z.png")) == 2
        contents = [[f.read() for f in sn.list_files(r, "*.jpg")] for r in (server.url, tmp_path)]
        assert (contents[0], len(contents[0])) == (contents[1], 4)
        with pytest.raises(FileNotFoundError, match="no file under") as caught:
            sn.list_files(f"{server.url}?token=secret", "*.wav")
        assert "secret" not in str(caught.value)
