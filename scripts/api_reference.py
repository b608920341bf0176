"""Write docs/api/ from the docstrings of the public names: `python -m scripts.api_reference`."""

import enum
import inspect
import re
from collections.abc import Iterator
from functools import cached_property
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import spdl_nodes as sn
from scripts.public_names import RECEIVED, exports, is_method, members

FOLDER = Path(__file__).resolve().parent.parent / "docs" / "api"
NOTICE = "<!-- Made from the docstrings by scripts/api_reference.py. Edit those. -->"
WIDTH = 100
PROPERTIES = property | cached_property


class Text(str):
    """Stands in a signature as it is, without quotes."""

    __repr__ = str.__str__


def type_text(annotation: Any) -> Any:
    if annotation is inspect.Parameter.empty:
        return annotation
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    text = re.sub(r"ForwardRef\('(.*?)'\)", r"\1", text).replace("NoneType", "None")
    return Text(re.sub(r"\b(?:\w\w+\.)+(?=\w)|(?<!\w)[~+](?=[A-Z])", "", text))


def default_text(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return Text(f"{type(value).__name__}.{value.name}")
    if value is not inspect.Parameter.empty and repr(value).startswith("<"):
        return Text(getattr(value, "__name__", "..."))
    return value


def signature(name: str, function: Any) -> str:
    try:
        found = inspect.signature(function)
    except ValueError:  # An exception that adds nothing to a built-in one.
        return name
    parameters = [
        each.replace(annotation=type_text(each.annotation), default=default_text(each.default))
        for each in found.parameters.values()
        if each.name != "self" and not each.name.startswith("_")
    ]
    returns = found.empty if inspect.isclass(function) else type_text(found.return_annotation)
    line = f"{name}{found.replace(parameters=parameters, return_annotation=returns)}"
    if len(line) <= WIDTH:
        return line
    kinds = [each.kind for each in parameters]
    rows = [str(each) for each in parameters]
    if inspect.Parameter.KEYWORD_ONLY in kinds and inspect.Parameter.VAR_POSITIONAL not in kinds:
        rows.insert(kinds.index(inspect.Parameter.KEYWORD_ONLY), "*")
    ending = "" if returns is found.empty else f" -> {returns}"
    return "\n".join([f"{name}(", *(f"    {row}," for row in rows), f"){ending}"])


def prose(thing: Any) -> Iterator[str]:
    text = inspect.cleandoc(thing.__doc__ or "") or inspect.getdoc(thing) or ""
    for paragraph in filter(None, text.split("\n\n")):
        if paragraph.startswith(">>>"):
            yield f"```pycon\n{paragraph}\n```"
            continue
        if re.match(r"(Args|Attributes|Raises):\n", paragraph):
            paragraph = re.sub(r"(?m)^ {4}(\S[^:\n]*):", r"- `\1`:", paragraph)
            paragraph = paragraph.replace(":\n", ":\n\n", 1).replace("\n        ", "\n  ")
        yield re.sub(r"\bdocs/(\w+\.md)", r"[\1](../\1)", paragraph)


def entry(name: str, thing: Any, level: int) -> Iterator[str]:
    yield f"{'#' * level} {name}"
    if inspect.isclass(thing) and issubclass(thing, enum.Enum):
        yield f"One of {', '.join(f'`{member.name}`' for member in thing)}."
    elif callable(thing) and name not in RECEIVED:
        yield f"```python\n{signature(name, thing)}\n```"
    yield from prose(thing)
    found = members(thing) if inspect.isclass(thing) else {}
    methods = {key: getattr(thing, key) for key, each in found.items() if is_method(each)}
    properties = {key: each for key, each in found.items() if isinstance(each, PROPERTIES)}
    attributes = sorted(found.keys() - methods.keys() - properties.keys())
    if attributes and name in RECEIVED:
        yield f"Attributes: {', '.join(f'`{key}`' for key in attributes)}."
    for key, member in sorted((methods | properties).items()):
        if member.__doc__:
            yield from entry(f"{name}.{key}", member, level + 1)


def page(title: str, module: ModuleType | None, things: dict[str, Any]) -> str:
    blocks = [NOTICE, f"# {title}", *(prose(module) if module else ())]
    for name, thing in things.items():
        blocks += entry(name, thing, 2)
    return "\n\n".join(blocks) + "\n"


def pages() -> dict[str, str]:
    """Return the text of each page by its file's name."""
    top = dict(exports(sn))
    made = {
        "node.md": page("sn.Node", None, {"Node": top.pop("Node")}),
        "spdl_nodes.md": page("spdl_nodes", sn, top),
    }
    rows = [
        "| [sn](spdl_nodes.md) | `DataLoader`, sources, readers, writers and the other names |",
        "| [sn.Node](node.md) | The chaining methods, epochs and state |",
    ]
    for name in sn._SUBMODULES:
        module = import_module(f"spdl_nodes.{name}")
        made[f"{name}.md"] = page(f"sn.{name}", module, exports(module))
        summary = inspect.getdoc(module).partition("\n")[0].partition(" See docs/")[0]
        rows.append(f"| [sn.{name}]({name}.md) | {summary.rstrip('.:')} |")
    table = "\n".join(["| Page | Holds |", "|---|---|", *rows])
    return made | {"README.md": f"{NOTICE}\n\n# API reference\n\n{table}\n"}


def main() -> None:
    made = pages()
    FOLDER.mkdir(exist_ok=True)
    for path in FOLDER.glob("*.md"):
        path.unlink()
    for name, text in made.items():
        (FOLDER / name).write_text(text)


if __name__ == "__main__":
    main()
