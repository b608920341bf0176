"""`sn.profile`, its pictures, and the commands that show and profile a graph."""

import asyncio
import hashlib
import os
import random
import re
import sys
import time
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
import torch
from graphs import run_script

import spdl_nodes as sn
from spdl_nodes import vision as V
from spdl_nodes.cli import main
from spdl_nodes.tuning import Profile, StageProfile, scaling
from spdl_nodes.tuning.profiling import Profiler

QUICK = {"seconds": 0.004, "max_workers": 2, "processes": False}
HOSTILE = '<script>alert("x")</script>&amp; $\\frac$ \x00'
BLOCK = bytes(1 << 20)
FROZEN = Path(__file__).parents[1] / "frozen"


class Remote:
    def __len__(self):
        return 64

    def __getitem__(self, index):
        time.sleep(0.01)
        return index


def in_python(x):
    return x + 0 * sum(n * n for n in range(20_000))


def native(x):
    hashlib.sha256(BLOCK).digest()
    return x


@pytest.fixture
def brief(monkeypatch):
    monkeypatch.setattr(scaling, "_GIL_SECONDS", 0)


@pytest.fixture(scope="module")
def found():
    node = sn.source(Remote()).shuffle().map(in_python, name=HOSTILE).map(native).batch(4)
    return sn.profile(
        node, lambda _: time.sleep(0.002), seconds=0.03, max_workers=8, processes=False
    )


def test_it_tells_waiting_work_from_work_that_holds_the_gil(found):
    read = found["source(Remote of 64)"]
    assert [stage.holds_gil for stage in found.stages] == [False, True, False]
    assert read.curves["thread"][8] > 2 * read.curves["thread"][1]
    assert read.curves["thread"][1] <= 100  # No read takes under 10 ms.
    assert (read.runs_in, read.items_per_output) == (HOSTILE, 4)
    assert found.rate <= 25 < found.ceiling <= 500


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="it pins itself to a core")
def test_a_busy_core_is_not_taken_for_the_gil():
    shares = run_script("""
        import hashlib, os, subprocess, sys, spdl_nodes as sn
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        spin = f"import os\\nwhile os.getppid() == {os.getpid()}: pass"
        subprocess.Popen([sys.executable, "-c", spin])
        block = bytes(1 << 20)
        node = sn.source(range(16)).map(lambda _: hashlib.sha256(block).digest())
        node = node.map(lambda _: sum(n * n for n in range(20_000)))
        found = sn.profile(node, seconds=0.4, max_workers=1, processes=False)
        print(*[stage.gil_share for stage in found.stages])
    """)
    native, python = map(float, shares.split())
    assert native < 0.25 and python > 0.75


def test_the_profile_names_no_stage_of_its_own(brief):
    found = sn.profile(sn.source([{"a": 1}] * 5).map(lambda d: d.pop("a"), name="pop"), **QUICK)
    assert [stage.name for stage in found.stats] == ["pop"]
    assert found.bottleneck in ("pop", None)


def test_the_advice_asks_for_no_more_than_the_graph_can_use():
    waits = {"thread": {2**n: 10.0 * 2**n for n in range(9)}}
    python = {"thread": {1: 20.0, 2: 20.0}, "process": {1: 19.0, 2: 38.0}}
    stages = (
        StageProfile("read", runs_in="parse", inline=10, curves=waits, gil_share=0),
        StageProfile("parse", inline=20, curves=python, gil_share=1),
        StageProfile("tag", inline=1e5, curves={"thread": {1: 1e5}}, gil_share=1),
    )
    *_, first, second = str(Profile(stages, 6, None, None, sn.source([]))).splitlines()
    assert (
        first.startswith("read would go 8.0 times") and "parse, which reads it, workers=8" in first
    )
    assert second.startswith("parse holds the GIL") and 'workers=2, backend="process"' in second
    assert str(Profile(stages, 6, 6.1, None, sn.source([]))).endswith("would gain nothing.")


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), set(), []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.texts.append(data)


def test_the_report_stands_alone_and_names_stay_text(found, tmp_path):
    found.to_html(tmp_path / "report.html")
    for text in ((tmp_path / "report.html").read_text(), found._repr_html_()):
        page = Page(text)
        assert {"svg", "table", "polyline"} <= page.tags
        assert not page.tags & {"script", "link", "img"} and not page.attributes & {"src", "href"}
        assert sum(HOSTILE.replace("\x00", "\ufffd") in each for each in page.texts) >= 4


@pytest.mark.filterwarnings("ignore:Glyph")
def test_the_plot_has_the_curves(found):
    matplotlib.use("Agg")
    figure = found.plot()
    figure.canvas.draw()
    drawn = [dict(axes.lines[0].get_xydata()) for axes in figure.axes]
    assert drawn == [stage.curves["thread"] for stage in found.stages]
    matplotlib.pyplot.close(figure)


def tangled():
    first, second = sn.source(range(40)).map(abs, name=HOSTILE).fork(2)
    branches = {0: lambda n: n.map(abs, workers=2), 1: lambda n: n.flat_map(lambda x: [x])}
    return sn.zip(first.route(lambda x: x % 2, branches), second.map(abs)).batch(2).prefetch()


def test_a_notebook_gets_a_box_for_each_operation_and_no_two_overlap():
    boxes = ElementTree.fromstring(tangled()._repr_svg_()).findall("{*}g")
    titles = [box.find("{*}title").text for box in boxes]
    assert len(titles) == 14 and "map(abs) 2 \u00d7 thread" in titles
    assert sum(title.startswith("<script>") for title in titles) == 1
    places = [[float(box.find("{*}rect").get(n)) for n in ("x", "y", "width")] for box in boxes]
    assert all(
        y != other_y or abs(x - other_x) >= width
        for at, (x, y, width) in enumerate(places)
        for other_x, other_y, _ in places[:at]
    )


async def awaited(x):
    await asyncio.sleep(0)
    return x


class Doubling(sn.Node):
    def next(self):
        return 2 * next(self.input)


def images():
    samples = sn.source([{"image": np.zeros((8, 8, 3), np.uint8)}] * 9)
    return samples.batch(4, drop_last=True).fields(image=[V.RandomCrop(4)], on_error="replace")


KINDS = {
    "tangled": (tangled, [HOSTILE, "map(abs)", "flat_map(<lambda>)", "map(abs)#2"]),
    "fields": (lambda: images().to_device("cpu"), ["fields(image)"]),
    "stream": (
        lambda: sn.source(lambda: iter(range(9))).map(awaited).apply(Doubling).repeat(),
        ["source(<lambda>)", "map(awaited)", "apply"],
    ),
    "loader": (
        lambda: torch.utils.data.DataLoader(np.arange(9), batch_size=2),
        ["source(ndarray of 9)", "collate(default_collate)"],
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_stage_is_measured(kind, brief):
    make, names = KINDS[kind]
    stages = sn.profile(make(), **QUICK).stages
    assert [(stage.name, stage.error) for stage in stages] == [(name, None) for name in names]
    assert all(stage.inline > 0 and stage.items_per_output > 0 for stage in stages)


def test_items_are_counted_past_a_stage_that_holds_them_back(brief):
    node = sn.source(range(200)).map(abs).group_by(lambda x: x % 20).map(len)
    stages = Profiler(node, seconds=0.05, max_workers=1, processes=False).stages()
    assert [stage.items_per_output for stage in stages] == [10, 10, 1]


def test_a_running_graph_is_not_disturbed(brief, tmp_path):
    def take_apart(sample):
        sample["y"] = sample.pop("x")  # It fails on a sample that it has had before.
        return sample["y"]

    def make():
        return sn.source([{"x": n} for n in range(20)]).shuffle().map(take_apart)

    unstarted = make()
    assert sn.profile(unstarted, **QUICK).stages[0].error is None
    assert list(unstarted) == list(make())

    def draws(x):
        return x + 0 * (random.random() + np.random.rand() + torch.rand(()).item())

    node = sn.source(range(20)).map(draws).cache(tmp_path).shuffle().prefetch()
    before = random.getstate(), str(np.random.get_state()), torch.get_rng_state().tolist()
    sn.profile(node, **QUICK)
    assert before == (random.getstate(), str(np.random.get_state()), torch.get_rng_state().tolist())
    assert not any(tmp_path.iterdir())
    loop = iter(node)
    head, state = [next(loop) for _ in range(5)], node.state_dict()
    sn.profile(node, **QUICK)
    assert node.state_dict() == state
    assert head + list(loop) == list(sn.source(range(20)).shuffle())


def test_an_iterator_is_refused_unread():
    node = sn.source(iter(range(3))).map(abs)
    with pytest.raises(ValueError, match="keeps its own position"):
        sn.profile(node)
    assert list(node) == [0, 1, 2]


@pytest.mark.parametrize("which", [1, 2])
def test_the_variable_profiles_a_graph_and_exits(which, brief, monkeypatch, tmp_path, capsys):
    from spdl_nodes.tuning import diagnose

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SPDL_NODES_DIAGNOSE", str(which))
    monkeypatch.setattr(diagnose, "_started", iter([1, 2]))
    profiler = diagnose.Profiler
    monkeypatch.setattr(diagnose, "Profiler", lambda graph: profiler(graph, 0.004, 2, False))
    with pytest.raises(SystemExit) as exit:
        list(sn.source(iter(range(9))).map(abs, name="number 1"))
        list(sn.source(range(9)).map(abs, name="number 2"))
    assert exit.value.code == 0 and "SPDL_NODES_DIAGNOSE" not in os.environ
    assert set(re.findall(r"number \d", capsys.readouterr().out)) == {f"number {which}"}
    assert f"number {which}" in (tmp_path / "spdl-nodes-profile.html").read_text()


def test_version_1_settings_change_the_speed_settings_and_not_the_state():
    node = sn.source(range(9)).shuffle().map(abs).map(abs).batch(2).collate().to_device("cpu")
    tuned = sn.tuning.apply(node, FROZEN / "tune_settings_v1.json")
    labels = [each._label() for each in tuned._walk()]
    assert labels[2:4] == ["map(abs)", "map(abs, workers=3)"] and labels[-2] == "prefetch(4)"
    next(node)
    tuned.load_state_dict(node.state_dict())
    assert [b.tolist() for b in tuned] == [next(node).tolist() for _ in range(4)]
    with pytest.raises(ValueError, match=r"no stage is called 'map\(str\)'"):
        sn.tuning.apply(node, {"map(str)": {"workers": 1}})
    with pytest.raises(ValueError, match="are workers and backend"):
        sn.tuning.apply(node, {"map(abs)": {"on_error": "skip"}})


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("good.yaml").write_text("steps: [{source: [1, 2]}, {map: abs}]")
    Path("bad.yaml").write_text("steps: [{source: [1, 2]}, {batch: {sise: 2}}]")


def test_show_and_profile_take_a_config_or_a_function(folder, brief, capsys):
    assert main(["show", f"{__name__}:images", "--svg", "graph.svg"]) == 0
    assert ".fields(image" in capsys.readouterr().out
    assert "fields(image)" in Path("graph.svg").read_text()
    options = ["--seconds", "0.004", "--no-processes", "--step", "0.001", "--html", "p.html"]
    assert main(["profile", "good.yaml", *options]) == 0
    assert "ceiling" in capsys.readouterr().out and "map(abs)" in Path("p.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["show", "bad.yaml"], "bad.yaml: steps[1].batch.sise: unknown argument"),
        (["show", "missing.yaml"], "no file missing.yaml"),
        (["show", "train"], "expected module:function"),
        (["show", "no_such_module:f"], "no module 'no_such_module'"),
        (["show", "os:nothing"], "defines no 'nothing'"),
        (["show", "os:getcwd"], "must give a node"),
        (["show", "os:getenv"], "must be a function of no arguments"),
        (["profile", "good.yaml", "--html", "no/p.html"], "cannot write"),
        (["tune", "good.yaml", "--agent", "no-such-agent -p"], "no such program"),
    ],
)
def test_a_mistake_on_the_command_line_gets_one_line(arguments, message, folder, capsys):
    assert main(arguments) == 1
    assert message in capsys.readouterr().err
