"""Python may exit while a daemon thread is in one of our native calls."""

import subprocess
import sys
import wave

import pytest

from spdl_nodes.io import _native_formats, _native_image, _native_ranges

# The module is loaded alone, as the package would take longer to import than the test to run.
SCRIPT = """
import _thread, importlib.util, sys, time

name, library, call, path = sys.argv[1:]
spec = importlib.util.spec_from_file_location(name, library)
spec.loader.exec_module(native := importlib.util.module_from_spec(spec))
with open(path, "rb") as file:
    data = memoryview(file.read())


class Lingers:
    def __del__(self, sleep=time.sleep):
        sleep(0.05)  # The thread asks for the GIL meanwhile, and Python ends it.


sys.lingers = Lingers()
sys.setswitchinterval(10)  # Now only the call gives up the GIL.
eval(call)
_thread.start_new_thread(exec, (f"while True: {call}", dict(native=native, path=path, data=data)))
time.sleep(0.02)
"""


@pytest.mark.parametrize(
    ("module", "call"),
    [
        (_native_ranges, "native.read_ranges([(path, [(0, 200)] * 1000)])"),
        (_native_image, "native.open_jpeg(path, 100)"),
        (_native_formats, "native.wav_samples(data, False, 0, 100_000)"),
    ],
    ids=["ranges", "image", "formats"],
)
def test_the_thread_frees_nothing_without_the_gil(tmp_path, module, call):
    with wave.open(path := str(tmp_path / "a.wav"), "wb") as file:
        file.setparams((1, 3, 8000, 0, "NONE", ""))
        file.writeframes(bytes(300_000))
    # The allocators of -X dev abort if they are called without the GIL.
    python = [sys.executable, "-S", "-X", "dev", "-c", SCRIPT]
    done = subprocess.run(
        [*python, module.__name__, module.__file__, call, path], capture_output=True, timeout=60
    )
    assert (done.returncode, done.stderr) == (0, b"")
