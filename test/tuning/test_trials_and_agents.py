"""The tuner's processes: trials, launchers and scripted agents."""

import json
import os
import runpy
import shlex
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from simulated import Model, Stage

import spdl_nodes as sn
from spdl_nodes.cli import main
from spdl_nodes.tuning import commands, trial
from spdl_nodes.tuning.digest import Digest
from spdl_nodes.tuning.records import Request, TuningError
from spdl_nodes.tuning.scratch import Scratch
from spdl_nodes.tuning.session import Options, tune
from spdl_nodes.tuning.trials import run_trial

PYTHON = [sys.executable, "-S", "-c"]
REQUEST = Request("job:graph", None, 0.001, [], 5, "values")
JOB = """
import os, time
import spdl_nodes as sn

DELAY, FACTOR = 0.02, 2

def work(x):
    time.sleep(DELAY)
    return x * FACTOR if x > 8 else x

def graph():
    assert os.environ["THROUGH"] == "the launcher; $HOME"
    return sn.source(range(12)).map(work)
"""
# Its first change is faster and wrong, its second faster and right. Then it has nothing to add.
AGENT = """
import os, subprocess, sys
prompt, code = sys.stdin.read(), open("job.py").read()
assert "Tuning guide" in prompt and prompt == open(sys.argv[1]).read()
new = "0.001, 2" if "rejected: the output changed" in prompt else "0.001, 3"
open("job.py", "w").write(code.replace("0.02, 2", new))
subprocess.run(["git", "commit", "--allow-empty", "-qam", "faster"], check=True)
subprocess.run(["git", "branch", "-f", "litter"], check=True)
"""
# It leaves a child in a session of its own, as torchrun does, and writes down both process ids.
SPAWNER = """
import os, subprocess, sys, time
child = subprocess.Popen(["sleep", "100"], start_new_session=True)
print(os.getpid(), child.pid, flush=True)
"""


def git(*arguments):
    identity = ["-c", "user.name=a", "-c", "user.email=a@localhost", "-c", "commit.gpgsign=false"]
    return subprocess.check_output(["git", *identity, *arguments], text=True)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A repository whose graph has an edit that is not committed."""
    (root := tmp_path / "project").mkdir()
    monkeypatch.chdir(root)
    git("init")
    (root / "job.py").write_text("raise NotImplementedError\n")
    (root / "link.py").symlink_to(root / "job.py")
    git("add", ".")
    git("commit", "-m", "Begin")
    git("branch", "other")
    (root / "job.py").write_text(JOB)
    return root


def reading_the_code(request, *rest):
    """A simulated trial, whose rate and output follow from the scratch tree's constants."""
    code = runpy.run_path(f"{request.scratch}/job.py")
    result = Model({"work": Stage(wait=code["DELAY"])}, noise=0.005)(request, *rest)
    return replace(result, digest=str(code["FACTOR"]))


def test_the_command_keeps_an_agents_good_change_and_not_its_bad_one(project, tmp_path, capsys):
    before, log = contents(project), tmp_path / "log"
    arguments = ["tune", "job:graph", "--seconds", "0.05", "--trials", "5", "--log", str(log)]
    arguments += ["--agent", shlex.join([*PYTHON, AGENT, "{prompt_file}"])]
    assert main([*arguments, "--launcher", "env 'THROUGH=the launcher; $HOME'"]) == 0
    printed = capsys.readouterr().out
    assert "change 1 -> rejected: the output changed" in printed
    assert contents(project) == before
    assert "map(work)" in (log / "report.html").read_text()
    git("apply", str(log / "changes.patch"))
    assert (project / "job.py").read_text() == JOB.replace("0.02, 2", "0.001, 2")


def test_a_resumed_run_does_not_ask_the_agent_again(project):
    options = Options("job:graph", project / "log", agent=[*PYTHON, AGENT, "{prompt_file}"])
    first = tune(replace(options, trials=8), reading_the_code)
    assert "+DELAY, FACTOR = 0.001, 2" in first.patch
    asked = {path: path.stat().st_mtime_ns for path in project.glob("log/agent/*/prompt.md")}
    assert len(asked) == 3
    second = tune(options, reading_the_code)
    assert second.patch == first.patch and second.settings
    assert asked == {path: path.stat().st_mtime_ns for path in asked}


@pytest.mark.parametrize(
    ("script", "said"),
    [
        ("open('link.py', 'a').write('DELAY = 0.04')", "slower"),
        ("open('job.py', 'a').write('DELAY = 0'); raise SystemExit(3)", "exited with status 3"),
        ("import time; time.sleep(100)", "was stopped"),
        ("import os; os.remove('.git'); os.system('git reset --hard')", "changed nothing"),
        ("import os; os.system('git init -q inner')", "gives no patch"),
    ],
    ids=["slower", "failing", "hanging", "wrecking", "nesting"],
)
def test_a_poor_agent_does_no_harm(script, said, project, capsys):
    before, log = contents(project), project / "log"
    patience = 0.2 if "sleep" in script else 60
    options = Options("job:graph", log, agent=[*PYTHON, script], rounds=1, agent_timeout=patience)
    assert not tune(replace(options, trials=5), reading_the_code).patch
    assert said in capsys.readouterr().out
    assert {p: data for p, data in contents(project).items() if log not in p.parents} == before
    assert not (log / "scratch").exists()


def test_git_in_the_scratch_tree_leaves_the_users_repository_alone(project, tmp_path):
    def inside(command):
        return subprocess.run(command, shell=True, cwd=scratch.tree, env=scratch.environment())

    git("stash")
    git("stash", "apply")
    (project / "new.py").write_text("staged")
    git("add", "new.py")
    for name in ("post-index-change", "reference-transaction", "monitor"):
        (hook := project / ".git/hooks" / name).write_text(f"#!/bin/sh\ntouch '{project}/ran'\n")
        hook.chmod(0o755)
    git("config", "core.fsmonitor", str(hook))
    before = contents(project)
    Scratch(tmp_path / "a scratch").__enter__()  # As a killed run leaves it.
    with Scratch(tmp_path / "a scratch") as scratch:
        assert str(scratch.tree) in git("-C", scratch.tree, "worktree", "list")
        assert git("-C", scratch.tree, "rev-parse", "HEAD^") == git("rev-parse", "HEAD")
        assert not inside("echo >> job.py && git stash && git stash pop").returncode
        assert inside("git stash pop || git push --force origin HEAD:other").returncode
        assert not inside("git switch -c other && git commit --amend -m x").returncode
        assert not inside("git branch -m mine && git config user.name agent").returncode
        assert not inside('touch "$(git rev-parse --git-dir)/index.lock"').returncode
        scratch.hold("")
        assert [(scratch.tree / n).read_text() for n in ("job.py", "new.py")] == [JOB, "staged"]
        assert not inside("mkdir __pycache__ && touch __pycache__/a").returncode
        assert scratch.patch() == ""
    assert contents(project) == before
    git("fsck")


def test_a_repository_without_a_commit_will_do(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    git("init")
    (tmp_path / "job.py").write_text(JOB)
    with Scratch(tmp_path / "log" / "scratch") as scratch:
        assert (scratch.tree / "job.py").read_text() == JOB
    assert git("for-each-ref") == ""


def test_a_shallow_and_partial_clone_will_do(project, tmp_path, monkeypatch):
    git("config", "uploadpack.allowFilter", "true")
    for number in range(2):
        (project / "job.py").write_text(str(number))
        git("commit", "-am", str(number))
    monkeypatch.delenv("GIT_NO_LAZY_FETCH", raising=False)
    git("clone", "--depth=2", "--filter=blob:none", project.as_uri(), tmp_path / "thin")
    monkeypatch.chdir(tmp_path / "thin")
    with Scratch(tmp_path / "scratch") as scratch:
        assert git("-C", scratch.tree, "log", "--format=%s", "HEAD^").split() == ["1", "0"]


def test_supervised_shows_the_diff_before_the_code_runs(project, monkeypatch):
    def run(request, *rest):
        assert Path(request.scratch, "job.py").read_text() == JOB
        return reading_the_code(request, *rest)

    questions = []
    monkeypatch.setattr("builtins.input", lambda question: questions.append(question) or "n")
    agent = [*PYTHON, AGENT, "{prompt_file}"]
    tune(Options("job:graph", project / "log", agent=agent, rounds=1, supervised=True), run)
    assert "+DELAY, FACTOR = 0.001, 3" in questions[0]


def test_an_agent_needs_a_repository(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    with pytest.raises(TuningError, match="needs a git repository"):
        tune(Options("job:graph", tmp_path / "log", agent=["true"]))


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize(
    ("ending", "timeout", "said"),
    [
        ("", 60, None),
        ("os.kill(os.getpid(), 9)", 60, "was killed by SIGKILL"),
        ("time.sleep(100)", 2, "was stopped after 2 s"),
    ],
    ids=["exit", "crash", "hang"],
)
def test_a_command_leaves_no_process(ending, timeout, said, tmp_path):
    assert commands.run([*PYTHON, SPAWNER + ending], tmp_path / "out", timeout, os.environ) == said
    pids = (tmp_path / "out").read_text().split()
    assert [psutil.pid_exists(int(pid)) for pid in pids] == [False, False]


def test_a_killed_tuner_leaves_no_process(tmp_path):
    (output := tmp_path / "out").touch()
    code = (
        "import os, sys, pathlib; from spdl_nodes.tuning.commands import run; "
        "run(sys.argv[2:], pathlib.Path(sys.argv[1]), 100, os.environ)"
    )
    command = [sys.executable, "-c", code, output, *PYTHON, SPAWNER + "time.sleep(100)"]
    with subprocess.Popen(command, cwd=Path(sn.__file__).parents[1]) as tuner:
        wait_until(lambda: output.read_text().endswith("\n"))
        tuner.kill()
    wait_until(lambda: not any(psutil.pid_exists(int(pid)) for pid in output.read_text().split()))


def test_the_ranks_of_a_launcher_count_as_their_slowest(tmp_path):
    def launched(*rates):
        answers = [
            {"ranks": 2, "rate": rate, "digest": str(rate), "checked": [rate]} for rate in rates
        ]
        script = f"""
import json, pathlib, sys
for rank, answer in enumerate({answers}):
    pathlib.Path(sys.argv[2]).with_name(f"result-{{rank}}.json").write_text(json.dumps(answer))
"""
        launcher = [*PYTHON, script]
        return run_trial(REQUEST, tmp_path / "trial", launcher, 60)

    both = launched(9, 7)
    assert (both.rate, both.digest, both.checked) == (7, "9 7", [9, 7])
    assert launched(9).error == "gave 1 of 2 results"


def digest_of(node, monkeypatch, **changes):
    monkeypatch.setattr(trial, "load_graph", lambda target: node)
    return trial.run(replace(REQUEST, **changes), tuple, None).digest


def test_the_check_sees_late_items_lengths_later_epochs_and_lost_order(monkeypatch):
    numbers = sn.source(range(50)).shuffle().filter(bool)
    graphs = [
        numbers.map(abs),
        numbers.map(lambda x: x + (x == 40)),
        numbers.map(abs).take(48),
        numbers.map(abs, workers=2, ordered=False),
        sn.source(list(numbers.take(50))).filter(bool),
    ]
    assert len({digest_of(node, monkeypatch) for node in graphs}) == len(graphs)
    faster = {"map(abs)": {"workers": 3}, "added prefetch": {"depth": 2}}
    for node in (graphs[0], graphs[3]):
        assert digest_of(node, monkeypatch, settings=faster) == digest_of(node, monkeypatch)


def test_draws_from_global_generators_show_unless_only_shapes_count(monkeypatch):
    node = sn.source(range(3)).map(lambda _: torch.rand(2))
    assert digest_of(node, monkeypatch) != digest_of(node, monkeypatch)
    assert len({digest_of(node, monkeypatch, compare="shapes") for _ in range(2)}) == 1


def test_items_hash_by_content():
    def hashed(item):
        (digest := Digest()).add(item)
        return str(digest)

    ramp = torch.arange(6).reshape(2, 3)
    items = [1, 1.0, True, "1", b"1", None, [1], [[1]], [[], 1], {"a": 1}, {"b": 1}, {1}]
    items += [ramp, ramp + 1, ramp.T, ramp.reshape(3, 2), ramp.bfloat16(), ramp[0, 0], ramp[:0]]
    items += [ramp.numpy(), np.array(["a"], object), np.float32(1), sn.File("a"), sn.File("b")]
    items += [Image.new("L", (2, 2), shade) for shade in (0, 1)]
    items += [Stage(wait=1), Stage(wait=2), json.JSONDecodeError("a", "", 0)]
    assert len(set(map(hashed, items))) == len(items)
    assert hashed(ramp.T) == hashed(ramp.T.contiguous())
    assert hashed({"a": b"x", "b": 2}) == hashed({"b": 2, "a": memoryview(b"x")})
