"""The optional CUDA module: its build, `doctor`'s report, and `make gpu-check`'s verdict."""

import importlib.util
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from spdl_nodes.cli import main
from spdl_nodes.io._gpu import cuda_module

ROOT = Path(__file__).parents[2]
MODULE = importlib.util.find_spec("spdl_nodes.io._native_cuda")
needs_module = pytest.mark.skipif(MODULE is None, reason="built without nvcc")


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Run setup.py for the CUDA module alone, with an nvcc that is a shell script."""
    shutil.copytree(ROOT / "csrc/cuda", tmp_path / "csrc/cuda")
    (tmp_path / "spdl_nodes/io").mkdir(parents=True)
    (nvcc := tmp_path / "bin/nvcc").parent.mkdir()
    monkeypatch.chdir(tmp_path)

    def run(script, **variables):
        from setuptools import Distribution

        nvcc.write_text(f"#!/bin/sh\n{script}\n")
        nvcc.chmod(0o755)
        defaults = {"SPDL_NODES_WERROR": "0", "SPDL_NODES_CUDA": "1", "SPDL_NODES_LIBJPEG": "0"}
        for name, value in (defaults | {"CUDA_HOME": str(tmp_path)} | variables).items():
            monkeypatch.setenv(name, value)
        setup = runpy.run_path(str(ROOT / "setup.py"))
        modules = [each for each in setup["all_extensions"]() if each.name == setup["CUDA_MODULE"]]
        command = setup["Build"](Distribution({"ext_modules": modules}))
        command.inplace = True
        command.ensure_finalized()
        command.run()
        return list(tmp_path.glob("spdl_nodes/io/_native_cuda*"))

    return run


@pytest.mark.skipif(sys.platform != "linux", reason="CUDA is built on Linux only")
def test_an_nvcc_that_fails_stops_only_a_strict_build(build):
    works = 'for last; do :; done; echo > "$last"'
    assert len(build(works)) == 1
    assert build("exit 1") == []  # The earlier module must not pass for this build's.
    assert build(works, SPDL_NODES_CUDA="0", SPDL_NODES_WERROR="1") == []
    with pytest.raises(Exception, match="cannot build the CUDA kernel"):
        build("exit 1", SPDL_NODES_WERROR="1")


@needs_module
def test_the_module_needs_neither_torch_nor_a_cuda_library():
    needed = subprocess.run(["ldd", MODULE.origin], capture_output=True, text=True, check=True)
    libraries = re.findall(r"^\s*(\S+) =>", needed.stdout, re.MULTILINE)
    assert libraries and not [name for name in libraries if re.search("torch|c10|cuda", name)]


@needs_module
@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a driver")
def test_without_a_driver_a_launch_is_an_error():
    with pytest.raises(RuntimeError, match="the NV12 kernel did not start: "):
        cuda_module().convert(
            (0, 0, 0, 2, 8, 2), (0, 0, 2, 2), 0, (0, 0, 0, 0), (1, 2, 2), 0, 0, 0, 0
        )


def test_without_the_module_the_error_and_the_doctor_name_nvcc(monkeypatch, capsys):
    for name in "spdl_nodes.io._native_cuda", "PyNvVideoCodec":
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.setattr("spdl_nodes.cli.doctor.EXTRAS", {"odd": (["no-such-package"], "a test")})
    with pytest.raises(RuntimeError, match="Put nvcc"):
        cuda_module()
    assert main(["doctor"]) == 0
    output = capsys.readouterr().out
    assert re.search(r"off +CUDA kernel .*\n +Fix: put nvcc", output)
    assert re.search(r"off +NVDEC .*\n +Fix: .*\[nvdec\]", output)
    assert re.search(r"off +\[odd\] +no no-such-package.*\n +Fix: .*\[odd\]", output)


@pytest.mark.parametrize(
    ("cases", "problems"),
    [
        ("<testcase/><testcase><system-out/></testcase>", []),
        ("", ["tests: none ran"]),
        ("<testcase/><testcase><skipped message='a'/></testcase>", ["tests: 1 of 2 skipped (a)"]),
        ("<testcase><error/></testcase><testcase><failure/></testcase>", ["tests: 2 of 2 failed"]),
    ],
    ids=["passed", "empty", "skipped", "failed"],
)
def test_gpu_check_takes_a_skip_for_a_failure(tmp_path, cases, problems):
    (report := tmp_path / "tests.xml").write_text(f"<testsuite>{cases}</testsuite>")
    script = runpy.run_path(str(ROOT / "scripts/gpu_check.py"))
    assert script["test_problems"](report) == problems


def test_the_benchmarks_run_on_the_cpu(capsys):
    pytest.importorskip("av")
    from benchmarks import gpu

    assert gpu.main(["--device", "cpu", "--quick"]) == 0
    assert len(re.findall(r"^  spdl_nodes +[\d,.]+$", capsys.readouterr().out, re.MULTILINE)) == 7
