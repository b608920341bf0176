"""The harness, on a toy job whose loaders misbehave in each way that it must report."""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from benchmarks import report, turns
from benchmarks.isolate import run_isolated
from benchmarks.job import Job

ROOT = Path(__file__).parents[2]
TOY_JOB = """
import os, signal, subprocess, sys
from benchmarks.job import Job

def write_numbers(folder):
    (folder / "numbers").write_text("0 1 2 3 4 5 6 7")

def copy_numbers(data, folder):
    (folder / "numbers").write_text((data / "numbers").read_text())

job = Job("pairs", items=8, expected="list of 2", make_data=write_numbers,
          describe=lambda batch: f"{type(batch).__name__} of {len(batch)}")

def pairs(data, workers):
    numbers = (data / "numbers").read_text().split()
    return lambda: (numbers[start : start + 2] for start in range(0, 8, 2))

job.loader("spdl_nodes")(pairs)
job.loader("peer", convert=copy_numbers)(pairs)
job.loader("absent", imports=["no_such_package.loader"])(pairs)
job.loader("short")(lambda data, workers: lambda: [[0, 1]] * 3)
job.loader("tuples")(lambda data, workers: lambda: [(0, 1)] * 4)
job.loader("killed")(lambda data, workers: os.kill(os.getpid(), signal.SIGKILL))

@job.loader("heavy")
def heavy(data, workers):
    hold = "held = b'x' * 200 * 2**20; print(flush=True); import time; time.sleep(100)"
    # Our own workers have sessions of their own.
    options = {"stdout": subprocess.PIPE, "start_new_session": workers == 2}
    child = subprocess.Popen([sys.executable, "-c", hold], **options)
    child.stdout.readline()
    (data / "child").write_text(str(child.pid))
    return pairs(data, workers)
"""
FEW_IMAGES = """
from benchmarks import photos

photos.COUNT = 256
from benchmarks.jobs.images import job
"""


def write_toy_job(folder):
    (folder / "toy").mkdir(exist_ok=True)
    (folder / "toy" / "pairs.py").write_text(TOY_JOB)


def run_harness(folder, *arguments):
    write_toy_job(folder)
    return subprocess.run(
        [sys.executable, "-m", "benchmarks", *arguments],
        cwd=ROOT,
        env={**os.environ, "PYTHONPATH": str(folder), "XDG_CACHE_HOME": str(folder)},
        capture_output=True,
        text=True,
        timeout=100,
    )


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("harness")
    options = ["--workers", "1", "2", "--rounds", "2", "--seconds", "0.01"]
    process = run_harness(folder, "toy.pairs", *options, "--json", folder / "out.json")
    return process, json.loads((folder / "out.json").read_text())["jobs"]["toy.pairs"], folder


def test_each_sound_loader_has_a_row_for_each_worker_count(toy):
    process, result, _ = toy
    rows = {(row["loader"], row["workers"]): row for row in result["rows"]}
    assert set(rows) == {(name, n) for name in ("spdl_nodes", "peer", "heavy") for n in (1, 2)}
    assert all(len(row["runs"]) == 2 for row in rows.values())
    assert process.stdout.count("| spdl_nodes ") == 2


def test_rounds_are_interleaved(toy):
    runs = [line for line in toy[0].stderr.splitlines() if line.startswith("round ")]
    order = [line.rpartition(", ")[2].partition(":")[0] for line in runs]
    assert order == ["spdl_nodes", "peer", "heavy"] * 4


def test_ratios_are_against_the_best_peers(toy):
    _, result, _ = toy
    assert [ratio["workers"] for ratio in result["ratios"]] == [1, 2]
    ratio = result["ratios"][1]
    speeds = {row["loader"]: row["items_per_s"] for row in result["rows"] if row["workers"] == 2}
    assert ratio["speed_ratio"] == speeds["spdl_nodes"] / max(speeds["peer"], speeds["heavy"])
    assert ratio["leanest_peer"] == "peer"


def test_absent_loaders_are_skipped_and_wrong_work_and_crashes_fail(toy):
    process, result, _ = toy
    assert result["skipped"] == {"absent": "no_such_package not installed"}
    assert set(result["failed"]) == {"short", "tuples", "killed"}
    assert "an epoch had 6 items, not 8" in result["failed"]["short"]
    assert "a batch was tuple of 2, not list of 2" in result["failed"]["tuples"]
    assert "SIGKILL" in result["failed"]["killed"]
    assert process.returncode == 1


def test_child_processes_are_weighed_and_do_not_outlive_the_run(toy):
    _, result, folder = toy
    memory = {row["loader"]: row["memory_mib"] for row in result["rows"]}
    assert 190 < memory["heavy"] - memory["peer"] < 250
    pid = int(next(folder.rglob("child")).read_text())
    assert not psutil.pid_exists(pid)


@pytest.mark.parametrize("workers", [1, 2], ids=["in its group", "in a session of their own"])
def test_a_run_returns_only_once_its_children_are_gone(workers, tmp_path, monkeypatch):
    write_toy_job(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), str(ROOT)]))
    task = {"job": "toy.pairs", "loader": "heavy"}
    data = run_isolated("prepare", **task, cache=str(tmp_path))
    run_isolated("measure", **task, data=data, workers=workers, seconds=0)
    assert not psutil.pid_exists(int(Path(data, "child").read_text()))


def test_the_harness_shares_no_library_with_the_loaders_that_it_weighs():
    code = "import sys, benchmarks.__main__; print({'numpy', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "set()\n"


def test_an_unknown_loader_is_an_error_that_lists_the_known_ones(tmp_path):
    process = run_harness(tmp_path, "images", "--loaders", "dally")
    assert process.returncode == 2
    assert "no loader is named 'dally'" in process.stderr
    assert "dali-cpu" in process.stderr


def test_the_image_job_runs_on_spdl_nodes_and_a_peer(tmp_path):
    options = ["--workers", "2", "--rounds", "1", "--seconds", "0"]
    loaders = ["spdl_nodes", "dataloader-torchcodec"]
    (tmp_path / "toy").mkdir()
    (tmp_path / "toy" / "few_images.py").write_text(FEW_IMAGES)
    process = run_harness(tmp_path, "toy.few_images", *options, "--loaders", *loaders)
    assert process.returncode == 0, process.stdout + process.stderr
    assert "the speed of the fastest peer (dataloader-torchcodec)" in process.stdout
    sizes = [path.stat().st_size for path in tmp_path.rglob("*.jpg")]
    assert len(sizes) == 256
    assert 80_000 < sum(sizes) / len(sizes) < 100_000


def test_only_peers_outside_the_finalists_are_left_behind():
    speeds = {"spdl_nodes": 1, "slow": 2, "quick": 9, "middling": 5}
    others = dict.fromkeys(report.FIGURES, 1)
    runs = {(name, 2): [others | {"items_per_s": speed}] for name, speed in speeds.items()}
    assert report.slower_peers(runs, 2, finalists=1) == ["middling", "slow"]
    assert report.slower_peers(runs, 2, finalists=None) == []
    assert report.slower_peers(runs, 1, finalists=1) == []


def test_turns_give_each_loader_its_own_settings_and_divide_the_right_way(monkeypatch, tmp_path):
    clock, job = [0.0], Job("steps", items=2, expected="", describe=str)

    def costing(seconds, data, workers):
        os.environ["BATCH_SECONDS"] = str(seconds)

        def epoch():
            for batch in range(2):
                clock[0] += float(os.environ["BATCH_SECONDS"])
                yield batch

        return epoch

    job.loader("spdl_nodes")(partial(costing, 1 / 256))
    job.loader("peer")(partial(costing, 3 / 256))
    monkeypatch.setitem(sys.modules, "toy.steps", SimpleNamespace(job=job, __spec__=None))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(turns, "perf_counter", lambda: clock[0])
    for workers in (0, 2):
        assert turns.compare("toy.steps", turns.Contest(("peer",), workers, 3)) == {"peer": 3}
    assert "BATCH_SECONDS" not in os.environ
