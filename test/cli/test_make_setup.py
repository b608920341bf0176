"""`make demo` on a mock machine: the real Makefile and scripts, with stand-ins for pip and apt."""

import json
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FAKE_PIP = """
import pathlib, sys
if sys.argv[1] == "install":
    with open("pip.log", "a") as log:
        print("build" if "--editable" in sys.argv else "requirements", file=log)
    sys.exit(pathlib.Path("pip-fails").exists())
"""

pytestmark = pytest.mark.skipif(shutil.which("make") is None, reason="needs make")


class Machine:
    def __init__(self, folder):
        self.bin, self.project = folder / "bin", folder / "my project"
        self.bin.mkdir()
        for tool in "bash", "make", "dirname", "env", "cat", "uname", "cp":
            (self.bin / tool).symlink_to(shutil.which(tool))
        self.add_tool("c++", "cat >/dev/null")
        self.add_tool("ffmpeg", "")
        shutil.copytree(ROOT / "scripts", self.project / "scripts")
        for name in "Makefile", "pyproject.toml", "setup.py":
            shutil.copy(ROOT / name, self.project)
        self.write("csrc/a.cpp", "")
        self.write("pip.py", FAKE_PIP)
        self.write("spdl_nodes/__main__.py", "import json, sys; print(json.dumps(sys.argv[1:]))")
        venv.create(self.project / ".venv", symlinks=True)

    def add_tool(self, name, script):
        (self.bin / name).write_text(f"#!/bin/sh\n{script}\n")
        (self.bin / name).chmod(0o755)

    def write(self, name, text):
        (self.project / name).parent.mkdir(exist_ok=True)
        (self.project / name).write_text(text)

    def make_demo(self, *variables):
        """Return the process and the steps that pip was asked for."""
        self.write("pip.log", "")
        process = subprocess.run(
            ["make", "demo", *variables],
            cwd=self.project,
            env={"PATH": str(self.bin)},
            capture_output=True,
            text=True,
            timeout=60,
        )
        return process, (self.project / "pip.log").read_text().split()


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def test_only_the_steps_whose_inputs_changed_run_again(machine):
    assert machine.make_demo()[1] == ["requirements", "build"]
    assert machine.make_demo()[1] == []
    machine.write("csrc/a.cpp", "int a;")
    assert machine.make_demo()[1] == ["build"]
    config = (machine.project / "pyproject.toml").read_text()
    machine.write("pyproject.toml", config.replace('"tqdm",', '"tqdm", "another",'))
    assert machine.make_demo()[1] == ["requirements", "build"]


def test_a_failed_set_up_is_run_again_without_its_half_installed_packages(machine):
    machine.write("pip-fails", "")
    process, _ = machine.make_demo()
    assert process.returncode != 0
    assert "pip failed" in process.stderr
    (machine.project / "pip-fails").unlink()
    half_installed = next(machine.project.glob(".venv/lib/*/site-packages")) / "torch-2.dist-info"
    half_installed.mkdir()
    assert machine.make_demo()[1] == ["requirements", "build"]
    assert not half_installed.exists()


@pytest.mark.parametrize("folder", ["my photos", "-x", "a'b\"c; $(info x) `id` $HOME #*"])
def test_folder_stays_text(machine, folder):
    process, _ = machine.make_demo(f"FOLDER={folder}")
    assert json.loads(process.stdout.splitlines()[-1]) == ["demo", "--", folder]


def test_root_installs_what_is_missing(machine):
    (machine.bin / "ffmpeg").unlink()
    machine.add_tool("id", "echo 0")
    machine.add_tool("apt-get", f'echo "$@" >apt.log; cp "{machine.bin}/id" "{machine.bin}/ffmpeg"')
    process, _ = machine.make_demo()
    assert process.returncode == 0
    assert "Installing: ffmpeg" in process.stderr
    assert "Going on without" not in process.stderr
    assert (machine.project / "apt.log").read_text().split()[-1] == "ffmpeg"


@pytest.mark.parametrize(
    ("manager", "command"),
    [
        ("apt-get", "apt-get install -y --no-install-recommends g++ libjpeg-dev"),
        ("dnf", "sudo dnf install -y --setopt=strict=0 gcc-c++ libjpeg-turbo-devel"),
        ("pacman", "sudo pacman -S --needed --noconfirm gcc libjpeg-turbo"),
    ],
)
def test_without_rights_the_command_is_printed_and_not_run(machine, manager, command):
    (machine.bin / "c++").unlink()
    machine.add_tool("id", "echo 1000")
    machine.add_tool("sudo", "exit 1")
    machine.add_tool(manager, "echo >ran")
    process, steps = machine.make_demo()
    assert process.returncode != 0
    assert command in process.stderr
    assert steps == []
    assert not (machine.project / "ran").exists()


def test_ffmpeg_is_optional(machine):
    (machine.bin / "ffmpeg").unlink()
    process, _ = machine.make_demo()
    assert process.returncode == 0
    assert "Going on without FFmpeg" in process.stderr


def test_python_names_the_interpreter(machine):
    assert machine.make_demo(f"PYTHON={sys.executable}")[0].returncode == 0
    process, _ = machine.make_demo("PYTHON=no-such-python")
    assert process.returncode != 0
    assert "PYTHON=no-such-python is not Python 3.11 or later" in process.stderr
