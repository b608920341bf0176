"""Write the frozen listing of public names and signatures: `python -m scripts.public_listing`."""

import enum
import inspect
import re
from pathlib import Path

from scripts.public_names import (
    RECEIVED,
    TRAINERS,
    exports,
    is_method,
    members,
    public_base,
    public_modules,
)
from spdl_nodes.engine.options import Options
from spdl_nodes.media._writer import VideoOptions
from spdl_nodes.sources.reader import ReaderOptions
from spdl_nodes.storage import StorageOptions

LISTING = Path(__file__).parent.parent / "test" / "frozen" / "public_surface.txt"
#: What `**options` stands for.
OPTIONS = {
    "transforms": Options,
    "storage": StorageOptions,
    "readers": ReaderOptions,
    "video encoders": VideoOptions,
}


def signature(function):
    found = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    text = str(found.replace(parameters=bare, return_annotation=found.empty))
    return re.sub(r"<(?:class '|function )?([\w.]+)[^>]*>", r"\1", text)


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


if __name__ == "__main__":
    LISTING.write_text("\n".join(listing()))
