"""Graphs from dicts, YAML and Hydra are the graphs that the same calls build by hand."""

import dataclasses
import json
import operator
import pickle
from fractions import Fraction
from functools import partial
from pathlib import Path

import numpy as np
import plain
import pytest
import torch
from hydra.utils import instantiate
from omegaconf import OmegaConf
from PIL import Image

import spdl_nodes as sn
from spdl_nodes import vision as V
from spdl_nodes.config import ConfigError, Definition, build

FROZEN = Path(__file__).parents[1] / "frozen" / "config_v1.yaml"
IMAGES = [{"image": np.arange(192, dtype=np.uint8).reshape(8, 8, 3) + n} for n in range(4)]
NUMBERS = {"source": [1, 2, 3]}


def by_hand():
    most, _ = sn.source(range(20)).split([0.75, 0.25])
    return (
        sn.merge(most, sn.source([101, 102]).repeat(3), weights=[3, 1], seed=2)
        .shuffle(seed=1)
        .map(plain.fail_on_fives, on_error="skip", catch=Exception, max_failures=Fraction(1, 2))
        .route(plain.is_odd, {0: lambda n: n, 1: lambda n: n.map(partial(operator.mul, 10))})
        .enumerate()
        .batch(4)
        .prefetch(3)
    )


def test_a_version_1_file_builds_the_graph_that_its_calls_do():
    definition = Definition.load(FROZEN)
    node, expected = definition.build(), by_hand()
    assert [list(node), list(node)] == [list(expected), list(expected)]
    assert node.state_dict() == expected.state_dict()
    assert Definition.from_yaml(definition.to_yaml()) == definition
    assert pickle.loads(pickle.dumps(definition)) == definition


def test_python_objects_are_written_down_and_come_back():
    operations = [V.RandomResizedCrop(4), V.RandomHorizontalFlip(), V.ToDtype(torch.float32)]
    definition = (
        Definition()
        .then("source", {"_ref_": f"{__name__}:IMAGES"})
        .then("shuffle", 3)
        .then("batch", 2)
        .then("fields", image=operations, workers=2, max_failures=Fraction(1, 9))
        .then("map", partial(torch.mul, other=2), key="image", catch=(OSError, KeyError))
    )
    data = json.loads(json.dumps(definition.to_dict()))
    assert (
        data["steps"][3]["fields"]["image"][0]["_target_"] == "spdl_nodes.vision.RandomResizedCrop"
    )
    assert Definition.from_dict(data) == definition != definition.then("enumerate")
    expected = sn.source(IMAGES).shuffle(3).batch(2).fields(image=operations)
    expected = [{"image": batch["image"] * 2} for batch in expected]
    for each in (definition, Definition.from_yaml(definition.to_yaml())):
        torch.testing.assert_close(list(each.build()), expected, rtol=0, atol=0)


@dataclasses.dataclass
class Settings:
    axes: tuple


def test_the_users_values_come_back_with_their_types():
    items = [
        (1, (2,)),
        {"at": Path("a"), 3: ()},
        np.float32(0.5),
        torch.device("cpu"),
        Settings((0,)),
    ]
    definition = Definition().then("source", items).then("map", partial(dict.fromkeys, ((0, 1),)))
    back = Definition.from_yaml(definition.to_yaml())
    assert back == definition and repr(list(back.build())) == repr(list(definition.build()))
    assert Definition([{"source": [(1,)]}]) != Definition([{"source": [[1]]}])


def test_our_own_arguments_are_written_simply():
    definition = Definition().then("image_folder", Path("a")).then("fields", x=(V.Resize((4, 2)),))
    assert "tuple" not in definition.to_yaml() and "Path" not in definition.to_yaml()


def test_watch_is_a_step():
    reports = []
    reporter = {"_target_": "spdl_nodes.StatsReporter", "callback": reports.append}
    with build([NUMBERS, {"map": "abs"}, {"watch": [reporter]}]) as node:
        list(node)
    assert reports[0]["map(abs)"].items == 3
    definition = Definition([NUMBERS]).then("watch", sn.StatsReporter(5), sn.StallWarning(None))
    assert list(Definition.from_yaml(definition.to_yaml()).build()) == [1, 2, 3]


def test_definitions_nest():
    letters = Definition().then("source", ["a", "b"])
    zipped = Definition().then("source", range(5)).then("zip", letters)
    assert list(Definition.from_yaml(zipped.to_yaml()).build()) == [(0, "a"), (1, "b")]


def test_a_definition_cannot_change():
    data = {"steps": [{"source": [1, 2]}]}
    definition = Definition.from_dict(data)
    data["steps"][0]["source"].append(3)
    definition.to_dict()["steps"].clear()
    with pytest.raises(dataclasses.FrozenInstanceError):
        definition.steps = ()
    with pytest.raises(TypeError):
        definition.steps[0]["source"] = []
    assert list(definition.build()) == [1, 2]
    assert len({definition, Definition([{"source": [1, 2]}])}) == 1


@pytest.mark.parametrize("mode", ["_recursive_: false", "_convert_: all"])
def test_hydra_builds_it_with_interpolation(mode):
    config = OmegaConf.create(f"""
size: 2
train:
  _target_: spdl_nodes.config.build
  {mode}
  steps:
    - source: {__name__}:IMAGES
    - batch: ${{size}}
    - fields:
        image:
          - {{_target_: spdl_nodes.vision.CenterCrop, size: 4}}
          - {{_target_: spdl_nodes.vision.Normalize, mean: [0.5, 0.5, 0.5], std: [1, 1, 1]}}
""")
    operations = [V.CenterCrop(4), V.Normalize([0.5] * 3, [1] * 3)]
    expected = list(sn.source(IMAGES).batch(2).fields(image=operations))
    torch.testing.assert_close(list(instantiate(config.train)), expected, rtol=0, atol=0)


def test_hydra_may_make_the_arguments_first():
    times_ten = {"_target_": "operator.mul", "_partial_": True, "_args_": [10]}
    config = {"_target_": "spdl_nodes.config.build", "steps": [NUMBERS, {"map": times_ten}]}
    assert list(instantiate(config)) == [10, 20, 30]


def test_the_hydra_form_is_read_by_both():
    data = Definition.load(FROZEN).to_dict(hydra=True)
    assert list(instantiate(data)) == list(build(data)) == list(by_hand())


def test_every_reader_is_a_step():
    readers = [name for name in dir(sn) if name.startswith("read_")]
    assert len(readers) >= 5
    for name in (*readers, "image_folder", "list_files", "concat", "join"):
        assert Definition([name]).to_dict()["steps"] == [name]


def test_the_example_in_the_manual_builds(tmp_path, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs" / "config.md").read_text()
    text = manual.split("```yaml")[1].split("```")[0].replace("project.data:relabel", "dict")
    monkeypatch.chdir(tmp_path)
    Path("train", "cat").mkdir(parents=True)
    Image.fromarray(IMAGES[0]["image"]).save("train/cat/0.png")
    assert next(Definition.from_yaml(text).build())["image"].shape == (1, 3, 224, 224)


def test_a_new_chaining_method_needs_no_registration(monkeypatch):
    monkeypatch.setattr(sn.Node, "twice", lambda self: self.repeat_each(2), raising=False)
    assert list(build([{"source": [1]}, "twice"])) == [1, 1]


@pytest.mark.parametrize(
    ("step", "path", "message"),
    [
        ({"shufle": None}, "shufle", "did you mean 'shuffle'"),
        ({"close": None}, "close", "no such step"),
        ({"write_beton": "x"}, "write_beton", "no such step"),
        ({"source": [1]}, "source", "must be the first step"),
        ({"batch": {"sise": 2}}, "batch.sise", "did you mean 'size'"),
        ({"batch": {"size": 0, "drop_last": True}}, "batch.size", "at least 1"),
        ({"batch": None}, "batch", "missing.*'size'"),
        ({"batch": 2, "drop_last": True}, "drop_last", "indent"),
        ({"map": {"fn": "abs", "name": "n", "wrokers": 2}}, "map.wrokers", "unknown option"),
        ({"map": {"fn": "abs", "workers": -1}}, "map.workers", "at least 0"),
        ({"map": {"fn": "abs", "workers": 1, "backend": "x"}}, "map.backend", "one of"),
        ({"map": {"fn": "abs", "max_failures": "a few"}}, "map.max_failures", "a few"),
        ({"map": {"fn": "plain:missing"}}, "map.fn", "cannot import"),
        ({"map": {"fn": {"_ref_": "abs", "x": 1}}}, "map.fn.x", "use _target_"),
        ({"split": {"fractions": [0.5, 0.5]}}, "split._pick_", "choose one"),
        ({"zip": [{"steps": [NUMBERS, {"take": {"n": "x"}}]}]}, "zip[0].steps[1].take.n", "whole"),
        (
            {"route": {"router": "bool", "branches": {1: {"steps": [{"map": "no.pe"}]}}}},
            "route.branches.1.steps[0].map",
            "cannot import",
        ),
        (
            {"fields": {"image": [{"_target_": "spdl_nodes.vision.Resize", "sise": 4}]}},
            "fields.image[0].sise",
            "unexpected keyword",
        ),
    ],
)
def test_an_error_gives_the_path_of_the_bad_key(step, path, message):
    with pytest.raises(ConfigError, match=message) as caught:
        build([NUMBERS, step])
    assert caught.value.path == f"steps[1].{path}"
    assert str(caught.value).startswith(f"steps[1].{path}: ")


BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "expected a mapping"),
        ("step: []", "step: unknown key; did you mean 'steps'"),
        ("steps: []", "steps: there is no step"),
        ("steps: [shuffle]", "needs an input"),
        ("version: 2\nsteps: []", "version: .* reads version 1"),
        ("steps: [", "not valid YAML"),
        ("steps: !!python/object/apply:builtins.list [[]]", "not valid YAML"),
        ("steps:\n- batch: {size: 1, size: 2}", r"steps\[0\].batch.size: given again on line 2"),
        ("steps: &a [*a]", "contains itself"),
        pytest.param(BOMB, "over 1,000,000 values", id="aliases"),
    ],
)
def test_a_bad_file_is_refused(text, message):
    with pytest.raises(ConfigError, match=message):
        Definition.from_yaml(text).build()


def test_numbers_with_exponents_are_numbers_and_text_stays_text():
    definition = Definition.from_yaml("steps: [{source: [1e-3, '1e-3']}]")
    assert list(Definition.from_yaml(definition.to_yaml()).build()) == [0.001, "1e-3"]


def test_a_lambda_builds_but_cannot_be_written_down():
    definition = Definition([NUMBERS]).then("map", lambda x: -x)
    assert list(definition.build()) == [-1, -2, -3]
    with pytest.raises(ConfigError, match=r"steps\[1\].map.fn: .* no importable name"):
        definition.to_dict()


def test_a_stage_is_located_at_its_step():
    node = Definition.from_dict({"steps": [NUMBERS, {"map": "builtins:len"}]}).build()
    assert repr(node).endswith(".map(len)  # steps[1].map")
    with pytest.raises(TypeError) as caught:
        list(node)
    assert "That stage was added at steps[1].map." in caught.value.__notes__


def told(node, *args, **kwargs):
    return node.map(lambda _: repr((args, kwargs)))


def test_the_arguments_of_apply_come_back_with_their_types():
    values = {"size": (1, 2), "folder": Path("a"), "scale": np.float32(0.1)}
    definition = Definition([NUMBERS]).then("apply", told, **values)
    assert next(Definition.from_yaml(definition.to_yaml()).build()) == repr(((), values))


@pytest.mark.parametrize("value", [np.datetime64(5, "ns"), np.timedelta64(5), np.complex64(1)])
def test_a_numpy_value_that_would_not_come_back_is_refused(value):
    with pytest.raises(ConfigError, match="cannot be written down"):
        Definition().then("source", [value]).to_dict()


def resting(graph):
    yield 60


@pytest.mark.parametrize("key", [None, "watchers", "_args_"])
def test_background_tasks_can_be_named(key):
    names = [f"{__name__}:resting"] * 2
    assert build([NUMBERS, {"watch": {key: names} if key else names}])._watchers == (resting,) * 2
