"""Finds the public names, for the API reference and for the test that freezes them."""

import ast
import importlib
import inspect
import pkgutil
from functools import cache
from pathlib import Path

import spdl_nodes as sn

#: Users receive these, so their constructors are private, and are not listed.
RECEIVED = {
    *("BufferStats", "Failure", "Resumed", "Rows", "RunningGraph", "StageInfo", "StageStats"),
    *("Stats", "Profile", "StageProfile", "WavHeader", "AudioInfo", "Demuxed", "MediaInfo"),
    *("Packets", "RawAudio", "RawVideo", "Usage", "VideoInfo"),
}
#: Our subclasses of their classes only override methods, which are theirs to keep or change.
TRAINERS = ("lightning", "pytorch_lightning", "transformers")
SPECIAL = {"__call__", "__enter__", "__getitem__", "__iter__", "__len__", "__next__"}


@cache
def public_modules():
    ffcv = [each.name for each in pkgutil.walk_packages(sn.ffcv.__path__, "spdl_nodes.ffcv.")]
    names = [f"spdl_nodes.{name}" for name in sn._SUBMODULES]
    names += [name for name in ffcv if "._" not in name]
    return [sn, *map(importlib.import_module, sorted(names))]


@cache
def exports(module):
    """FFCV's scripts also import from the modules that define classes, which need no `__all__`."""
    classes = (each for each in vars(module).values() if inspect.isclass(each))
    own = [each.__name__ for each in classes if each.__module__ == module.__name__]
    names = getattr(module, "__all__", [name for name in own if not name.startswith("_")])
    values = {name: getattr(module, name) for name in sorted(names)}
    return {name: value for name, value in values.items() if not inspect.ismodule(value)}


def is_ours(kind):
    return kind.__module__.startswith("spdl_nodes.")


def public_base(kind):
    exported = [value for module in public_modules() for value in exports(module).values()]
    return next((base for base in kind.__mro__[1:] if any(base is e for e in exported)), None)


def members(kind):
    """Return what the class adds to its public and foreign bases."""
    if any(base.__module__.partition(".")[0] in TRAINERS for base in kind.__mro__):
        return {}
    found = {}
    for base in filter(is_ours, reversed(kind.__mro__)):
        found |= dict.fromkeys([*inspect.get_annotations(base), *assigned(base)]) | vars(base)
    inherited = {*dir(parent), *members(parent)} if (parent := public_base(kind)) else ()
    names = (name for name in found if name in SPECIAL or not name.startswith("_"))
    return {name: found[name] for name in sorted(names) if name not in inherited}


def assigned(kind):
    """Yield the attributes that the class's methods set on `self`."""
    for definition in class_definitions(kind.__module__).get(kind.__name__, ()):
        for node in ast.walk(definition):
            is_set = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            if is_set and getattr(node.value, "id", None) == "self":
                yield node.attr


@cache
def class_definitions(module):
    path = getattr(importlib.import_module(module), "__file__", "")
    body = ast.parse(Path(path).read_text()).body if path.endswith(".py") else []
    return {node.name: node.body for node in body if isinstance(node, ast.ClassDef)}


def is_method(member):
    return inspect.isfunction(member) or isinstance(member, classmethod | staticmethod)
