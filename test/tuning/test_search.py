"""The tuner's search, statistics and log, on simulated trials."""

import json
import math
import random
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from simulated import MISTUNED, Model, Stage

from spdl_nodes.tuning.judge import Judge
from spdl_nodes.tuning.log import Log
from spdl_nodes.tuning.records import Candidate, Result, TuningError, file_hash
from spdl_nodes.tuning.session import Options, tune

FROZEN = Path(__file__).parents[1] / "frozen" / "tune_log_v1.jsonl"


@pytest.fixture
def options(tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    return Options("job:graph", tmp_path / "run")


@pytest.mark.parametrize("name", MISTUNED)
def test_a_mistuned_graph_reaches_nine_tenths_of_its_best(name, options):
    best = MISTUNED[name]().best()
    assert MISTUNED[name]().rate({}) < 0.7 * best
    for seed in range(5):
        model = MISTUNED[name](seed=seed)
        found = tune(replace(options, fresh=True), model)
        assert model.rate(found.settings) >= 0.9 * best
        assert len(model.requests) <= 30
        assert (
            json.loads((options.folder / "settings.json").read_text())["settings"] == found.settings
        )


def share_kept(gain, noise, drift=0.0):
    draws, kept = random.Random(0), 0
    for _ in range(300):
        clock = iter(range(99))

        def measure(candidate, clock=clock):
            speed = (1 + gain * bool(candidate.patch)) * (1 + drift) ** next(clock)
            return Result(speed * math.exp(draws.gauss(0, noise)))

        judge = Judge(measure, Candidate(), measure(Candidate()))
        judge.sample(Candidate())
        kept += judge.compare(Candidate(patch="edit"), Candidate()).keep
    return kept / 300


def test_gains_are_told_from_noise():
    assert all(share_kept(0, noise) <= 0.04 for noise in (0.01, 0.05, 0.15))
    assert share_kept(0, 0.02, drift=0.08) <= 0.04
    assert share_kept(0.15, 0.02) >= 0.95
    assert share_kept(0.6, 0.1) >= 0.95


def test_it_stops_at_the_ceiling(options, capsys):
    model = Model({"decode": Stage(native=1e-5, workers=1)}, step=0.1, noise=0.001)
    assert tune(options, model) == Candidate()
    assert len(model.requests) == 2
    assert "the trainer is the limit" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("bad", "said"),
    [
        (Result(1e9, "other"), "the output changed"),
        (Result(error="was stopped after 60 s"), "the trial was stopped"),
    ],
    ids=["output", "hang"],
)
def test_a_setting_with_a_fault_is_passed_over(bad, said, options, capsys):
    def fault(request):
        return bad if request.settings.get("fetch", {}).get("workers", 0) > 16 else None

    assert tune(options, MISTUNED["few threads"](fault=fault)).settings["fetch"] == {"workers": 16}
    assert f"rejected: {said}" in capsys.readouterr().out


def test_a_setting_whose_output_is_right_only_once_is_taken_back(options):
    def fault(request):
        again = [each.settings for each in model.requests].count(request.settings) > 1
        return Result(1, "other") if request.settings and again else None

    model = MISTUNED["few threads"](fault=fault)
    assert tune(replace(options, trials=4), model) == Candidate()


def test_output_that_differs_between_runs_is_an_error(options):
    model = MISTUNED["few threads"](fault=lambda asked: None if asked.survey else Result(1, "x"))
    with pytest.raises(TuningError, match="other output each time"):
        tune(options, model)


def test_supervised_runs_only_what_is_allowed(options, monkeypatch):
    def answer(question):
        return "y" if "prefetch: depth=2?" in question else ""

    monkeypatch.setattr("builtins.input", answer)
    model = MISTUNED["no prefetch"](noise=0.005)
    allowed = {"added prefetch": {"depth": 2}}
    assert tune(replace(options, supervised=True), model).settings == allowed
    assert all(request.settings in ({}, allowed) for request in model.requests)


def test_a_run_cut_at_any_trial_resumes_to_the_same_end(options):
    whole = MISTUNED["two limits at once"]()
    expected = tune(options, whole)
    log = options.folder / "log.jsonl"
    lines = log.read_bytes().splitlines(keepends=True)
    for done in range(len(lines)):
        torn = b"".join(lines[done + 1 : done + 2])[:30]
        log.write_bytes(b"".join(lines[: done + 1]) + torn)
        model = MISTUNED["two limits at once"]()
        assert tune(options, model) == expected
        assert model.requests == whole.requests[done:]
        assert log.read_bytes() == b"".join(lines)


def test_a_version_1_log_resumes(options):
    options.folder.mkdir()
    shutil.copy(FROZEN, options.folder / "log.jsonl")
    model = MISTUNED["few threads"]()
    assert model.rate(tune(options, model).settings) >= 0.9 * model.best()
    assert model.requests[0].number == 4
    assert not any(request.survey for request in model.requests)


def test_other_options_or_other_code_begin_anew(options, tmp_path, capsys):
    (source := tmp_path / "job.py").write_text("1")

    def run(*arguments):
        result = model(*arguments)
        result.survey["sources"] = {str(source): file_hash(source)}
        return result

    for seconds, code, anew in [(1, "1", True), (1, "1", False), (3, "1", True), (3, "2", True)]:
        model = MISTUNED["few threads"]()
        source.write_text(code)
        tune(replace(options, seconds=seconds), run)
        assert bool(model.requests) == anew
    assert "job.py has changed" in capsys.readouterr().out
    assert len(list(options.folder.glob("log.?.jsonl"))) == 2


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("log.jsonl", '{"version": 2}\n', "has version 2"),
        ("log.jsonl", '{"version": 1, "options": {}}\nrubbish\n{}\n', "line 2 .* is damaged"),
        ("notes.txt", "mine", "holds other files"),
    ],
    ids=["later", "damaged", "not ours"],
)
def test_a_folder_that_cannot_be_used_is_left_alone(name, text, message, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(TuningError, match=message):
        Log(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == [text]


def test_two_runs_cannot_share_a_log(tmp_path):
    with Log(tmp_path), pytest.raises(TuningError, match="another run"):
        Log(tmp_path)
