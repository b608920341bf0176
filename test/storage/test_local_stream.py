import io
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from spdl_nodes.storage.stream import LocalStream


def test_a_read_under_way_takes_nothing_from_the_next_file_opened(tmp_path, monkeypatch):
    has_begun, may_go_on = threading.Event(), threading.Event()

    class Preempted(io.FileIO):
        """Pauses where a thread has given up the GIL, but has not yet made its system call."""

        def readinto(self, buffer):
            descriptor = self.fileno()
            has_begun.set()
            may_go_on.wait(20)
            return os.readv(descriptor, [buffer])

    (tmp_path / "old").write_bytes(b"old")
    (tmp_path / "new").write_bytes(b"new")
    with monkeypatch.context() as patch:
        patch.setattr(io, "FileIO", Preempted)
        stream = LocalStream(str(tmp_path / "old"), 0, None)
    with ThreadPoolExecutor(1) as thread:
        reading = thread.submit(stream.read, 3)
        assert has_begun.wait(20)
        stream.close()
        with open(tmp_path / "new", "rb") as new:
            may_go_on.set()
            assert (reading.result(), new.read()) == (b"old", b"new")
    with pytest.raises(ValueError, match="closed file"):
        stream.fileno()
