"""Most tests here run twice: on a stand-in, and under the mark `gpu` on a real one."""

import sys

import pytest
import torch
from fake_gpu import FakeGpu

from spdl_nodes.io import _gpu
from spdl_nodes.media import _nvdec_sessions


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs an NVIDIA GPU, and is skipped without one")


def pytest_itemcollected(item):
    if hasattr(item, "callspec") and item.callspec.params.get("gpu") == "real":
        item.add_marker("gpu")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


class RealGpu(_gpu.Gpu):
    def new_stream(self):
        return torch.cuda.Stream()

    def slow_clone(self, tensor):
        torch.cuda._sleep(20_000_000)  # Cycles: about 10 ms.
        return tensor.clone()

    def synchronize(self):
        torch.cuda.synchronize()


@pytest.fixture
def fake_gpu(monkeypatch):
    fake = FakeGpu()
    monkeypatch.setattr(_gpu, "Gpu", lambda device, needed_by: fake)
    return fake


@pytest.fixture(params=["stand-in", "real"])
def gpu(request):
    if request.param == "real":
        return RealGpu(torch.device("cuda"), "the test")
    return request.getfixturevalue("fake_gpu")


@pytest.fixture
def made(gpu, monkeypatch):
    """Install the library, and return the arguments of each decoder that it has made."""
    if isinstance(gpu, FakeGpu):
        from fake_nvdec import FakeNvdec

        monkeypatch.setitem(sys.modules, "PyNvVideoCodec", FakeNvdec(gpu))
    try:
        library = _nvdec_sessions.library()
    except (ImportError, RuntimeError):
        pytest.skip("needs PyNvVideoCodec and the driver's video libraries")
    calls, create = [], library.CreateDecoder
    monkeypatch.setattr(library, "CreateDecoder", lambda **kw: calls.append(kw) or create(**kw))
    monkeypatch.setattr(_nvdec_sessions, "_idle", _nvdec_sessions._Idle())
    return calls
