"""The public names and their signatures are permanent: add to the listing, never change a line.

After adding one on purpose, write the listing anew with `python test/test_public_surface.py`.
"""

import ast
import enum
import importlib
import inspect
import pkgutil
import re
from functools import cache, cached_property
from pathlib import Path

import spdl_nodes as sn
from spdl_nodes.engine.options import Options
from spdl_nodes.media._writer import VideoOptions
from spdl_nodes.sources.reader import ReaderOptions
from spdl_nodes.storage import StorageOptions

LISTING = Path(__file__).parent / "frozen" / "public_surface.txt"
#: Users receive these, so their constructors are private, and are not listed.
RECEIVED = {
    *("BufferStats", "Failure", "Resumed", "Rows", "RunningGraph", "StageInfo", "StageStats"),
    *("Stats", "Profile", "StageProfile", "WavHeader", "AudioInfo", "Demuxed", "MediaInfo"),
    *("Packets", "RawAudio", "RawVideo", "VideoInfo"),
}
#: What `**options` stands for.
OPTIONS = {
    "transforms": Options,
    "storage": StorageOptions,
    "readers": ReaderOptions,
    "video encoders": VideoOptions,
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


def signature(function):
    found = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    text = str(found.replace(parameters=bare, return_annotation=found.empty))
    return re.sub(r"<(?:class '|function )?([\w.]+)[^>]*>", r"\1", text)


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


def describe(name, value):
    if not inspect.isclass(value):
        yield name + (signature(value) if callable(value) else "")
        return
    is_error = issubclass(value, BaseException)
    base = value.__base__ if is_error else public_base(value)
    kinship = f", subclass of {base.__name__}" if base else ""
    if is_error or name in RECEIVED or issubclass(value, enum.Enum):
        yield f"{name}{kinship}"
    elif getattr(value.__init__, "__module__", "").partition(".")[0] in TRAINERS:
        yield f"{name}(the arguments of its base)"
    else:
        yield f"{name}{signature(value)}{kinship}"
    for key, member in members(value).items():
        yield f"    .{key}" + (signature(getattr(value, key)) if is_method(member) else "")


def listing():
    lines, homes = [], {}
    for module in public_modules():
        lines += ["", f"[{module.__name__}]"]
        for name, value in exports(module).items():
            home = homes.setdefault(id(value), here := f"{module.__name__}.{name}")
            lines += describe(name, value) if home == here else [f"{name} = {home}"]
    for name, options in OPTIONS.items():
        lines += ["", f"[**options of {name}]", *sorted(options.__annotations__)]
    return [*lines[1:], ""]


def test_the_public_surface_is_the_frozen_one():
    assert listing() == LISTING.read_text().split("\n")


def test_all_that_is_public_has_a_docstring():
    bare = []
    for module in public_modules():
        for name, value in exports(module).items() if "ffcv" not in module.__name__ else ():
            text = inspect.getdoc(value) or ""
            if not text or text.startswith(f"{name}("):  # A dataclass makes up its own.
                bare.append(name)
            for key, member in members(value).items() if inspect.isclass(value) else ():
                is_code = is_method(member) or isinstance(member, property | cached_property)
                documented = any(getattr(vars(b).get(key), "__doc__", "") for b in value.__mro__)
                if is_code and key not in SPECIAL and not documented:
                    bare.append(f"{name}.{key}")
    assert not bare, f"these need a docstring or an underscore: {bare}"


def test_type_checkers_see_the_names_that_are_imported_lazily():
    tree = ast.parse(Path(sn.__file__).read_text())
    (block,) = (n for n in tree.body if isinstance(n, ast.If) and isinstance(n.test, ast.Name))
    seen = {alias.asname or alias.name for node in block.body for alias in node.names}
    assert seen == {*sn._HOMES, *sn._SUBMODULES} == set(dir(sn))
    assert sn._HOMES.keys() <= set(sn.__all__)


if __name__ == "__main__":
    LISTING.write_text("\n".join(listing()))
